/* OSv has no processes to start. posix_spawn is a vfork and an execve, and needs no copy of
 * memory, so here the child is one more rank. Its proxy is a fork of its parent's. */
#include <unistd.h>

#include "fs/local/local.h"
#include "mm/mm.h"
#include "routes.h"

#define LONGEST_WORD (128 * 1024) /* Linux's own limit */

/* Only the host's descriptors are inherited. Duplicates still share one file in the child. */
static void copy_descriptors(struct rank *child, struct rank *parent)
{
    for (unsigned fd = 0, first; fd < parent->descriptor_count; fd++) {
        struct file *file = parent->descriptors[fd].file, *copy;
        if (!file || file->kind != FILE_HOST || is_local(file->host))
            continue;
        for (first = 0; parent->descriptors[first].file != file;)
            first++;
        if (first < fd)
            (copy = child->descriptors[first].file)->references++;
        else
            copy = file_from_host(file->host, file->flags, &file->status);
        copy->image = file->image;
        copy->image_offset = file->image_offset;
        descriptor_set(child, fd, copy, parent->descriptors[fd].close_on_exec);
    }
}

static char **duplicate_list(char **list)
{
    size_t count = 0;
    while (list[count])
        count++;
    char **copy = allocate((count + 1) * sizeof *copy);
    while (count--)
        copy[count] = duplicate(list[count]);
    return copy;
}

static struct view *duplicate_view(const struct view *view)
{
    struct view *copy = allocate(sizeof *copy);
    *copy = *view;
    copy->hostname = view->hostname ? duplicate(view->hostname) : NULL;
    if (view->image_folders) {
        copy->image_folders = duplicate_list(view->image_folders);
        copy->host_folders = duplicate_list(view->host_folders);
    }
    return copy;
}

/* The child may outlast its parent, so it gets copies of all that is freed with a rank. */
static struct rank *copy_rank(struct task *task, int pid)
{
    struct rank *parent = task->rank, *child = allocate(sizeof *child);
    *child = (struct rank){
        .record = allocate(sizeof *child->record), .pid = pid, .uid = parent->uid, .gid = parent->gid,
        .program = duplicate(parent->program), .argv = duplicate_list(parent->argv),
        .envp = duplicate_list(parent->envp), .redirects = duplicate_list(parent->redirects),
        .node_shm = parent->node_shm ? duplicate(parent->node_shm) : NULL,
        .view = parent->view ? duplicate_view(parent->view) : NULL,
        .actions = signal_default_actions(), .limits_known = parent->limits_known, .stat_cache = parent->stat_cache,
        .affinity = task->affinity,
        .stack_size = parent->stack_size, .home_cpu = task_next_cpu(parent, task->affinity),
        .vfork_parent = task, .region_count = parent->region_count,
    };
    *child->record = (struct rank_record){.pid = pid, .status = RUNNING, .rank = child};
    memcpy(child->actions, parent->actions, SIGNAL_COUNT * sizeof *child->actions);
    memcpy(child->limits, parent->limits, sizeof child->limits);
    copy_descriptors(child, parent);
    child->regions = allocate((parent->region_count + REGION_STEP) * sizeof *child->regions);
    for (size_t i = 0; i < parent->region_count; i++) {
        child->regions[i] = parent->regions[i];
        child->regions[i].borrowed = true;
        child->regions[i].attachment = NULL;
    }
    return child;
}

long spawn_vfork(struct task *task, uint64_t stack)
{
    uint32_t port;
    long pid = HOST(task, CALL_FORK, OUTPUT(&port, sizeof port));
    if (pid < 0)
        return pid;
    struct rank *child = copy_rank(task, pid);
    struct cpu *first = &(child->first_task = task_create(child, pid))->cpu;
    first->regs = task->cpu.regs;
    first->regs.rax = 0;
    first->regs.rsp = stack;
    first->fs = task->cpu.fs;
    xstate_copy(first->xstate, task->cpu.xstate);
    task->in_vfork = task->rank->has_spawned = true;
    if (!rank_start(child, port, task->blocked))
        die("port %u is in use", port);
    while (task->in_vfork)
        task_sleep(task, NEVER);
    return pid;
}

