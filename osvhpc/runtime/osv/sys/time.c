/* OSv sets its date to the whole second, and counts CPU time for the whole guest.
 * Here the date is the host's, and CPU time is a rank's own. */
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/times.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

#define TICK (BILLION / 100)

_Atomic int64_t clock_date_offset;

static int64_t nanoseconds(struct timespec time)
{
    return time.tv_sec >= NEVER / BILLION / 2 ? NEVER / 2 : time.tv_sec * BILLION + time.tv_nsec;
}

static int64_t read_osv_clock(clockid_t clock)
{
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return nanoseconds(now);
}

int64_t clock_now(void)
{
    return read_osv_clock(CLOCK_MONOTONIC) + CLOCK_HEAD_START;
}

int64_t clock_of_thread(struct task *task)
{
    return task->cpu_clock ? read_osv_clock(task->cpu_clock) : 0;
}

int64_t clock_of_rank(struct rank *rank)
{
    int64_t total = rank->ended_cpu_time;
    for (struct task *task = rank->tasks; task; task = task->next)
        total += clock_of_thread(task);
    return total;
}

/* Each answer is a little late, so the largest offset is the best, and time never runs back. */
void clock_set_date(int64_t date)
{
    int64_t offset = date - clock_now();
    if (offset > clock_date_offset)
        clock_date_offset = offset;
}

void clock_adjust(struct task *task)
{
    struct timespec date;
    if (!HOST(task, SYS_clock_gettime, VALUE(CLOCK_REALTIME), OUTPUT(&date, sizeof date)))
        clock_set_date(nanoseconds(date));
}

static bool is_date(clockid_t clock)
{
    return clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE || clock == CLOCK_TAI;
}

static bool is_steady(clockid_t clock)
{
    return clock == CLOCK_MONOTONIC || clock == CLOCK_MONOTONIC_RAW ||
           clock == CLOCK_MONOTONIC_COARSE || clock == CLOCK_BOOTTIME;
}

static int64_t read_clock(struct task *task, clockid_t clock)
{
    if (is_date(clock) || is_steady(clock))
        return vdso_read_clock() + (is_date(clock) ? clock_date_offset : 0);
    if (clock == CLOCK_THREAD_CPUTIME_ID)
        return clock_of_thread(task);
    if (clock == CLOCK_PROCESS_CPUTIME_ID)
        return clock_of_rank(task->rank);
    /* A negative id holds a pid or, with bit 2, a thread id. */
    struct task *subject = ~clock >> 3 ? task_find(task->rank, ~clock >> 3) : task;
    if (clock >= 0 || !subject)
        return -EINVAL;
    return clock & 4 ? clock_of_thread(subject) : clock_of_rank(task->rank);
}

long clock_deadline(struct task *task, uint64_t from, clockid_t clock, bool absolute, int64_t *to)
{
    struct timespec time;
    *to = NEVER;
    if (!from)
        return 0;
    if (copy_in(task, &time, from, sizeof time))
        return -EFAULT;
    if (time.tv_sec < 0 || time.tv_nsec < 0 || time.tv_nsec >= BILLION)
        return -EINVAL;
    if (absolute)
        *to = GREATER(nanoseconds(time) - (is_date(clock) ? clock_date_offset : 0), 0);
    else
        *to = nanoseconds(time) ? nanoseconds(time) + clock_now() : 0;
    return 0;
}

static long put_timespec(struct task *task, uint64_t to, int64_t time)
{
    return copy_out(task, to, &(struct timespec){time / BILLION, time % BILLION}, 16);
}

static struct timeval to_timeval(int64_t time)
{
    return (struct timeval){time / BILLION, time % BILLION / 1000};
}

long syscall_clock_gettime(struct task *task, const uint64_t *arg)
{
    int64_t now = read_clock(task, arg[0]);
    return now < 0 ? now : put_timespec(task, arg[1], now);
}

long syscall_clock_getres(struct task *task, const uint64_t *arg)
{
    if (read_clock(task, arg[0]) < 0)
        return -EINVAL;
    return arg[1] ? put_timespec(task, arg[1], 1) : 0;
}

long syscall_gettimeofday(struct task *task, const uint64_t *arg)
{
    struct timeval now = to_timeval(read_clock(task, CLOCK_REALTIME));
    if (arg[1] && copy_out(task, arg[1], &(struct timezone){0}, sizeof(struct timezone)))
        return -EFAULT;
    return arg[0] ? copy_out(task, arg[0], &now, sizeof now) : 0;
}

