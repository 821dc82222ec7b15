/* OSv sets its date to the whole second, and counts CPU time for the whole guest.
 * Here the date is the host's, and CPU time is a rank's own. */
#include <sys/time.h>
#include <sys/timerfd.h>

#include "compat/kernel.h"
#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"
#include "sys/timer.h"

#define FAR_OFF (NEVER / 3) /* 97 years: a sum of three such times does not overflow */
#define CPU_CLOCK_STEP 1000000L /* how closely a timer follows a CPU clock; Linux takes a tick */

/* A negative clockid_t holds the complement of a pid or a thread id, and then these bits. */
enum { CLOCK_TYPE = 3, CLOCK_OF_THREAD = 4, CLOCK_OWNER_SHIFT = 3 };

_Atomic int64_t clock_date_offset;

int64_t timespec_to_nanoseconds(struct timespec time)
{
    if (time.tv_sec < 0 || time.tv_nsec < 0 || time.tv_nsec >= BILLION)
        return -EINVAL;
    return time.tv_sec >= FAR_OFF / BILLION ? FAR_OFF : time.tv_sec * BILLION + time.tv_nsec;
}

int64_t clock_now(void)
{
    struct timespec now = {0};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return timespec_to_nanoseconds(now) + CLOCK_HEAD_START;
}

int64_t clock_of_thread(struct task *task)
{
    return task->thread ? kernel_thread_time(task->thread) : 0;
}

int64_t clock_of_rank(struct rank *rank)
{
    int64_t total = rank->ended_threads.user + rank->ended_threads.system;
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
        clock_set_date(timespec_to_nanoseconds(date));
}

/* Gives -ESRCH for the CPU clock of another process. */
static long identify(struct task *task, clockid_t id, struct clock *clock)
{
    int owner = id < 0 ? ~id >> CLOCK_OWNER_SHIFT : 0;
    *clock = (struct clock){.kind = is_date(id) ? DATE_CLOCK : STEADY_CLOCK};
    if (id < 0 && (id & CLOCK_TYPE) == CLOCK_TYPE) /* a device's clock */
        return -EINVAL;
    if (id == CLOCK_THREAD_CPUTIME_ID || (id < 0 && id & CLOCK_OF_THREAD)) {
        *clock = (struct clock){THREAD_CPU_CLOCK, owner ?: task->tid};
        return task_find(task->rank, clock->tid) ? 0 : -EINVAL;
    }
    if (id == CLOCK_PROCESS_CPUTIME_ID || id < 0) {
        clock->kind = RANK_CPU_CLOCK;
        return !owner || owner == task->rank->pid || owner == task->tid ? 0 : -ESRCH;
    }
    return is_date(id) || is_steady(id) ? 0 : -EINVAL;
}

int64_t clock_read(struct rank *rank, struct clock clock)
{
    if (!is_cpu_clock(clock))
        return vdso_read_clock() + (clock.kind == DATE_CLOCK ? clock_date_offset : 0);
    if (clock.kind == RANK_CPU_CLOCK)
        return clock_of_rank(rank);
    struct task *task = task_find(rank, clock.tid);
    return task ? clock_of_thread(task) : -EINVAL;
}

static int64_t read_clock(struct task *task, clockid_t id)
{
    struct clock clock;
    struct timespec time;
    long error = identify(task, id, &clock);
    if (error != -ESRCH)
        return error ?: clock_read(task->rank, clock);
    return HOST(task, SYS_clock_gettime, VALUE(id), OUTPUT(&time, sizeof time)) ?: timespec_to_nanoseconds(time);
}

long clock_to_wait_on(struct task *task, clockid_t id, struct clock *clock)
{
    if (id == CLOCK_MONOTONIC_RAW || id == CLOCK_MONOTONIC_COARSE || id == CLOCK_REALTIME_COARSE)
        return -EOPNOTSUPP;
    long error = identify(task, id, clock);
    if (error != -ESRCH)
        return error;
    return read_clock(task, id) < 0 ? -EINVAL : rank_refuse(task->rank, "a wait on another process's CPU clock");
}

int64_t clock_next_look(struct rank *rank, struct clock clock, int64_t remaining)
{
    int tasks = 0;
    if (clock.kind == RANK_CPU_CLOCK) { /* it runs as many times faster as there are busy threads */
        for (struct task *task = rank->tasks; task; task = task->next)
            tasks++;
        remaining /= GREATER(tasks, 1);
    }
    if (clock.kind == DATE_CLOCK) /* it jumps when a suspended guest goes on */
        remaining = LESSER(remaining, BILLION);
    return clock_now() + (is_cpu_clock(clock) ? GREATER(remaining, CPU_CLOCK_STEP) : remaining);
}

