/* A thread's CPUs and scheduling policy. OSv has one policy, which serves for SCHED_BATCH too. The
 * others fail as they do for a user who may not have them. */
#include <sched.h>

#include "compat/kernel.h"
#include "host/connection.h"
#include "mm/mm.h"
#include "sys/process.h"
#include "sys/timer.h"

#define MASK_SIZE sizeof(uint64_t) /* OSv has at most 64 CPUs */
#define HIGHEST_PRIORITY 99
#define TIME_SLICE 5000000 /* OSv's hysteresis: how far one thread may get ahead of another */
#define RESETS_ON_FORK 1   /* in struct sched_attr */

struct scheduling {
    uint64_t affinity;
    int policy;
};

/* struct sched_attr, as it first was. */
struct attributes {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime, deadline, period;
};

/* Gives the settings of a thread of any of the guest's processes. Those in WANTED, if it is not NULL, replace
 * them, except for an affinity of 0 and a negative policy. */
static long exchange(struct task *task, int tid, struct scheduling *old, const struct scheduling *wanted)
{
    if (tid < 0)
        return -EINVAL;
    struct rank *rank = tid ? rank_of_thread(task, tid) : rank_hold(task->rank);
    if (!rank && pid_was_reaped(tid))
        return -ESRCH;
    if (!rank)
        return HOST(task, SYS_kill, VALUE(tid), VALUE(0)) ?: rank_refuse(task->rank, "%s on a process outside its guest",
                                                                         syscall_name(task->syscall));
    rank_visit(task->rank, rank);
    struct task *subject = !tid ? task : task_find(rank, tid) ?: rank->tasks || rank->ending ? NULL : rank->first_task;
    *old = subject ? (struct scheduling){subject->affinity, subject->policy} : (struct scheduling){rank->affinity, SCHED_OTHER};
    if (subject && wanted) {
        subject->affinity = wanted->affinity ?: old->affinity;
        subject->policy = wanted->policy < 0 ? old->policy : wanted->policy;
        if (subject->in_rank_code) /* a task moves itself, on its way back to the process's code */
            task_interrupt(subject);
    }
    rank_visit(rank, task->rank);
    rank_put(rank);
    return 0;
}

long syscall_sched_getaffinity(struct task *task, const uint64_t *arg)
{
    struct scheduling now;
    if ((unsigned)arg[1] < MASK_SIZE || arg[1] % MASK_SIZE)
        return -EINVAL;
    return ((int)arg[0] < 0 ? -ESRCH : exchange(task, arg[0], &now, NULL))
               ?: copy_out(task, arg[2], &now.affinity, MASK_SIZE) ?: (long)MASK_SIZE;
}

long syscall_sched_setaffinity(struct task *task, const uint64_t *arg)
{
    struct scheduling old, wanted = {.policy = -1};
    if (copy_in(task, &wanted.affinity, arg[2], LESSER((unsigned)arg[1], MASK_SIZE)))
        return -EFAULT;
    wanted.affinity &= ~0UL >> (64 - cpu_count);
    return ((int)arg[0] < 0 ? -ESRCH : exchange(task, arg[0], &old, &wanted)) ?: wanted.affinity ? 0 : -EINVAL;
}

long syscall_getcpu(struct task *task, const uint64_t *arg)
{
    unsigned cpu = sched_getcpu(), node = 0;
    if (arg[0] && copy_out(task, arg[0], &cpu, sizeof cpu))
        return -EFAULT;
    return arg[1] ? copy_out(task, arg[1], &node, sizeof node) : 0;
}

long syscall_sched_getparam(struct task *task, const uint64_t *arg)
{
    struct scheduling now;
    return !arg[1] ? -EINVAL : exchange(task, arg[0], &now, NULL) ?: copy_out(task, arg[1], &(int){0}, sizeof(int));
}

long syscall_sched_getscheduler(struct task *task, const uint64_t *arg)
{
    struct scheduling now;
    return exchange(task, arg[0], &now, NULL) ?: now.policy;
}

long syscall_sched_rr_get_interval(struct task *task, const uint64_t *arg)
{
    struct scheduling now;
    struct timespec slice = to_timespec(TIME_SLICE);
    return exchange(task, arg[0], &now, NULL) ?: copy_out(task, arg[1], &slice, sizeof slice);
}

static long check_policy(int policy, int priority)
{
    bool real_time = policy == SCHED_FIFO || policy == SCHED_RR;
    if (real_time ? priority < 1 || priority > HIGHEST_PRIORITY : priority != 0)
        return -EINVAL;
    return policy == SCHED_OTHER || policy == SCHED_BATCH ? 0 : real_time || policy == SCHED_IDLE ? -EPERM : -EINVAL;
}

/* A negative POLICY keeps the present one. */
static long set_policy(struct task *task, int tid, int policy, uint64_t parameters)
{
    struct scheduling old;
    int priority;
    if (!parameters || tid < 0)
        return -EINVAL;
    return copy_in(task, &priority, parameters, sizeof priority) ?: exchange(task, tid, &old, NULL)
           ?: check_policy((policy < 0 ? old.policy : policy) & ~SCHED_RESET_ON_FORK, priority)
           ?: exchange(task, tid, &old, &(struct scheduling){0, policy});
}

long syscall_sched_setscheduler(struct task *task, const uint64_t *arg)
{
    enum { LAST_POLICY = 7 };
    return ((unsigned)arg[1] & ~SCHED_RESET_ON_FORK) > LAST_POLICY ? -EINVAL : set_policy(task, arg[0], arg[1], arg[2]);
}

long syscall_sched_setparam(struct task *task, const uint64_t *arg)
{
    return set_policy(task, arg[0], -1, arg[1]);
}

long syscall_sched_getattr(struct task *task, const uint64_t *arg)
{
    struct scheduling now;
    if (!arg[1] || (unsigned)arg[2] < sizeof(struct attributes) || (unsigned)arg[2] > PAGE || (unsigned)arg[3])
        return -EINVAL;
    long error = exchange(task, arg[0], &now, NULL);
    if (error)
        return error;
    int pid = task_find(task->rank, arg[0]) || !(int)arg[0] ? 0 : pid_on_host(arg[0]);
    struct attributes attributes = {.size = sizeof attributes, .policy = now.policy & ~SCHED_RESET_ON_FORK,
                                    .flags = now.policy & SCHED_RESET_ON_FORK ? RESETS_ON_FORK : 0,
                                    .nice = PRIO_MAX - HOST(task, SYS_getpriority, VALUE(PRIO_PROCESS), VALUE(pid))};
    return copy_out(task, arg[1], &attributes, sizeof attributes);
}

/* Every kind of barrier is served by interrupting the other CPUs. */
long syscall_membarrier(struct task *task, const uint64_t *arg)
{
    enum { QUERY, GLOBAL = 1, GLOBAL_EXPEDITED = 2, REGISTER_GLOBAL = 4, PRIVATE = 8, REGISTER_PRIVATE = 16,
           SYNC_CORE = 32, REGISTER_SYNC_CORE = 64, ALL = 127 };
    unsigned command = arg[0];
    if ((unsigned)arg[1] || command & ~ALL || command & (command - 1))
        return -EINVAL;
    if (command & (PRIVATE | SYNC_CORE) && !(task->rank->barriers & command << 1))
        return -EPERM;
    if (command & (REGISTER_GLOBAL | REGISTER_PRIVATE | REGISTER_SYNC_CORE))
        task->rank->barriers |= command;
    else if (command != QUERY)
        kernel_interrupt_other_cpus();
    return command == QUERY ? ALL : 0;
}
