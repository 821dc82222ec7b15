/* A program in an image that runs without a launcher has no rank proxy, and OSv knows no processes.
 * This answers the calls about the process that the proxy would have made. */
#include <linux/capability.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "fs/local/local.h"
#include "routes.h"

#define RANK (call->task->rank)
#define OPEN_FILES 1024
#define MOST_OPEN_FILES 16384 /* OSv's own limit */
#define LINUX_RELEASE "4.19.0" /* programs test this, and the runtime serves calls of that age */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;

void no_proxy_report(struct rank *rank, const struct host_call *call)
{
    if (call->number == CALL_UNSERVED)
        dprintf(2, "osvhpc: %s called %s, which OSv cannot serve\n", rank->program, rank->unserved);
    pthread_mutex_lock(&lock);
    pthread_cond_broadcast(&ended);
    pthread_mutex_unlock(&lock);
}

int no_proxy_wait(struct rank *rank)
{
    pthread_mutex_lock(&lock);
    while (rank->record->status == RUNNING)
        pthread_cond_wait(&ended, &lock);
    pthread_mutex_unlock(&lock);
    /* The supervisor holds this until it has closed the rank's files. */
    for (bool closed = false; !closed; usleep(closed ? 0 : 1000)) {
        pthread_mutex_lock(&rank->lock);
        closed = !rank->connection;
        pthread_mutex_unlock(&rank->lock);
    }
    return shell_status(rank->record->status);
}

static long do_uname(struct local_args *call)
{
    struct utsname *names = (void *)call->arg[0];
    if (!names)
        return -EFAULT;
    *names = (struct utsname){"Linux", "", LINUX_RELEASE, "OSv", "x86_64", "(none)"};
    return checked(gethostname(names->nodename, sizeof names->nodename));
}

static long do_identity(struct local_args *call)
{
    int id = call->number == SYS_getresuid ? RANK->uid : RANK->gid;
    for (int i = 0; i < 3; i++)
        if (call->arg[i])
            *(int *)call->arg[i] = id;
    return 0;
}

/* The limits that the rank starts with. sys/limits.c keeps them from then on. */
static long do_limit(struct local_args *call)
{
    struct rlimit *limit = (void *)call->arg[3];
    int which = call->arg[1];
    if (call->arg[0])
        return -ESRCH;
    limit->rlim_cur = which == RLIMIT_STACK ? RANK->stack_size : which == RLIMIT_NOFILE ? OPEN_FILES
                      : which == RLIMIT_CORE ? 0 : RLIM_INFINITY;
    limit->rlim_max = which == RLIMIT_NOFILE ? MOST_OPEN_FILES : RLIM_INFINITY;
    return 0;
}

static bool is_self(struct local_args *call, int pid)
{
    return !pid || pid == RANK->pid;
}

static long do_priority(struct local_args *call)
{
    int nice = call->arg[2];
    if ((unsigned)call->arg[0] > PRIO_USER)
        return -EINVAL;
    if (!is_self(call, call->arg[1]))
        return -ESRCH;
    if (call->number == SYS_getpriority)
        return PRIO_MAX - RANK->nice;
    if (nice < RANK->nice && RANK->uid)
        return -EACCES;
    RANK->nice = LESSER(GREATER(nice, PRIO_MIN), PRIO_MAX - 1);
    return 0;
}

static long do_priority_range(struct local_args *call)
{
    int policy = call->arg[0];
    if (policy == SCHED_FIFO || policy == SCHED_RR)
        return call->number == SYS_sched_get_priority_max ? 99 : 1;
    return policy == SCHED_OTHER || policy == SCHED_BATCH || policy == SCHED_IDLE ? 0 : -EINVAL;
}

static long do_umask(struct local_args *call)
{
    mode_t old = RANK->view->umask;
    RANK->view->umask = call->arg[0] & 0777;
    return old;
}

static long do_random(struct local_args *call)
{
    return call->arg[0] ? checked(getrandom((void *)call->arg[0], call->arg[1], 0)) : -EFAULT;
}

/* It has none. sys/credentials.c has checked the header, and gives room for both halves of the sets. */
static long do_capabilities(struct local_args *call)
{
    memset((void *)call->arg[1], 0, 2 * sizeof(struct __user_cap_data_struct));
    return 0;
}

static long do_date(struct local_args *call) { return checked(clock_gettime(call->arg[0], (void *)call->arg[1])); }
static long zero(struct local_args *call) { return (void)call, 0; }
static long nobody(struct local_args *call) { return (void)call, -ESRCH; }

const struct local_call local_process_calls[] = {
    {SYS_uname, do_uname}, {SYS_getrandom, do_random}, {SYS_clock_gettime, do_date}, {SYS_umask, do_umask},
    {SYS_getresuid, do_identity}, {SYS_getresgid, do_identity},
    {SYS_getgroups, zero}, {SYS_capget, do_capabilities},
    {SYS_prctl, zero}, /* it has no capabilities, and no parent that could end */
    {SYS_getpriority, do_priority}, {SYS_setpriority, do_priority},
    {SYS_sched_get_priority_max, do_priority_range}, {SYS_sched_get_priority_min, do_priority_range},
    {SYS_prlimit64, do_limit},
    {SYS_kill, nobody}, {SYS_rt_sigqueueinfo, nobody},
    {0},
};
