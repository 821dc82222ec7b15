/* On OSv all programs are one process with pid 0. A rank has its proxy's pid and ids,
 * and its own name, CPUs and FS register. */
#include <asm/prctl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/sysinfo.h>

#include "host/connection.h"
#include "mm/mm.h"
#include "sys/process.h"

#define MASK_SIZE sizeof(uint64_t) /* OSv has at most 64 CPUs */
#define DEFAULT_TIMER_SLACK 50000
#define HIGHEST_PRIORITY 99
#define TILE_DATA_COMPONENT 18

enum { GET_OFFERED_XSTATE = 0x1021, GET_PERMITTED_XSTATE, REQUEST_XSTATE }; /* new in Linux 5.16 */

long syscall_getpid(struct task *task, const uint64_t *arg)
{
    (void)arg;
    return task->rank->pid;
}

/* A rank cannot change its ids. */
long syscall_getuid(struct task *task, const uint64_t *arg)
{
    (void)arg;
    return (unsigned)task->rank->uid;
}

long syscall_getgid(struct task *task, const uint64_t *arg)
{
    (void)arg;
    return (unsigned)task->rank->gid;
}

long syscall_arch_prctl(struct task *task, const uint64_t *arg)
{
    switch (arg[0]) {
    case ARCH_SET_FS:
        if (arg[1] >> 47)
            return -EPERM;
        task->cpu.fs = arg[1];
        return 0;
    case ARCH_GET_FS:
        return copy_out(task, arg[1], &task->cpu.fs, sizeof task->cpu.fs);
    case ARCH_SET_GS:
        return rank_refuse(task->rank, "arch_prctl(ARCH_SET_GS)");
    case GET_OFFERED_XSTATE:
    case GET_PERMITTED_XSTATE: {
        bool all = arg[0] == GET_OFFERED_XSTATE || task->rank->asked_for_tiles;
        uint64_t components = xstate_enabled & (all ? ~0UL : ~XSTATE_TILE_DATA);
        return copy_out(task, arg[1], &components, sizeof components);
    }
    case REQUEST_XSTATE:
        if (arg[1] != TILE_DATA_COMPONENT || !(xstate_enabled & XSTATE_TILE_DATA))
            return -EOPNOTSUPP;
        task->rank->asked_for_tiles = true;
        return 0;
    default:
        return -EINVAL;
    }
}

long syscall_prctl(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    switch ((int)arg[0]) {
    case PR_SET_NAME:
        if (copy_string(task, task->name, arg[1], sizeof task->name) == -EFAULT)
            return -EFAULT;
        task->name[sizeof task->name - 1] = 0;
        return 0;
    case PR_GET_NAME:
        return copy_out(task, arg[1], task->name, sizeof task->name);
    case PR_SET_PTRACER: /* the ranks of a guest may always read each other's memory */
        return 0;
    case PR_SET_DUMPABLE: /* no rank dumps core or can be traced, whatever this says */
        if (arg[1] > 1)
            return -EINVAL;
        rank->undumpable = !arg[1];
        return 0;
    case PR_GET_DUMPABLE:
        return !rank->undumpable;
    case PR_SET_PDEATHSIG: /* if the parent is on the host, the proxy gets the signal and passes it on */
        if (arg[1] > SIGNAL_COUNT)
            return -EINVAL;
        rank->parent_death_signal = arg[1];
        return rank->was_forked ? 0 : HOST(task, SYS_prctl, VALUE(arg[0]), VALUE(arg[1]));
    case PR_SET_CHILD_SUBREAPER:
        pthread_mutex_lock(&process_lock);
        rank->reaps_orphans = arg[1];
        pthread_mutex_unlock(&process_lock);
        return 0;
    case PR_GET_CHILD_SUBREAPER:
        return copy_out(task, arg[1], &(int){rank->reaps_orphans}, sizeof(int));
    case PR_GET_PDEATHSIG:
        return copy_out(task, arg[1], &rank->parent_death_signal, sizeof(int));
    case PR_SET_TIMERSLACK: /* it allows a later wake-up, and OSv never makes use of that */
        task->timer_slack = arg[1];
        return 0;
    case PR_GET_TIMERSLACK:
        return task->timer_slack ?: DEFAULT_TIMER_SLACK;
    case PR_CAPBSET_READ:
        return HOST(task, SYS_prctl, VALUE(arg[0]), VALUE(arg[1]));
    default:
        return -EINVAL;
    }
}

