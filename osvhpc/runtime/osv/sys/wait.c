/* OSv has no children to wait for. Here a parent learns of its child's end, stop or continuation,
 * by SIGCHLD and by wait4 or waitid. */
#include <sys/wait.h>

#include "fs/file.h"
#include "mm/mm.h"
#include "sys/process.h"

#define CONTINUED 0xffff /* as a status */
#define BY_PIDFD 3       /* P_PIDFD, which older headers lack */
#define WHOSE_CHILDREN (__WNOTHREAD | __WCLONE | __WALL)

struct selection {
    int pid, group; /* 0 for any */
    unsigned options;
};

struct report {
    int pid, status;
    struct rusage usage;
};

static siginfo_t describe(int pid, int uid, int status)
{
    siginfo_t info = {.si_signo = SIGCHLD};
    info.si_pid = pid;
    info.si_uid = uid;
    info.si_code = WIFCONTINUED(status) ? CLD_CONTINUED : WIFSTOPPED(status) ? CLD_STOPPED
                   : WIFEXITED(status) ? CLD_EXITED : WCOREDUMP(status) ? CLD_DUMPED : CLD_KILLED;
    info.si_status = WIFCONTINUED(status) ? SIGCONT : WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status);
    return info;
}

/* With the parent's lock. False if the child has another parent by now. */
static bool tell(struct rank *parent, struct rank *child, int status, bool ended)
{
    pthread_mutex_lock(&process_lock);
    bool is_parent = child->parent == parent;
    const struct signal_action *action = is_parent ? &parent->actions[SIGCHLD - 1] : NULL;
    if (is_parent) {
        child->news = status;
        child->has_news = true;
        if (ended && child->exit_signal == SIGCHLD &&
            (action->handler == (uint64_t)SIG_IGN || action->flags & SA_NOCLDWAIT))
            process_remove(child);
    }
    pthread_mutex_unlock(&process_lock);
    if (!is_parent)
        return false;
    siginfo_t info = describe(child->pid, child->uid, status);
    info.si_signo = ended ? child->exit_signal : SIGCHLD;
    info.si_utime = child->ended_threads.user / CLOCK_TICK;
    info.si_stime = child->ended_threads.system / CLOCK_TICK;
    if ((ended || !(action->flags & SA_NOCLDSTOP)) && (info.si_signo != SIGCHLD || action->handler != (uint64_t)SIG_IGN))
        signal_send(parent, NULL, &info);
    for (struct task *task = parent->tasks; task; task = task->next)
        if (task->waits_for_child)
            task_wake(task);
    return true;
}

static void report(struct rank *child, int status, bool ended)
{
    for (bool told = false; !told;) {
        pthread_mutex_lock(&process_lock);
        struct rank *parent = rank_hold(child->parent);
        if (!parent && ended)
            process_remove(child);
        pthread_mutex_unlock(&process_lock);
        if (!parent)
            return;
        pthread_mutex_lock(&parent->lock);
        told = tell(parent, child, status, ended);
        pthread_mutex_unlock(&parent->lock);
        rank_put(parent);
    }
}

void process_report(struct rank *rank, int status)
{
    report(rank, status, false);
}

static bool is_child(const struct rank *rank, const void *parent)
{
    return rank->parent == parent;
}

static bool has_ended(const struct rank *rank)
{
    return rank->has_news && !WIFSTOPPED(rank->news) && !WIFCONTINUED(rank->news);
}

/* Orphans go to the nearest ancestor that has asked for them, or have no parent in the guest. */
static void give_up_children(struct rank *rank, struct rank **children)
{
    pthread_mutex_lock(&process_lock);
    struct rank *reaper = rank->parent;
    while (reaper && (!reaper->reaps_orphans || reaper->zombie))
        reaper = reaper->parent;
    rank->zombie = true;
    for (struct rank **each = children, *child; (child = *each); each++) {
        if (child->parent != rank)
            continue;
        child->parent = reaper;
        child->exit_signal = SIGCHLD;
        if (has_ended(child) && !reaper)
            process_remove(child);
    }
    pthread_mutex_unlock(&process_lock);
}

void process_end(struct rank *rank)
{
    struct rank **children = processes_where(is_child, rank);
    give_up_children(rank, children);
    for (struct rank **each = children, *child; (child = *each); each++) {
        rank_visit(rank, child);
        signal_send(child, NULL, &(siginfo_t){.si_signo = child->parent_death_signal, .si_pid = rank->pid});
        pthread_mutex_lock(&process_lock);
        struct rank *reaper = has_ended(child) ? rank_hold(child->parent) : NULL;
        pthread_mutex_unlock(&process_lock);
        if (reaper) {
            pthread_mutex_lock(&reaper->lock);
            tell(reaper, child, child->news, true);
            pthread_mutex_unlock(&reaper->lock);
            rank_put(reaper);
        }
        rank_visit(child, rank);
    }
    processes_put(children);
    report(rank, rank->status, true);
    if (rank->has_pidfd)
        processes_wake_pollers();
}

