/* Any write to a pipe or terminal may wait, but hardly any does, and a worker costs two changes of
 * thread. So the main thread makes such a call itself if its descriptor is ready. Another process
 * may get there first, and then a timer ends the wait.
 *
 * Lines of output come in streaks. Within one, the proxy leaves the timer's signal unblocked and does
 * not ask for readiness, so each line is one system call. */
#include <time.h>

#include "proxy.h"

#define PATIENCE_NANOSECONDS 2000000

static int timer = -1, streak_descriptor = -1;
static bool is_ticking;

static bool set_timer(long nanoseconds)
{
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = INTERRUPT};
    struct itimerspec period = {{0, nanoseconds}, {0, nanoseconds}};
    if (timer < 0) {
        event._sigev_un._tid = getpid();
        if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer))
            return false;
    }
    return !syscall(SYS_timer_settime, timer, 0, &period, NULL);
}

void attempts_end_streak(void)
{
    if (streak_descriptor >= 0)
        signals_block(false);
    streak_descriptor = -1;
}

void attempts_pause(void)
{
    attempts_end_streak();
    if (is_ticking)
        set_timer(0);
    is_ticking = false;
}

void attempts_forget(void)
{
    timer = -1;
    is_ticking = false;
}

/* A write of up to PIPE_BUF bytes goes whole into a pipe that has room. */
static bool is_small_write(const struct wire_call *call)
{
    return call->number == SYS_write && call->value[2] <= PIPE_BUF;
}

bool attempt_goes_on_with_streak(const struct call *call)
{
    return streak_descriptor >= 0 && is_small_write(&call->wire) && call->wire.flags & CALL_BLOCKS &&
           (int)call->wire.value[0] == streak_descriptor;
}

static bool is_ready(const struct call *call)
{
    bool writes = is_small_write(&call->wire);
    struct pollfd entry = {call->arg[0], writes ? POLLOUT : POLLIN, 0};
    return (writes || call->wire.number == SYS_read) && poll(&entry, 1, 0) > 0;
}

bool attempt(struct call *call, long *result)
{
    if (streak_descriptor < 0) {
        if (!is_ready(call) || !(is_ticking = is_ticking || set_timer(PATIENCE_NANOSECONDS)))
            return false;
        streak_descriptor = call->arg[0];
        signals_block(true);
    }
    was_interrupted = false;
    *result = call_make(call);
    bool is_cut_short = was_interrupted;
    if (is_cut_short || *result <= 0 || !is_small_write(&call->wire))
        attempts_end_streak();
    if (!is_cut_short)
        return true;
    if (call->wire.number == SYS_write && *result > 0 && (uint64_t)*result < call->arg[2]) {
        call->done = *result;
        call->arg[1] += *result;
        call->arg[2] -= *result;
        return false;
    }
    return *result != -EINTR;
}