long syscall_time(struct task *task, const uint64_t *arg)
{
    time_t now = read_clock(task, CLOCK_REALTIME) / BILLION;
    return arg[0] && copy_out(task, arg[0], &now, sizeof now) ? -EFAULT : now;
}

long syscall_clock_nanosleep(struct task *task, const uint64_t *arg)
{
    int64_t deadline;
    bool absolute = arg[1] & TIMER_ABSTIME;
    if (!is_date(arg[0]) && !is_steady(arg[0]))
        return rank_refuse(task->rank, "clock_nanosleep on a CPU-time clock");
    long error = arg[2] ? clock_deadline(task, arg[2], arg[0], absolute, &deadline) : -EFAULT;
    if (error)
        return error;
    while (!task_interrupted(task))
        if (!task_sleep(task, deadline))
            return 0;
    int64_t left = deadline - clock_now();
    if (!absolute && arg[3] && put_timespec(task, arg[3], GREATER(left, 0)))
        return -EFAULT;
    return -ERESTART_IF_UNHANDLED;
}

long syscall_nanosleep(struct task *task, const uint64_t *arg)
{
    return syscall_clock_nanosleep(task, (uint64_t[]){CLOCK_MONOTONIC, 0, arg[0], arg[1]});
}

long syscall_times(struct task *task, const uint64_t *arg)
{
    struct tms used = {.tms_utime = clock_of_rank(task->rank) / TICK};
    return arg[0] && copy_out(task, arg[0], &used, sizeof used) ? -EFAULT : clock_now() / TICK;
}

long syscall_getrusage(struct task *task, const uint64_t *arg)
{
    struct rusage used = {0};
    int who = arg[0];
    if (who != RUSAGE_CHILDREN) {
        used.ru_utime =
            to_timeval(who == RUSAGE_THREAD ? clock_of_thread(task) : clock_of_rank(task->rank));
        used.ru_maxrss = region_total(task->rank) / 1024;
    }
    return copy_out(task, arg[1], &used, sizeof used);
}

/* Timers run in the proxy, whose signals reach the rank. Its CPU time is not the rank's. */
long syscall_setitimer(struct task *task, const uint64_t *arg)
{
    struct itimerval wanted = {0}, old;
    if (arg[0] != ITIMER_REAL)
        return rank_refuse(task->rank, "setitimer on CPU time");
    if (arg[1] && copy_in(task, &wanted, arg[1], sizeof wanted))
        return -EFAULT;
    return HOST(task, SYS_setitimer, VALUE(arg[0]), INPUT(&wanted, sizeof wanted),
                OUTPUT(&old, sizeof old)) ?: arg[2] ? copy_out(task, arg[2], &old, sizeof old) : 0;
}

long syscall_timer_create(struct task *task, const uint64_t *arg)
{
    struct sigevent event = {0};
    int timer;
    if (arg[1] && copy_in(task, &event, arg[1], sizeof event))
        return -EFAULT;
    if ((!is_date(arg[0]) && !is_steady(arg[0])) || event.sigev_notify & SIGEV_THREAD_ID)
        return rank_refuse(task->rank, "timer_create on CPU time or for a thread");
    return HOST(task, SYS_timer_create, VALUE(arg[0]), INPUT(&event, arg[1] ? sizeof event : 0),
                OUTPUT(&timer, sizeof timer)) ?: copy_out(task, arg[2], &timer, sizeof timer);
}

/* The host's monotonic clock has another origin, so an absolute time is sent as a relative one. */
static long arm_timer(struct task *task, int call, int timer, const uint64_t *arg)
{
    struct itimerspec wanted, old;
    if (copy_in(task, &wanted, arg[2], sizeof wanted))
        return -EFAULT;
    int64_t time = nanoseconds(wanted.it_value);
    if (arg[1] & TIMER_ABSTIME && time) {
        time -= clock_now() + (time > clock_date_offset / 2 ? clock_date_offset : 0);
        time = GREATER(time, 1);
        wanted.it_value = (struct timespec){time / BILLION, time % BILLION};
    }
    return HOST(task, call, VALUE(timer), VALUE(0), INPUT(&wanted, sizeof wanted),
                OUTPUT(&old, sizeof old)) ?: arg[3] ? copy_out(task, arg[3], &old, sizeof old) : 0;
}

long syscall_timer_settime(struct task *task, const uint64_t *arg)
{
    return arm_timer(task, SYS_timer_settime, arg[0], arg);
}

long syscall_timerfd_settime(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    return file ? arm_timer(task, SYS_timerfd_settime, file->host, arg) : -EBADF;
}