static bool is_selected(const struct rank *child, const struct selection *selection)
{
    bool is_clone = child->exit_signal != SIGCHLD;
    return (!selection->pid || child->pid == selection->pid) && (!selection->group || child->group == selection->group) &&
           (selection->options & __WALL || is_clone == !!(selection->options & __WCLONE));
}

static bool has_wanted_news(const struct rank *child, unsigned options)
{
    return child->has_news &&
           options & (WIFCONTINUED(child->news) ? WCONTINUED : WIFSTOPPED(child->news) ? WSTOPPED : WEXITED);
}

static void take_news(struct rank *rank, struct rank *child, unsigned options, struct report *report)
{
    struct cpu_time time = child->ended_threads;
    cpu_time_add(&time, child->children);
    uint64_t memory = GREATER(child->most_resident, child->children_most_resident);
    *report = (struct report){child->pid, child->news, rusage_from(time, memory)};
    if (options & WNOWAIT)
        return;
    if (!has_ended(child)) {
        child->has_news = false;
        return;
    }
    cpu_time_add(&rank->children, time);
    rank->children_most_resident = GREATER(rank->children_most_resident, memory);
    process_remove(child);
}

/* Gives 1 with a report, 0 if there may be one later, or -ECHILD. The oldest child comes first. */
static long look(struct rank *rank, const struct selection *selection, struct report *report)
{
    struct rank *chosen = NULL;
    bool may_come = false;
    pthread_mutex_lock(&process_lock);
    for (struct rank *child = processes; child; child = child->next) {
        if (child->parent != rank || !is_selected(child, selection))
            continue;
        may_come |= !has_ended(child);
        chosen = has_wanted_news(child, selection->options) ? child : chosen;
    }
    if (chosen)
        take_news(rank, chosen, selection->options, report);
    pthread_mutex_unlock(&process_lock);
    return chosen ? 1 : may_come ? 0 : -ECHILD;
}

static long wait_for_child(struct task *task, const struct selection *selection, struct report *report)
{
    long result;
    task->waits_for_child = true;
    while (!(result = look(task->rank, selection, report)) && !(selection->options & WNOHANG)) {
        if (task_interrupted(task)) {
            result = -ERESTART_IF_ASKED;
            break;
        }
        task_sleep(task, NEVER);
    }
    task->waits_for_child = false;
    return result;
}

long syscall_wait4(struct task *task, const uint64_t *arg)
{
    int pid = arg[0];
    struct report report;
    if ((unsigned)arg[2] & ~(WNOHANG | WUNTRACED | WCONTINUED | WHOSE_CHILDREN))
        return -EINVAL;
    if (pid == INT_MIN)
        return -ESRCH;
    struct selection selection = {GREATER(pid, 0), !pid ? task->rank->group : pid < -1 ? -pid : 0, arg[2] | WEXITED};
    long result = wait_for_child(task, &selection, &report);
    if (result <= 0)
        return result;
    if ((arg[1] && copy_out(task, arg[1], &report.status, sizeof report.status)) ||
        (arg[3] && copy_out(task, arg[3], &report.usage, sizeof report.usage)))
        return -EFAULT;
    return report.pid;
}

long syscall_waitid(struct task *task, const uint64_t *arg)
{
    int kind = arg[0], id = arg[1];
    struct selection selection = {.options = arg[3]};
    struct report report;
    if (selection.options & ~(WNOHANG | WNOWAIT | WEXITED | WSTOPPED | WCONTINUED | WHOSE_CHILDREN) ||
        !(selection.options & (WEXITED | WSTOPPED | WCONTINUED)) || (unsigned)kind > BY_PIDFD ||
        (kind != P_ALL && id < (kind == P_PID)))
        return -EINVAL;
    struct rank *named = kind == BY_PIDFD ? pidfd_process(task, id) : NULL;
    if (kind == BY_PIDFD && !named)
        return -EBADF;
    bool must_not_block = named && file_peek(task->rank, id)->flags & O_NONBLOCK && !(selection.options & WNOHANG);
    selection.options |= must_not_block ? WNOHANG : 0;
    selection.pid = named ? named->pid : kind == P_PID ? id : 0;
    selection.group = kind == P_PGID ? id ?: task->rank->group : 0;
    long result = wait_for_child(task, &selection, &report);
    if (result < 0 || (!result && must_not_block))
        return result ?: -EAGAIN;
    siginfo_t info = result ? describe(report.pid, task->rank->uid, report.status) : (siginfo_t){0};
    if (result && arg[4] && copy_out(task, arg[4], &report.usage, sizeof report.usage))
        return -EFAULT;
    return arg[2] ? copy_out(task, arg[2], &info, offsetof(siginfo_t, si_status) + sizeof(int)) : 0;
}
