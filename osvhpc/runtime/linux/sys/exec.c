/* Starts a process as the user, with the state that its rank proxy had on the host. */
#include <grp.h>
#include <linux/capability.h>
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "guest.h"

#define MOST_GROUPS 1024

static _Noreturn void give_up(int status, const char *subject, const char *cure)
{
    dprintf(2, "osvhpc: %s: %s in the guest\nosvhpc: %s\n", subject, strerror(errno), cure);
    _exit(status);
}

static uint64_t number(const struct request *request, const char *name, uint64_t otherwise)
{
    uint64_t value;
    return http_number(request, name, &value) ? value : otherwise;
}

static void place_descriptors(const struct stream_end *ends, size_t count)
{
    int above = STDERR_FILENO + 1, *moved = allocate(count * sizeof *moved);
    for (size_t i = 0; i < count; i++)
        above = GREATER(above, (int)ends[i].host.number + 1);
    for (size_t i = 0; i < count; i++)
        MUST(moved[i] = fcntl(ends[i].fd, F_DUPFD_CLOEXEC, above));
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        close(fd);
    for (size_t i = 0; i < count; i++)
        MUST(dup2(moved[i], ends[i].host.number));
}

static void set_signals(uint64_t blocked, uint64_t ignored)
{
    for (int signal_number = 1; signal_number <= 64; signal_number++)
        signal(signal_number, ignored >> (signal_number - 1) & 1 ? SIG_IGN : SIG_DFL);
    MUST(syscall(SYS_rt_sigprocmask, SIG_SETMASK, &blocked, NULL, sizeof blocked));
}

static void set_affinity(const char *text)
{
    uint64_t mask[CPU_SETSIZE / 64];
    if (!parse_mask(text, mask, COUNT(mask)))
        memset(mask, 0xff, sizeof mask);
    MUST(syscall(SYS_sched_setaffinity, 0, sizeof mask, mask));
}

static void set_limits(char **list)
{
    for (uint64_t field[3]; *list && parse_numbers(*list, field, COUNT(field)); list++) {
        struct rlimit limit = {field[1], field[2]};
        /* The guest's kernel may allow fewer open files than the host's. */
        while (setrlimit(field[0], &limit) && errno == EPERM && limit.rlim_max)
            limit.rlim_max /= 2, limit.rlim_cur = LESSER(limit.rlim_cur, limit.rlim_max);
    }
}

/* The guest's kernel sees a host file's mode but not its ACL. With this capability it leaves
 * the decision to the host, which checks every access as the user. */
static void leave_rights_to_host(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    uint32_t right = 1 << CAP_DAC_OVERRIDE;
    struct __user_cap_data_struct sets[2] = {{right, right, right}};
    MUST(syscall(SYS_capset, &header, sets));
    MUST(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_DAC_OVERRIDE, 0, 0));
}

static void become_user(const struct request *request)
{
    gid_t groups[MOST_GROUPS];
    size_t count = 0;
    uint64_t group, uid = number(request, "uid", 0);
    for (char **text = http_list(request, "group"); count < MOST_GROUPS && parse_number(*text, &group); text++)
        groups[count++] = group;
    MUST(prctl(PR_SET_KEEPCAPS, 1));
    MUST(setgroups(count, groups));
    MUST(setgid(number(request, "gid", 0)));
    MUST(setuid(uid));
    if (uid && number(request, "host_rights", 0))
        leave_rights_to_host();
}

static _Noreturn void run(const struct request *request)
{
    char **argv = http_list(request, "arg");
    const char *cwd = http_parameter(request, "cwd") ?: "/";
    set_affinity(http_parameter(request, "cpus"));
    umask(number(request, "umask", 022));
    set_limits(http_list(request, "limit"));
    become_user(request);
    if (chdir(cwd))
        give_up(125, cwd, "start in your home, or share that folder with --vm share=FOLDER");
    set_signals(number(request, "blocked", 0), number(request, "ignored", 0));
    environ = http_list(request, "env");
    execvp(argv[0], argv);
    if (errno == ENOENT && !strchr(argv[0], '/') && number(request, "launched", 0))
        execv(argv[0], argv); /* mpirun looks in the working directory last */
    give_up(errno == ENOENT ? 127 : 126, argv[0],
            "the program and its interpreter must be in the image or in a shared folder");
}

/* The runtime is safe from the OOM killer, and its children must not be. The parent lifts that,
 * since a write by the child would be counted as the rank's own. */
static void expose_to_oom_killer(pid_t pid)
{
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/oom_score_adj", pid);
    tune(path, "0");
}

pid_t spawn(const struct request *request, const struct stream_end *ends, size_t count)
{
    int ready[2]; /* the child goes on once the parent has closed this pipe */
    MUST(pipe2(ready, O_CLOEXEC));
    pid_t pid = fork();
    if (pid > 0) {
        setpgid(pid, pid);
        expose_to_oom_killer(pid);
    }
    close(ready[1]);
    if (!pid)
        MUST(read(ready[0], &(char){0}, 1));
    close(ready[0]);
    if (pid)
        return pid;
    place_descriptors(ends, count);
    run(request);
}
