/* POSIX timers, interval timers and CPU-time clocks. */
#include "case.h"

#include <sys/time.h>
#include <sys/timerfd.h>

#define HOUR 3600

static timer_t make(clockid_t clock, int number)
{
    timer_t timer;
    struct sigevent event = {.sigev_notify = number ? SIGEV_SIGNAL : SIGEV_NONE, .sigev_signo = number,
                             .sigev_value.sival_int = 42};
    TRY(timer_create(clock, &event, &timer));
    return timer;
}

static void start(timer_t timer, long first, long period)
{
    TRY(timer_settime(timer, 0, &(struct itimerspec){{0, period}, {0, first}}, NULL));
}

static void spin_until_caught(int count)
{
    while (signals_caught < count)
        continue;
}

CASE(a_blocked_timer_queues_one_signal_and_counts_overruns)
{
    siginfo_t info;
    int further = 0;
    sigprocmask(SIG_BLOCK, only(SIGRTMIN), NULL);
    timer_t timer = make(CLOCK_MONOTONIC, SIGRTMIN);
    long before = nanoseconds_on(CLOCK_MONOTONIC);
    start(timer, MILLISECOND, MILLISECOND);
    usleep(100000);
    CHECK(sigwaitinfo(only(SIGRTMIN), &info) == SIGRTMIN);
    CHECK(info.si_overrun >= 99 && info.si_overrun == timer_getoverrun(timer));
    CHECK(info.si_overrun <= (nanoseconds_on(CLOCK_MONOTONIC) - before) / MILLISECOND);
    SHOW(info.si_code), SHOW(info.si_value.sival_int);
    TRY(timer_delete(timer));
    while (sigtimedwait(only(SIGRTMIN), NULL, &(struct timespec){0}) > 0)
        further++;
    CHECK(further <= 1);
}

CASE(two_timers_with_one_signal_both_queue_it)
{
    sigprocmask(SIG_BLOCK, only(SIGUSR1), NULL);
    timer_t one = make(CLOCK_REALTIME, SIGUSR1), other = make(CLOCK_BOOTTIME, SIGUSR1);
    start(one, 1, 0), start(other, 1, 0);
    usleep(10000);
    SHOW(sigwaitinfo(only(SIGUSR1), NULL)), SHOW(sigwaitinfo(only(SIGUSR1), NULL));
    timer_delete(one), timer_delete(other);
}

CASE(a_timer_with_no_signal_can_be_read)
{
    struct itimerspec left;
    timer_t timer = make(CLOCK_MONOTONIC, 0);
    TRY(timer_settime(timer, 0, &(struct itimerspec){{7, 8}, {HOUR, 0}}, NULL));
    TRY(timer_settime(timer, 0, &(struct itimerspec){{0, 0}, {0, 1}}, &left));
    CHECK(left.it_value.tv_sec > HOUR / 2 && left.it_value.tv_sec <= HOUR);
    SHOW(left.it_interval.tv_sec), SHOW(left.it_interval.tv_nsec);
    usleep(1000);
    TRY(timer_gettime(timer, &left)), SHOW(left.it_value.tv_sec), SHOW(left.it_value.tv_nsec);
    timer_delete(timer);
}

CASE(an_absolute_time_is_on_the_timers_own_clock)
{
    clockid_t clocks[] = {CLOCK_REALTIME, CLOCK_MONOTONIC, CLOCK_PROCESS_CPUTIME_ID, CLOCK_THREAD_CPUTIME_ID};
    catch_signal(SIGUSR1);
    for (int i = 0; i < 4; i++) {
        timer_t timer = make(clocks[i], SIGUSR1);
        long end = nanoseconds_on(clocks[i]) + 20 * MILLISECOND;
        struct itimerspec when = {.it_value = {end / 1000000000, end % 1000000000}};
        TRY(timer_settime(timer, TIMER_ABSTIME, &when, NULL));
        spin_until_caught(i + 1);
        CHECK(nanoseconds_on(clocks[i]) >= end);
        timer_delete(timer);
    }
}

CASE(a_cpu_timer_stands_still_while_the_process_sleeps)
{
    catch_signal(SIGUSR1);
    timer_t timer = make(CLOCK_PROCESS_CPUTIME_ID, SIGUSR1);
    long end = nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID) + 100 * MILLISECOND;
    start(timer, 100 * MILLISECOND, 0);
    usleep(150000);
    CHECK(!signals_caught || nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID) >= end);
    timer_delete(timer);
}

static void *await_own_timer(void *unused)
{
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR1};
    event._sigev_un._tid = own_tid();
    TRY(timer_create(CLOCK_MONOTONIC, &event, &timer));
    start(timer, MILLISECOND, 0);
    spin_until_caught(1);
    CHECK(catching_thread == own_tid());
    timer_delete(timer);
    return unused;
}

CASE(a_timer_signals_the_thread_that_it_names)
{
    pthread_t thread;
    catch_signal(SIGUSR1);
    pthread_create(&thread, NULL, await_own_timer, NULL);
    pthread_join(thread, NULL);
}

static void *spin(void *count)
{
    spin_until_caught((long)count);
    return NULL;
}

