/* OSv cannot start a program with its own environment, ids and descriptors. POST /ranks can, and
 * this turns that request into a rank. */
#include "init/boot_script.h"
#include "fs/local/local.h"
#include "mm/mm.h"
#include "net/stream.h"
#include "routes.h"

static bool inherit_descriptors(struct rank *rank, char **list)
{
    for (struct inherited fd; *list; list++) {
        if (!parse_inherited(*list, &fd))
            return false;
        struct stat status = {.st_mode = fd.mode, .st_dev = fd.device, .st_ino = fd.inode};
        descriptor_set(rank, fd.number, file_from_host(fd.number, fd.flags, &status), false);
    }
    return true;
}

static bool read_view(struct rank *rank, const struct request *request)
{
    const char *hostname = http_parameter(request, "hostname"), *cwd = http_parameter(request, "cwd");
    const char *subnet = http_parameter(request, "subnet"), *end;
    bool in_image = http_parameter(request, "image_folder");
    uint64_t field[2] = {0}, mask = 0;
    if (!hostname && !subnet && !in_image)
        return true;
    if ((hostname && strlen(hostname) > HOST_NAME_MAX) ||
        (subnet && (!(end = parse_numbers(subnet, field, 2)) || *end || (field[0] | field[1]) >> 32)) ||
        (in_image && (!cwd || *cwd != '/' || strlen(cwd) >= PATH_MAX || !http_number(request, "umask", &mask))))
        return false;
    struct view *view = rank->view = allocate(sizeof *view);
    view->hostname = hostname ? duplicate(hostname) : NULL;
    view->networked = subnet;
    view->subnet = field[0] & field[1];
    view->mask = field[1];
    uint64_t rings;
    if (subnet && http_number(request, "rings_at", &rings))
        queues_attach(rings, field[0] & ~field[1]);
    if (in_image) {
        char full[PATH_MAX];
        view->image_folders = http_list(request, "image_folder");
        view->host_folders = http_list(request, "host_folder");
        view->umask = mask;
        rank->envp = boot_environment(rank->envp);
        view->cwd_is_local = local_locate(rank, AT_FDCWD, strcpy(view->cwd, cwd), full) > 0;
    }
    return true;
}

void rank_launch(struct rank_record *record, const struct request *request,
                 struct response *response)
{
    uint64_t uid, gid, port, cpus, cpu, stack, blocked, ignored, address;
    const char *program = http_parameter(request, "program");
    if (!program || !http_number(request, "uid", &uid) || !http_number(request, "gid", &gid) ||
        !http_number(request, "port", &port) || !http_number(request, "cpus", &cpus) ||
        !http_number(request, "cpu", &cpu) || !http_number(request, "stack", &stack) ||
        !http_number(request, "blocked", &blocked) || !http_number(request, "ignored", &ignored) ||
        !port || cpu >= (uint64_t)cpu_count || !(cpus >> cpu & 1) || cpus >> 1 >> (cpu_count - 1)) {
        http_fail(response, 400, "a field is missing or out of range");
        return;
    }
    struct rank *rank = record->rank = allocate(sizeof *rank);
    *rank = (struct rank){
        .record = record, .pid = record->pid, .uid = uid, .gid = gid, .program = duplicate(program),
        .argv = http_list(request, "arg"), .envp = http_list(request, "env"),
        .redirects = http_list(request, "redirect"),
        .affinity = cpus, .home_cpu = cpu, .stack_size = stack, .actions = signal_default_actions(),
    };
    if (http_number(request, "window_at", &address))
        bounce_generation(address);
    if (http_number(request, "shared_at", &address))
        node_shm_found_at(address);
    rank->stat_cache = stat_cache_latest();
    rank->is_daemon = http_parameter(request, "spawns");
    if (http_parameter(request, "across"))
        rank->node_shm = duplicate(http_parameter(request, "across"));
    for (int number = 1; number <= 64; number++)
        if (ignored & SIGNAL_BIT(number))
            rank->actions[number - 1].handler = (uint64_t)SIG_IGN;
    char **descriptors = http_list(request, "fd");
    if (!inherit_descriptors(rank, descriptors))
        http_fail(response, 400, "an fd field is malformed");
    else if (!read_view(rank, request))
        http_fail(response, 400, "the hostname, subnet, cwd or umask is malformed");
    else if (!rank_start(rank, port, blocked))
        http_fail(response, 409, "that port does not exist or is in use");
    http_free_list(descriptors);
}

void rank_signal(struct rank_record *record, int number)
{
    struct rank *rank = record->rank;
    pthread_mutex_lock(&rank->lock);
    signal_send(rank, NULL, &(siginfo_t){.si_signo = number, .si_code = SI_USER});
    pthread_mutex_unlock(&rank->lock);
}