long clock_deadline(struct task *task, uint64_t from, clockid_t clock, bool absolute, int64_t *to)
{
    struct timespec time;
    *to = NEVER;
    if (!from)
        return 0;
    if (copy_in(task, &time, from, sizeof time))
        return -EFAULT;
    int64_t given = timespec_to_nanoseconds(time);
    if (given < 0)
        return given;
    if (absolute)
        *to = GREATER(given - (is_date(clock) ? clock_date_offset : 0), 0);
    else
        *to = given ? given + clock_now() : 0;
    return 0;
}

static long put_timespec(struct task *task, uint64_t to, int64_t time)
{
    struct timespec converted = to_timespec(time);
    return copy_out(task, to, &converted, sizeof converted);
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

long syscall_settimeofday(struct task *task, const uint64_t *arg)
{
    struct timeval date = {0};
    if (arg[0] && copy_in(task, &date, arg[0], sizeof date))
        return -EFAULT;
    return date.tv_sec < 0 || (unsigned long)date.tv_usec >= BILLION / 1000 ? -EINVAL : -EPERM;
}

long syscall_clock_settime(struct task *task, const uint64_t *arg)
{
    struct timespec time;
    clockid_t id = arg[0];
    if (id != CLOCK_REALTIME && (id >= 0 || read_clock(task, id) < 0))
        return -EINVAL;
    if (copy_in(task, &time, arg[1], sizeof time))
        return -EFAULT;
    return id == CLOCK_REALTIME && timespec_to_nanoseconds(time) < 0 ? -EINVAL : -EPERM;
}

long syscall_time(struct task *task, const uint64_t *arg)
{
    time_t now = read_clock(task, CLOCK_REALTIME) / BILLION;
    return arg[0] && copy_out(task, arg[0], &now, sizeof now) ? -EFAULT : now;
}

long syscall_clock_nanosleep(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    struct clock clock;
    struct timespec time;
    bool absolute = arg[1] & TIMER_ABSTIME;
    if ((int)arg[0] == CLOCK_THREAD_CPUTIME_ID)
        return -EOPNOTSUPP;
    long error = clock_to_wait_on(task, arg[0], &clock) ?: copy_in(task, &time, arg[2], sizeof time);
    if (error)
        return error;
    int64_t end = timespec_to_nanoseconds(time), now;
    if (end < 0 || (clock.kind == THREAD_CPU_CLOCK && clock.tid == task->tid))
        return -EINVAL;
    if (!absolute && clock.kind == DATE_CLOCK)
        clock.kind = STEADY_CLOCK;
    if (!absolute)
        end = task_deadline(task, end + clock_read(rank, clock));
    while ((now = clock_read(rank, clock)) < end && !task_interrupted(task))
        task_sleep(task, now < 0 ? NEVER : clock_next_look(rank, clock, end - now));
    if (now >= end)
        return 0;
    if (!absolute && arg[3] && put_timespec(task, arg[3], end - now))
        return -EFAULT;
    return -ERESTART_IF_UNHANDLED;
}

long syscall_nanosleep(struct task *task, const uint64_t *arg)
{
    return syscall_clock_nanosleep(task, (uint64_t[]){CLOCK_MONOTONIC, 0, arg[0], arg[1]});
}

/* A timerfd is the proxy's. The host's monotonic clock has another origin, so an absolute time on
 * that clock is sent as a relative one. A date is told from it by its size. */
long syscall_timerfd_settime(struct task *task, const uint64_t *arg)
{
    struct itimerspec wanted, old;
    struct file *file = file_get(task, arg[0]);
    int flags = arg[1];
    if (copy_in(task, &wanted, arg[2], sizeof wanted))
        return -EFAULT;
    if (!file || file->kind != FILE_HOST)
        return file ? -EINVAL : -EBADF;
    int64_t time = timespec_to_nanoseconds(wanted.it_value);
    if (flags & TFD_TIMER_ABSTIME && time > 0 && time < clock_date_offset / 2) {
        time -= clock_now();
        wanted.it_value = to_timespec(GREATER(time, 1));
        flags &= ~TFD_TIMER_ABSTIME;
    }
    return HOST(task, SYS_timerfd_settime, VALUE(file->host), VALUE(flags), INPUT(&wanted, sizeof wanted),
                OUTPUT(&old, sizeof old)) ?: arg[3] ? copy_out(task, arg[3], &old, sizeof old) : 0;
}