CASE(interval_timers_send_their_own_signals)
{
    int numbers[] = {[ITIMER_REAL] = SIGALRM, [ITIMER_VIRTUAL] = SIGVTALRM, [ITIMER_PROF] = SIGPROF};
    for (int which = 0; which < 3; which++) {
        struct itimerval old;
        catch_signal(numbers[which]);
        TRY(setitimer(which, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL));
        spin_until_caught(signals_caught + 3);
        TRY(setitimer(which, &(struct itimerval){0}, &old));
        SHOW(last_caught.si_signo), SHOW(last_caught.si_code), SHOW(old.it_interval.tv_usec);
    }
}

CASE(a_sleep_on_the_process_clock_ends_by_another_threads_work)
{
    pthread_t thread;
    pthread_create(&thread, NULL, spin, (void *)1);
    long before = nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID);
    SHOW(clock_nanosleep(CLOCK_PROCESS_CPUTIME_ID, 0, &(struct timespec){0, 20 * MILLISECOND}, NULL));
    CHECK(nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID) - before >= 20 * MILLISECOND);
    signals_caught = 1;
    pthread_join(thread, NULL);
}

static void *end_at_once(void *unused)
{
    return unused;
}

CASE(the_cpu_clock_can_be_read_while_another_process_starts_threads)
{
    pid_t child = fork();
    for (int turn = 0; !child && turn < 300; turn++) {
        pthread_t thread;
        pthread_create(&thread, NULL, end_at_once, NULL);
        pthread_join(thread, NULL);
    }
    if (!child)
        _exit(0);
    long first = nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID), last;
    do
        last = nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID);
    while (!waitpid(child, NULL, WNOHANG) || last == first);
    CHECK(last > first);
}

CASE(alarm_and_setitimer_are_one_timer)
{
    struct itimerval left;
    SHOW(alarm(HOUR));
    TRY(getitimer(ITIMER_REAL, &left));
    CHECK(left.it_value.tv_sec > HOUR / 2 && left.it_value.tv_sec <= HOUR);
    CHECK(alarm(0) > HOUR / 2);
    SHOW(alarm(0));
}

CASE(a_timer_goes_on_after_its_signal_was_ignored)
{
    signal(SIGUSR1, SIG_IGN);
    timer_t timer = make(CLOCK_MONOTONIC, SIGUSR1);
    start(timer, MILLISECOND, MILLISECOND);
    usleep(10000);
    catch_signal(SIGUSR1);
    spin_until_caught(2);
    timer_delete(timer);
}

CASE(bad_arguments)
{
    int id;
    struct itimerspec times = {{0, 0}, {0, 1000000000}};
    struct sigevent no_signal = {.sigev_signo = 65}, no_way = {.sigev_notify = 9, .sigev_signo = 1};
    struct sigevent no_thread = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = 1};
    timer_t timer = make(CLOCK_MONOTONIC, 0);
    TRY(timer_settime(timer, 0, &times, NULL)), TRY(timer_settime(timer, TIMER_ABSTIME, &times, NULL));
    timer_delete(timer);
    TRY(syscall(SYS_timer_create, 99, NULL, &id)), TRY(syscall(SYS_timer_create, CLOCK_MONOTONIC_RAW, NULL, &id));
    TRY(syscall(SYS_timer_create, 0, &no_signal, &id)), TRY(syscall(SYS_timer_create, 0, &no_way, &id));
    TRY(syscall(SYS_timer_create, 0, &no_thread, &id)), TRY(syscall(SYS_timer_create, 0, NULL, 8L));
    TRY(syscall(SYS_timer_delete, -1)), TRY(syscall(SYS_timer_gettime, 9999, &times));
    TRY(syscall(SYS_timer_getoverrun, 9999)), TRY(syscall(SYS_getitimer, 3, &times));
    TRY(setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000000}, {0, 0}}, NULL));
    SHOW(clock_nanosleep(99, 0, &(struct timespec){0, 1}, NULL));
    SHOW(clock_nanosleep(CLOCK_MONOTONIC_COARSE, 0, &(struct timespec){0, 1}, NULL));
    SHOW(clock_nanosleep(CLOCK_MONOTONIC, 0, &(struct timespec){-1, 0}, NULL));
    int fd = timerfd_create(CLOCK_MONOTONIC, 0);
    TRY(timerfd_settime(fd, TFD_TIMER_ABSTIME, &times, NULL));
    TRY(timerfd_settime(fd, 8, &(struct itimerspec){0}, NULL));
    close(fd);
}

/* The library reads these in the vDSO. */
CASE(the_library_and_the_kernel_read_the_same_clocks)
{
    static const clockid_t clocks[] = {CLOCK_REALTIME, CLOCK_MONOTONIC, CLOCK_MONOTONIC_RAW, CLOCK_REALTIME_COARSE,
                                       CLOCK_MONOTONIC_COARSE, CLOCK_BOOTTIME, CLOCK_TAI};
    for (size_t i = 0; i < sizeof clocks / sizeof *clocks; i++) {
        struct timespec middle;
        long before = nanoseconds_on(clocks[i]);
        syscall(SYS_clock_gettime, clocks[i], &middle);
        long by_kernel = middle.tv_sec * 1000 * MILLISECOND + middle.tv_nsec;
        CHECK(before <= by_kernel && by_kernel <= nanoseconds_on(clocks[i]));
    }
    time_t before = syscall(SYS_time, NULL), stored, returned = time(&stored);
    CHECK(before <= returned && returned == stored && returned <= syscall(SYS_time, NULL));
}
