/* Signals from one process to another. Within the guest they are queued before the call returns, as
 * on Linux. Any other process is the host's, or has a proxy there that passes the signal on. */
#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"
#include "sys/process.h"

#define REMEMBERED 16

/* The host pids of the last proxies that signalled a group on the host. The guest's own members have
 * had that signal, so they must not get it again from their proxies. */
static atomic_int group_senders[REMEMBERED];
static atomic_uint group_sends;

/* The proxy itself must take these. */
static bool is_left_to_proxy(int number)
{
    return number == SIGXFSZ || number == SIGKILL || signal_stops(number);
}

static bool is_echo(const siginfo_t *info)
{
    bool found = false;
    for (int i = 0; i < REMEMBERED; i++)
        found |= info->si_pid && group_senders[i] == info->si_pid;
    return found && info->si_code == SI_USER && !is_left_to_proxy(info->si_signo);
}

static void signal_from_proxy(struct rank *rank, const siginfo_t *info)
{
    siginfo_t own = *info;
    bool names_descriptor = info->si_code == SI_SIGIO ||
                            (info->si_code >= POLL_IN && info->si_code <= POLL_HUP && info->si_signo != SIGCHLD);
    for (int fd = rank->descriptor_count; names_descriptor && fd--;)
        if (file_peek(rank, fd) && file_peek(rank, fd)->host == info->si_fd)
            own.si_fd = fd;
    if (!is_echo(info))
        signal_send(rank, NULL, &own);
}

void signals_take_from_proxy(struct rank *rank)
{
    for (siginfo_t info; connection_take_signal(rank->connection, &info);)
        signal_from_proxy(rank, &info);
}

static long on_host(struct task *task, int pid, int number)
{
    struct rank *rank = task->rank;
    if (!connection_has_proxy(rank->connection) || (pid > 0 && pid_was_reaped(pid)))
        return -ESRCH;
    if (pid <= 0 || number == SIGCONT)
        group_senders[group_sends++ % REMEMBERED] = rank->host_pid;
    return HOST(task, SYS_kill, VALUE(pid), VALUE(number));
}

long process_signal(struct task *sender, struct rank *target, int tid, const siginfo_t *info)
{
    rlim_t most = signal_is_counted(info) ? limit_of(sender, RLIMIT_SIGPENDING) : RLIM_INFINITY;
    rank_visit(sender->rank, target);
    bool stopped_on_host = target->stopped_on_host;
    long result = signal_queue(target, tid, info, limit_if_known(target, RLIMIT_SIGPENDING) == RLIM_INFINITY
                                                      ? most : limit_if_known(target, RLIMIT_SIGPENDING));
    rank_visit(target, sender->rank);
    if (stopped_on_host && (info->si_signo == SIGCONT || info->si_signo == SIGKILL))
        on_host(sender, target->host_pid, SIGCONT);
    return result;
}

static siginfo_t sent_by(struct task *task, int number, int code)
{
    siginfo_t info = {.si_signo = number, .si_code = code};
    info.si_pid = task->rank->pid;
    info.si_uid = task->rank->uid;
    return info;
}

void signal_raise(struct task *task, int number)
{
    siginfo_t info = sent_by(task, number, SI_USER);
    signal_send(task->rank, task, &info);
}

/* Gives 1 if the guest has no such process. */
static long send_to(struct task *task, int pid, int tid, const siginfo_t *info)
{
    struct rank *target = pid == task->rank->pid || (!tid && task_find(task->rank, pid)) ? rank_hold(task->rank) : rank_find(pid);
    long result = target ? process_signal(task, target, tid, info) : 1;
    rank_put(target);
    return result;
}

static bool is_in_group(const struct rank *rank, const void *group)
{
    return rank->group == *(const int *)group;
}

static bool is_any(const struct rank *rank, const void *except)
{
    return rank != except;
}

