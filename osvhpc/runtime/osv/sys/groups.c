/* OSv has no process groups or sessions. The guest's table decides about its own processes, and the
 * host about the rest. Each proxy follows its process as far as the host lets it, so that a signal
 * from a terminal or a launcher reaches the same processes as on Linux. */
#include "host/connection.h"
#include "sys/process.h"

void process_ask_for_group(struct task *task)
{
    struct rank *rank = task->rank;
    bool has_proxy = connection_has_proxy(rank->connection);
    long group = has_proxy ? HOST(task, SYS_getpgid, VALUE(0)) : 0, session = has_proxy ? HOST(task, SYS_getsid, VALUE(0)) : 0;
    pthread_mutex_lock(&process_lock);
    rank->first_group = rank->group = group > 0 ? group : rank->pid;
    rank->session = session > 0 ? session : rank->pid;
    pthread_mutex_unlock(&process_lock);
}

static long on_host(struct task *task, int number, int pid, int group)
{
    return connection_has_proxy(task->rank->connection) ? HOST(task, number, VALUE(pid), VALUE(group)) : -ESRCH;
}

long syscall_getppid(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    (void)arg;
    if (!rank->was_forked)
        return connection_has_proxy(rank->connection) ? on_host(task, SYS_getppid, 0, 0) : 0;
    pthread_mutex_lock(&process_lock);
    int pid = rank->parent ? rank->parent->pid : 1;
    pthread_mutex_unlock(&process_lock);
    return pid;
}

long syscall_getpgid(struct task *task, const uint64_t *arg)
{
    int pid = arg[0];
    pthread_mutex_lock(&process_lock);
    struct rank *subject = !pid || task_find(task->rank, pid) ? task->rank : process_with_pid(pid);
    int id = !subject ? 0 : task->syscall == SYS_getsid ? subject->session : subject->group;
    pthread_mutex_unlock(&process_lock);
    return id ?: on_host(task, task->syscall, pid, 0);
}

SAME_SYSCALL(getsid, getpgid);

long syscall_getpgrp(struct task *task, const uint64_t *arg)
{
    (void)arg;
    return task->rank->group;
}

static struct rank *member_of(int group)
{
    struct rank *rank = processes;
    while (rank && rank->group != group)
        rank = rank->next;
    return rank;
}

/* Gives 1 if the group has no member in the guest, so that only the host can tell. */
static long check_move(struct rank *rank, struct rank *subject, int group)
{
    if (!subject || (subject != rank && subject->parent != rank))
        return -ESRCH;
    if (subject->session != rank->session)
        return -EPERM;
    if (subject != rank && subject->has_executed)
        return -EACCES;
    if (subject->session == subject->pid)
        return -EPERM;
    struct rank *member = group == subject->pid ? subject : member_of(group);
    return !member ? 1 : member->session == rank->session ? 0 : -EPERM;
}

long syscall_setpgid(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    int pid = (int)arg[0] ?: rank->pid, group = (int)arg[1] ?: pid;
    if (group < 0)
        return -EINVAL;
    pthread_mutex_lock(&process_lock);
    struct rank *subject = rank_hold(process_with_pid(pid));
    long result = check_move(rank, subject, group);
    if (!result)
        subject->group = group;
    pthread_mutex_unlock(&process_lock);
    long by_host = result >= 0 ? on_host(task, SYS_setpgid, subject == rank ? 0 : subject->host_pid, pid_on_host(group)) : 0;
    if (result > 0 && !by_host) {
        pthread_mutex_lock(&process_lock);
        subject->group = group;
        pthread_mutex_unlock(&process_lock);
    }
    rank_put(subject);
    return result <= 0 ? result : by_host ? -EPERM : 0;
}

long syscall_setsid(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    (void)arg;
    pthread_mutex_lock(&process_lock);
    bool leads_a_group = member_of(rank->pid);
    if (!leads_a_group)
        rank->session = rank->group = rank->pid;
    pthread_mutex_unlock(&process_lock);
    if (leads_a_group)
        return -EPERM;
    on_host(task, SYS_setsid, 0, 0);
    return rank->pid;
}
