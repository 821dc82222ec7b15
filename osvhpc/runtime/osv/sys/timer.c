/* OSv has one alarm for the whole guest, and no POSIX timers. Here each rank has Linux's timers,
 * and its supervisor thread sends their signals.
 *
 * As on Linux, a timer has at most one signal queued. A periodic one is armed again when that
 * signal is taken, and the periods that passed meanwhile are its overruns. */
#include "sys/timer.h"

#include <limits.h>
#include <sys/time.h>

#include "mm/mm.h"

/* Bounds on the time that a periodic timer leaves the rank between two signals. */
#define SHORTEST_GAP 20000L
#define LONGEST_GAP 10000000L

/* timer_create gives ids from 0 up. */
enum { REAL_ITIMER = -1, VIRTUAL_ITIMER = -2, PROF_ITIMER = -3, SOFT_CPU_LIMIT = -4, HARD_CPU_LIMIT = -5 };

struct timer {
    struct timer *next;
    struct rank *rank;
    int id;
    struct clock clock;   /* as it was created */
    struct clock running; /* the same, but a relative time on the date clock runs on the steady one */
    int signal;           /* or 0 */
    int tid;              /* the thread that gets the signal, or 0 for any */
    union sigval value;
    int64_t expiry, interval; /* NEVER if it is disarmed */
    bool queued;
    int overruns;            /* of the last signal that was taken */
    int64_t gap, not_before; /* by clock_now */
    unsigned turn;
};

struct setting {
    int64_t value, interval;
};

static struct timer **slot_of(struct rank *rank, int id)
{
    struct timer **slot = &rank->timers;
    while (*slot && (*slot)->id != id)
        slot = &(*slot)->next;
    return slot;
}

static struct timer *add_timer(struct rank *rank, int id, struct clock clock, int signal)
{
    struct timer *timer = allocate(sizeof *timer);
    *timer = (struct timer){.next = rank->timers, .rank = rank, .id = id, .clock = clock, .running = clock,
                            .signal = signal, .expiry = NEVER, .gap = SHORTEST_GAP};
    return rank->timers = timer;
}

static void remove_timer(struct timer **slot)
{
    struct timer *timer = *slot;
    signal_withdraw(timer->rank, timer);
    *slot = timer->next;
    free(timer);
}

void timers_forget_created(struct rank *rank)
{
    for (struct timer **slot = &rank->timers; *slot;)
        if ((*slot)->id >= 0)
            remove_timer(slot);
        else
            slot = &(*slot)->next;
}

void timers_forget(struct rank *rank)
{
    while (rank->timers)
        remove_timer(&rank->timers);
}

/* Moves a periodic timer's expiry past the present, and gives the periods that were skipped. */
static int64_t advance(struct timer *timer, int64_t gap)
{
    int64_t late = clock_read(timer->rank, timer->running) - timer->expiry;
    int64_t skipped = GREATER(late, 0) / timer->interval;
    timer->expiry += (skipped + 1) * timer->interval;
    timer->not_before = clock_now() + gap;
    return skipped;
}

void timer_signal_taken(struct timer *timer, siginfo_t *info)
{
    timer->queued = false;
    if (!timer->interval || timer->expiry == NEVER)
        return;
    int64_t skipped = advance(timer, timer->gap);
    timer->overruns = LESSER(skipped, INT_MAX);
    if (timer->id >= 0)
        info->si_overrun = timer->overruns;
    task_wake(timer->rank->supervisor);
}

/* A signal can cost more in a guest than on Linux. If a timer's next signal is already waiting when
 * a handler returns, the program itself would never run, so that timer's gap widens. */
void timers_handler_returned(struct task *task)
{
    for (struct timer *timer = task->rank->timers; timer; timer = timer->next) {
        if (timer->queued && !(task->blocked & SIGNAL_BIT(timer->signal)))
            timer->gap = LESSER(2 * timer->gap, LONGEST_GAP);
        else
            timer->gap = GREATER(timer->gap - timer->gap / 32, SHORTEST_GAP);
    }
}

/* Profilers expect a CPU timer's signal in a thread that is using the CPU. Those take turns. */
static struct task *next_busy_task(struct timer *timer)
{
    unsigned busy = 0;
    struct task *task, *chosen = NULL;
    for (task = timer->rank->tasks; task; task = task->next)
        busy += task->in_rank_code;
    unsigned skip = busy ? timer->turn++ % busy : 0;
    for (task = timer->rank->tasks; task && !chosen; task = task->next)
        if (task->in_rank_code && !skip--)
            chosen = task;
    return chosen;
}

