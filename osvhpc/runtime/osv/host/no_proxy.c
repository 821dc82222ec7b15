/* A program in an image that runs without a launcher has no rank proxy, and OSv knows no processes.
 * This answers the calls about the process that the proxy would have made. */
#include <stdio.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "fs/local/local.h"
#include "routes.h"

#define RANK (call->task->rank)
#define OPEN_FILES 1024
#define LINUX_RELEASE "4.19.0" /* programs test this, and the runtime serves calls of that age */

/* Under the rank's lock. */
struct alarm {
    struct task *sleeper;
    int64_t deadline, interval;
};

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

static void *ring(void *argument)
{
    struct rank *rank = argument;
    struct alarm *alarm = rank->view->alarm;
    pthread_mutex_lock(&rank->lock);
    while (!rank->ending) {
        if (alarm->deadline <= clock_now()) {
            alarm->deadline = alarm->interval ? clock_now() + alarm->interval : NEVER;
            signal_send(rank, NULL, &(siginfo_t){.si_signo = SIGALRM, .si_code = SI_KERNEL});
        }
        task_sleep(alarm->sleeper, alarm->deadline);
    }
    pthread_mutex_unlock(&rank->lock);
    return NULL;
}

static int64_t from_timeval(struct timeval time)
{
    return LESSER(time.tv_sec, INT_MAX) * BILLION + time.tv_usec * 1000;
}

static struct timeval to_timeval(int64_t time)
{
    return (struct timeval){time / BILLION, time % BILLION / 1000};
}

static struct itimerval swap_alarm(struct rank *rank, const struct itimerval *wanted)
{
    struct alarm *alarm = rank->view->alarm;
    if (!alarm) {
        alarm = rank->view->alarm = allocate(sizeof *alarm);
        *alarm = (struct alarm){task_create(rank, 0), NEVER, 0};
        start_thread(ring, rank, -1);
    }
    int64_t now = clock_now(), left = alarm->deadline == NEVER ? 0 : GREATER(alarm->deadline - now, 1000);
    struct itimerval old = {to_timeval(alarm->interval), to_timeval(left)};
    if (wanted) {
        alarm->deadline = from_timeval(wanted->it_value) ? now + from_timeval(wanted->it_value) : NEVER;
        alarm->interval = from_timeval(wanted->it_interval);
        task_wake(alarm->sleeper);
    }
    return old;
}

static long do_timer(struct local_args *call)
{
    if (call->number == SYS_alarm) {
        struct timeval left = swap_alarm(RANK, &(struct itimerval){.it_value.tv_sec = (unsigned)call->arg[0]}).it_value;
        return left.tv_sec + (left.tv_usec >= 500000 || (!left.tv_sec && left.tv_usec));
    }
    bool sets = call->number == SYS_setitimer;
    struct itimerval *old = (void *)call->arg[sets ? 2 : 1];
    if (!old)
        return -EFAULT;
    *old = call->arg[0] == ITIMER_REAL ? swap_alarm(RANK, sets ? (void *)call->arg[1] : NULL) : (struct itimerval){0};
    return 0;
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

/* Nothing enforces a limit, so a new one is taken and has no effect. */
static long do_limit(struct local_args *call)
{
    bool recent = call->number == SYS_prlimit64;
    struct rlimit *limit = call->number == SYS_setrlimit ? NULL : (void *)call->arg[recent ? 3 : 1];
    int which = call->arg[recent];
    if (limit) {
        limit->rlim_cur = which == RLIMIT_STACK ? RANK->stack_size : which == RLIMIT_NOFILE ? OPEN_FILES
                          : which == RLIMIT_CORE ? 0 : RLIM_INFINITY;
        limit->rlim_max = limit->rlim_cur;
    }
    return 0;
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

static long do_date(struct local_args *call) { return checked(clock_gettime(call->arg[0], (void *)call->arg[1])); }
static long own_pid(struct local_args *call) { return RANK->pid; }
static long zero(struct local_args *call) { return (void)call, 0; }
static long usual_priority(struct local_args *call) { return (void)call, 20; }
static long nobody(struct local_args *call) { return (void)call, -ESRCH; }

const struct local_call local_process_calls[] = {
    {SYS_uname, do_uname}, {SYS_getrandom, do_random}, {SYS_clock_gettime, do_date}, {SYS_umask, do_umask},
    {SYS_getresuid, do_identity}, {SYS_getresgid, do_identity},
    {SYS_getgroups, zero}, {SYS_getppid, zero}, {SYS_setpgid, zero}, {SYS_prctl, zero},
    {SYS_getpgrp, own_pid}, {SYS_getpgid, own_pid}, {SYS_getsid, own_pid}, {SYS_setsid, own_pid},
    {SYS_getpriority, usual_priority}, {SYS_setpriority, zero},
    {SYS_sched_get_priority_max, zero}, {SYS_sched_get_priority_min, zero},
    {SYS_getrlimit, do_limit}, {SYS_setrlimit, do_limit}, {SYS_prlimit64, do_limit},
    {SYS_alarm, do_timer}, {SYS_getitimer, do_timer}, {SYS_setitimer, do_timer},
    {SYS_kill, nobody}, {SYS_rt_sigqueueinfo, nobody},
    {0},
};