static struct task *chosen_task(struct task *task, int tid)
{
    return tid ? task_find(task->rank, tid) : task;
}

long syscall_sched_getaffinity(struct task *task, const uint64_t *arg)
{
    struct task *subject = chosen_task(task, arg[0]);
    if (!subject)
        return -ESRCH;
    if ((unsigned)arg[1] < MASK_SIZE || arg[1] % MASK_SIZE)
        return -EINVAL;
    return copy_out(task, arg[2], &subject->affinity, MASK_SIZE) ?: (long)MASK_SIZE;
}

long syscall_sched_setaffinity(struct task *task, const uint64_t *arg)
{
    struct task *subject = chosen_task(task, arg[0]);
    uint64_t mask = 0;
    if (!subject)
        return -ESRCH;
    if (copy_in(task, &mask, arg[2], LESSER((unsigned)arg[1], MASK_SIZE)))
        return -EFAULT;
    if (!(mask &= ~0UL >> (64 - cpu_count)))
        return -EINVAL;
    subject->affinity = mask;
    if (subject->in_rank_code) /* a task moves itself, on its way back to the rank's code */
        task_interrupt(subject);
    return 0;
}

long syscall_getcpu(struct task *task, const uint64_t *arg)
{
    unsigned cpu = sched_getcpu(), node = 0;
    if (arg[0] && copy_out(task, arg[0], &cpu, sizeof cpu))
        return -EFAULT;
    return arg[1] ? copy_out(task, arg[1], &node, sizeof node) : 0;
}

static long find_subject(struct task *task, int tid, struct task **subject)
{
    return tid < 0 ? -EINVAL : (*subject = chosen_task(task, tid)) ? 0 : -ESRCH;
}

long syscall_sched_getparam(struct task *task, const uint64_t *arg)
{
    struct task *subject;
    if (!arg[1])
        return -EINVAL;
    return find_subject(task, arg[0], &subject) ?: copy_out(task, arg[1], &(int){0}, sizeof(int));
}

long syscall_sched_getscheduler(struct task *task, const uint64_t *arg)
{
    struct task *subject;
    return find_subject(task, arg[0], &subject) ?: subject->policy;
}

/* OSv has one policy, which serves for SCHED_BATCH too. The others fail as they do for a user who
 * may not have them. */
static long set_policy(struct task *task, struct task *subject, int policy, uint64_t parameters)
{
    int priority, plain = policy & ~SCHED_RESET_ON_FORK;
    bool real_time = plain == SCHED_FIFO || plain == SCHED_RR;
    if (!parameters)
        return -EINVAL;
    if (copy_in(task, &priority, parameters, sizeof priority))
        return -EFAULT;
    if (real_time ? priority < 1 || priority > HIGHEST_PRIORITY : priority != 0)
        return -EINVAL;
    if (real_time || plain == SCHED_IDLE)
        return -EPERM;
    if (plain != SCHED_OTHER && plain != SCHED_BATCH)
        return -EINVAL;
    subject->policy = policy;
    return 0;
}

long syscall_sched_setscheduler(struct task *task, const uint64_t *arg)
{
    struct task *subject;
    return find_subject(task, arg[0], &subject) ?: set_policy(task, subject, arg[1], arg[2]);
}

long syscall_sched_setparam(struct task *task, const uint64_t *arg)
{
    struct task *subject;
    return find_subject(task, arg[0], &subject) ?: set_policy(task, subject, subject->policy, arg[1]);
}

long syscall_sysinfo(struct task *task, const uint64_t *arg)
{
    struct sysinfo info = {.uptime = clock_now() / BILLION, .totalram = memory_total(),
                           .freeram = memory_free(), .procs = 1, .mem_unit = 1};
    return copy_out(task, arg[0], &info, sizeof info);
}

SAME_SYSCALL(geteuid, getuid);

SAME_SYSCALL(getegid, getgid);