static void fire(struct timer *timer)
{
    struct task *target = timer->tid ? task_find(timer->rank, timer->tid) : NULL;
    struct task *favourite = is_cpu_clock(timer->running) ? next_busy_task(timer) : NULL;
    siginfo_t info = {.si_signo = timer->signal, .si_code = timer->id < 0 ? SI_KERNEL : SI_TIMER};
    if (timer->id >= 0) {
        info.si_timerid = timer->id;
        info.si_value = timer->value;
    }
    timer->queued = (target || !timer->tid) && signal_send_for_timer(timer->rank, target, favourite, &info, timer);
    if (!timer->interval)
        timer->expiry = NEVER;
    else if (!timer->queued) /* the signal is ignored, so there is no hurry */
        advance(timer, LONGEST_GAP);
}

/* By clock_now; 0 if it is due. */
static int64_t next_look(struct timer *timer)
{
    if (!timer->signal || timer->queued || timer->expiry == NEVER)
        return NEVER;
    int64_t now = clock_read(timer->rank, timer->running);
    if (now < 0)
        return timer->expiry = NEVER;
    if (now < timer->expiry) {
        int64_t look = clock_next_look(timer->rank, timer->running, timer->expiry - now);
        return GREATER(look, timer->not_before);
    }
    return timer->not_before > clock_now() ? timer->not_before : 0;
}

int64_t timers_expire(struct rank *rank)
{
    int64_t soonest = NEVER;
    for (struct timer *timer = rank->timers; timer && !rank->ending; timer = timer->next) {
        int64_t look = next_look(timer);
        if (!look) {
            fire(timer);
            look = next_look(timer);
        }
        soonest = LESSER(soonest, look);
    }
    return soonest;
}

static struct setting setting_of(struct timer *timer)
{
    timers_expire(timer->rank);
    int64_t now = clock_read(timer->rank, timer->running), left = timer->expiry - now;
    if (timer->expiry == NEVER || now < 0)
        left = 0;
    else if (left <= 0 && timer->interval)
        left = timer->interval - -left % timer->interval;
    else if (left <= 0) /* 0 says that it has expired, so not before its signal is sent */
        left = timer->signal != 0;
    return (struct setting){left, timer->interval};
}

/* Gives the earlier setting. */
static struct setting arm(struct timer *timer, struct setting wanted, bool absolute)
{
    struct setting old = setting_of(timer);
    signal_withdraw(timer->rank, timer);
    timer->queued = false;
    timer->overruns = timer->not_before = 0;
    timer->running = timer->clock;
    if (!absolute && timer->clock.kind == DATE_CLOCK)
        timer->running.kind = STEADY_CLOCK;
    timer->interval = wanted.value ? wanted.interval : 0;
    timer->expiry = !wanted.value ? NEVER : wanted.value + (absolute ? 0 : clock_read(timer->rank, timer->running));
    timers_expire(timer->rank);
    task_wake(timer->rank->supervisor);
    return old;
}

static struct timer *builtin_timer(struct rank *rank, int id)
{
    static const int signals[] = {[-REAL_ITIMER] = SIGALRM, [-VIRTUAL_ITIMER] = SIGVTALRM, [-PROF_ITIMER] = SIGPROF,
                                  [-SOFT_CPU_LIMIT] = SIGXCPU, [-HARD_CPU_LIMIT] = SIGKILL};
    struct clock clock = {.kind = id == REAL_ITIMER ? STEADY_CLOCK : RANK_CPU_CLOCK};
    return *slot_of(rank, id) ?: add_timer(rank, id, clock, signals[-id]);
}

static int64_t from_cpu_limit(rlim_t seconds)
{
    return seconds > INT_MAX ? 0 : GREATER((int64_t)seconds * BILLION, 1);
}

void timers_limit_cpu(struct rank *rank, struct rlimit seconds)
{
    int64_t soft = seconds.rlim_cur < seconds.rlim_max ? from_cpu_limit(seconds.rlim_cur) : 0;
    arm(builtin_timer(rank, HARD_CPU_LIMIT), (struct setting){from_cpu_limit(seconds.rlim_max), 0}, true);
    arm(builtin_timer(rank, SOFT_CPU_LIMIT), (struct setting){soft, BILLION}, true);
}

long syscall_alarm(struct task *task, const uint64_t *arg)
{
    struct setting wanted = {(unsigned)arg[0] * BILLION, 0};
    int64_t left = arm(builtin_timer(task->rank, REAL_ITIMER), wanted, false).value;
    return left ? GREATER((left + BILLION / 2) / BILLION, 1) : 0;
}

