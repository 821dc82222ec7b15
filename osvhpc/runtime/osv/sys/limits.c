/* OSv has no resource limits. Those on file sizes and priorities are the rank proxy's, where Linux
 * enforces them. Those on memory, CPU time, signals and descriptors are kept here, since on the
 * host they would limit the proxy and not the rank. */
#include "host/connection.h"
#include "mm/mm.h"
#include "sys/process.h"
#include "sys/timer.h"

#define BIT(resource) (1U << (resource))
#define KEPT_IN_GUEST \
    (BIT(RLIMIT_STACK) | BIT(RLIMIT_CPU) | BIT(RLIMIT_SIGPENDING) | BIT(RLIMIT_AS) | BIT(RLIMIT_DATA) | \
     BIT(RLIMIT_NOFILE))

static long on_proxy(struct task *task, int pid, int resource, const struct rlimit *wanted, struct rlimit *old)
{
    return HOST(task, SYS_prlimit64, VALUE(pid), VALUE(resource), INPUT(wanted, wanted ? sizeof *wanted : 0),
                OUTPUT(old, sizeof *old));
}

/* The rank inherits the proxy's limit, which is fetched when it is first needed. */
static long inherit(struct task *task, int resource)
{
    struct rank *rank = task->rank;
    struct rlimit limit;
    long error = rank->limits_known & BIT(resource) ? 0 : on_proxy(task, 0, resource, NULL, &limit);
    if (error || rank->limits_known & BIT(resource)) /* another task may have been quicker */
        return error;
    rank->limits[resource] = limit;
    rank->limits_known |= BIT(resource);
    if (resource == RLIMIT_NOFILE) /* the proxy needs more than the process has */
        on_proxy(task, 0, resource, &(struct rlimit){limit.rlim_max, limit.rlim_max}, &limit);
    if (resource == RLIMIT_STACK && limit.rlim_cur > rank->stack_size)
        stack_set_limit(task, limit.rlim_cur);
    return 0;
}

rlim_t limit_of(struct task *task, int resource)
{
    return inherit(task, resource) ? RLIM_INFINITY : task->rank->limits[resource].rlim_cur;
}

rlim_t limit_if_known(struct rank *rank, int resource)
{
    return rank->limits_known & BIT(resource) ? rank->limits[resource].rlim_cur : RLIM_INFINITY;
}

static long change(struct task *task, int resource, struct rlimit wanted)
{
    struct rank *rank = task->rank;
    struct rlimit *limit = &rank->limits[resource];
    bool lowered = wanted.rlim_cur < limit->rlim_cur;
    if (wanted.rlim_cur > wanted.rlim_max)
        return -EINVAL;
    if (wanted.rlim_max > limit->rlim_max && rank->uid)
        return -EPERM;
    if (lowered && resource == RLIMIT_FSIZE)
        return rank_refuse(rank, "setrlimit for the size of an image's files");
    if (wanted.rlim_max > limit->rlim_max && resource == RLIMIT_NOFILE &&
        on_proxy(task, 0, resource, &(struct rlimit){wanted.rlim_max, wanted.rlim_max}, &(struct rlimit){0}))
        return -EPERM;
    *limit = wanted;
    if (resource == RLIMIT_STACK)
        stack_set_limit(task, wanted.rlim_cur);
    if (resource == RLIMIT_CPU)
        timers_limit_cpu(rank, wanted);
    return 0;
}

long syscall_prlimit64(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    struct rlimit wanted, old;
    int pid = task_find(rank, arg[0]) || (int)arg[0] == rank->pid ? 0 : arg[0];
    unsigned resource = arg[1];
    long error;
    if (arg[2] && copy_in(task, &wanted, arg[2], sizeof wanted))
        return -EFAULT;
    if (resource >= COUNT(rank->limits))
        return -EINVAL;
    if (pid || (!(BIT(resource) & KEPT_IN_GUEST) && connection_has_proxy(rank->connection))) {
        error = on_proxy(task, pid ? pid_on_host(pid) : 0, resource, arg[2] ? &wanted : NULL, &old);
    } else {
        error = inherit(task, resource);
        old = rank->limits[resource];
        if (!error && arg[2])
            error = change(task, resource, wanted);
    }
    return error ?: arg[3] ? copy_out(task, arg[3], &old, sizeof old) : 0;
}

long syscall_getrlimit(struct task *task, const uint64_t *arg)
{
    return arg[1] ? syscall_prlimit64(task, (uint64_t[]){0, arg[0], 0, arg[1]}) : -EFAULT;
}

long syscall_setrlimit(struct task *task, const uint64_t *arg)
{
    return arg[1] ? syscall_prlimit64(task, (uint64_t[]){0, arg[0], arg[1], 0}) : -EFAULT;
}