/* A child's calls before its execve. Open MPI's pspawn closes the rank's pipes, and then gives dup2
 * its arguments backwards. Served literally, that would leave ranks with the daemon's streams. */
long spawn_serve(struct task *task, uint64_t number, const uint64_t *arg)
{
    if (number == SYS_close)
        return syscall_serve(task, SYS_fcntl, (uint64_t[]){arg[0], F_SETFD, FD_CLOEXEC});
    if (number == SYS_dup2 && arg[0] <= STDERR_FILENO && arg[1] > STDERR_FILENO)
        return syscall_serve(task, SYS_dup2, (uint64_t[]){arg[1], arg[0]}) < 0 ? -EBADF : (long)arg[1];
    return syscall_serve(task, number, arg);
}

void spawn_give_back(struct rank *child)
{
    struct task *vfork_parent = child->vfork_parent;
    if (!vfork_parent)
        return;
    child->vfork_parent = NULL;
    pthread_mutex_lock(&vfork_parent->rank->lock);
    vfork_parent->in_vfork = false;
    task_wake(vfork_parent);
    pthread_mutex_unlock(&vfork_parent->rank->lock);
}

static long copy_list(struct task *task, uint64_t address, char ***list)
{
    char *word = resize(NULL, LONGEST_WORD);
    long error = 0;
    for (uint64_t count = 0, item;; count++) {
        *list = resize(*list, (count + 1) * sizeof **list);
        (*list)[count] = NULL;
        if ((error = copy_in(task, &item, address + 8 * count, 8)) || !item ||
            (error = copy_string(task, word, item, LONGEST_WORD)))
            break;
        (*list)[count] = duplicate(word);
    }
    free(word);
    return error;
}

long syscall_execve(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    char path[PATH_MAX], **argv = NULL, **envp = NULL;
    if (!rank->vfork_parent)
        return rank_refuse(rank, "execve");
    long error = copy_string(task, path, arg[0], sizeof path)
                 ?: HOST(task, SYS_access, TEXT(path), VALUE(X_OK))
                 ?: copy_list(task, arg[1], &argv) ?: copy_list(task, arg[2], &envp);
    if (error)
        return error;
    free(rank->program);
    http_free_list(rank->argv);
    http_free_list(rank->envp);
    rank->program = duplicate(path);
    rank->argv = argv;
    rank->envp = envp;
    usage_list_child(rank);
    region_remove(task, 0, UINT64_MAX, true);
    spawn_give_back(rank);

    for (unsigned fd = 0; fd < rank->descriptor_count; fd++)
        if (rank->descriptors[fd].close_on_exec)
            syscall_serve(task, SYS_close, (uint64_t[]){fd});
    for (size_t i = 0; i < SIGNAL_COUNT; i++)
        if (rank->actions[i].handler != (uint64_t)SIG_IGN)
            rank->actions[i] = (struct signal_action){0};
    task->cpu.regs = (struct registers){.rflags = DEFAULT_RFLAGS};
    task->cpu.fs = task->robust_list = 0;
    xstate_reset(task->cpu.xstate);
    return rank_load(task, task);
}

/* Children are the proxy's children, so the host keeps their statuses. */
long syscall_wait4(struct task *task, const uint64_t *arg)
{
    int status;
    if (!task->rank->has_spawned)
        return -ECHILD;
    long pid = host_call(task, &(struct host_call){
        .number = SYS_wait4, .flags = CALL_BLOCKS,
        .arg = {VALUE(arg[0]), OUTPUT(&status, sizeof status), VALUE(arg[2])}});
    return pid > 0 && arg[1] ? copy_out(task, arg[1], &status, sizeof status) ?: pid : pid;
}