static struct timer *itimer(struct rank *rank, unsigned which)
{
    return which <= ITIMER_PROF ? builtin_timer(rank, REAL_ITIMER - (int)which) : NULL;
}

static int64_t from_timeval(struct timeval time)
{
    bool valid = (unsigned long)time.tv_usec < 1000000;
    return valid ? timespec_to_nanoseconds((struct timespec){time.tv_sec, time.tv_usec * 1000}) : -EINVAL;
}

static long put_itimerval(struct task *task, uint64_t to, struct setting setting)
{
    struct itimerval times = {to_timeval(setting.interval), to_timeval(setting.value + 999)};
    return copy_out(task, to, &times, sizeof times);
}

long syscall_getitimer(struct task *task, const uint64_t *arg)
{
    struct timer *timer = itimer(task->rank, arg[0]);
    return timer ? put_itimerval(task, arg[1], setting_of(timer)) : -EINVAL;
}

long syscall_setitimer(struct task *task, const uint64_t *arg)
{
    struct itimerval times = {0};
    if (arg[1] && copy_in(task, &times, arg[1], sizeof times))
        return -EFAULT;
    struct timer *timer = itimer(task->rank, arg[0]);
    struct setting wanted = {from_timeval(times.it_value), from_timeval(times.it_interval)};
    if (!timer || wanted.value < 0 || wanted.interval < 0)
        return -EINVAL;
    struct setting old = arm(timer, wanted, false);
    return arg[2] ? put_itimerval(task, arg[2], old) : 0;
}

long syscall_timer_create(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    struct clock clock;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGALRM};
    if (arg[1] && copy_in(task, &event, arg[1], sizeof event))
        return -EFAULT;
    long error = clock_to_wait_on(task, arg[0], &clock);
    if (error)
        return error;
    int how = event.sigev_notify, tid = how == SIGEV_THREAD_ID ? event._sigev_un._tid : 0;
    if (how == SIGEV_THREAD_ID ? !task_find(rank, tid) : how != SIGEV_SIGNAL && how != SIGEV_NONE && how != SIGEV_THREAD)
        return -EINVAL;
    if (how != SIGEV_NONE && (event.sigev_signo < 1 || event.sigev_signo > 64))
        return -EINVAL;
    int id;
    do
        id = rank->timers_made++ & INT_MAX;
    while (*slot_of(rank, id));
    if (copy_out(task, arg[2], &id, sizeof id))
        return -EFAULT;
    struct timer *timer = add_timer(rank, id, clock, how == SIGEV_NONE ? 0 : event.sigev_signo);
    timer->tid = tid;
    timer->value = arg[1] ? event.sigev_value : (union sigval){.sival_ptr = (void *)(long)id};
    return 0;
}

static struct timer *posix_timer(struct task *task, int id)
{
    return id < 0 ? NULL : *slot_of(task->rank, id);
}

static long put_itimerspec(struct task *task, uint64_t to, struct setting setting)
{
    struct itimerspec times = {to_timespec(setting.interval), to_timespec(setting.value)};
    return copy_out(task, to, &times, sizeof times);
}

long syscall_timer_settime(struct task *task, const uint64_t *arg)
{
    struct itimerspec times;
    if (!arg[2])
        return -EINVAL;
    if (copy_in(task, &times, arg[2], sizeof times))
        return -EFAULT;
    struct timer *timer = posix_timer(task, arg[0]);
    struct setting wanted = {timespec_to_nanoseconds(times.it_value), timespec_to_nanoseconds(times.it_interval)};
    if (!timer || wanted.value < 0 || wanted.interval < 0)
        return -EINVAL;
    if (clock_read(task->rank, timer->clock) < 0)
        return -ESRCH;
    struct setting old = arm(timer, wanted, arg[1] & TIMER_ABSTIME);
    return arg[3] ? put_itimerspec(task, arg[3], old) : 0;
}

long syscall_timer_gettime(struct task *task, const uint64_t *arg)
{
    struct timer *timer = posix_timer(task, arg[0]);
    return timer ? put_itimerspec(task, arg[1], setting_of(timer)) : -EINVAL;
}

long syscall_timer_getoverrun(struct task *task, const uint64_t *arg)
{
    struct timer *timer = posix_timer(task, arg[0]);
    return timer ? timer->overruns : -EINVAL;
}

long syscall_timer_delete(struct task *task, const uint64_t *arg)
{
    if (!posix_timer(task, arg[0]))
        return -EINVAL;
    remove_timer(slot_of(task->rank, arg[0]));
    return 0;
}