/* A group that no process of the guest's has led may have members on the host. */
static long send_to_group(struct task *task, int pid, const siginfo_t *info)
{
    struct rank *rank = task->rank;
    int group = pid ? -pid : rank->group;
    struct rank **members = pid == -1 ? processes_where(is_any, rank) : processes_where(is_in_group, &group);
    bool is_own = pid != -1 && *members;
    for (struct rank **each = members; *each; each++)
        is_own &= (*each)->leader->pid == group || (*each)->leader->first_group != group;
    is_own |= *members && !connection_has_proxy(rank->connection);
    long result = is_own ? 0 : on_host(task, pid, info->si_signo);
    for (struct rank **each = members; *each && !result && (is_own || !is_left_to_proxy(info->si_signo)); each++)
        process_signal(task, *each, 0, info);
    processes_put(members);
    return result;
}

long syscall_kill(struct task *task, const uint64_t *arg)
{
    int pid = arg[0];
    siginfo_t info = sent_by(task, arg[1], SI_USER);
    if (pid == INT32_MIN)
        return -ESRCH;
    if (pid <= 0)
        return (unsigned)arg[1] > SIGNAL_COUNT ? -EINVAL : send_to_group(task, pid, &info);
    long result = send_to(task, pid, 0, &info);
    return result > 0 ? on_host(task, pid, info.si_signo) : result;
}

static long send_to_thread(struct task *task, int pid, int tid, const siginfo_t *info)
{
    long result = pid <= 0 || tid <= 0 ? -EINVAL : send_to(task, pid, tid, info);
    return result > 0 ? -ESRCH : result;
}

long syscall_tgkill(struct task *task, const uint64_t *arg)
{
    siginfo_t info = sent_by(task, arg[2], SI_TKILL);
    return send_to_thread(task, arg[0], arg[1], &info);
}

long syscall_tkill(struct task *task, const uint64_t *arg)
{
    return syscall_tgkill(task, (uint64_t[]){task_find(task->rank, arg[0]) ? (uint64_t)task->rank->pid : arg[0], arg[0], arg[1]});
}

/* No process may pass itself off to another as the kernel, or as a caller of kill. */
static long read_info(struct task *task, int to, int number, uint64_t from, siginfo_t *info)
{
    if (copy_in(task, info, from, sizeof *info))
        return -EFAULT;
    info->si_signo = number;
    return (info->si_code >= 0 || info->si_code == SI_TKILL) && to != task->tid && to != task->rank->pid ? -EPERM : 0;
}

long syscall_rt_sigqueueinfo(struct task *task, const uint64_t *arg)
{
    siginfo_t info;
    long result = read_info(task, arg[0], arg[1], arg[2], &info) ?: send_to(task, arg[0], 0, &info);
    return result > 0 ? HOST(task, SYS_rt_sigqueueinfo, VALUE(arg[0]), VALUE(arg[1]), INPUT(&info, sizeof info)) : result;
}

long syscall_rt_tgsigqueueinfo(struct task *task, const uint64_t *arg)
{
    siginfo_t info;
    return read_info(task, arg[0], arg[2], arg[3], &info) ?: send_to_thread(task, arg[0], arg[1], &info);
}

long syscall_pidfd_send_signal(struct task *task, const uint64_t *arg)
{
    struct rank *target = pidfd_process(task, arg[0]);
    siginfo_t info = sent_by(task, arg[1], SI_USER);
    if ((unsigned)arg[3])
        return -EINVAL;
    if (!target)
        return forward(task, SYS_pidfd_send_signal, arg);
    if (arg[2] && !copy_in(task, &info, arg[2], sizeof info) && info.si_signo != (int)arg[1])
        return -EINVAL;
    long error = arg[2] ? read_info(task, target->pid, arg[1], arg[2], &info) : 0;
    return error ?: target->zombie && !target->parent ? -ESRCH : process_signal(task, target, 0, &info);
}
