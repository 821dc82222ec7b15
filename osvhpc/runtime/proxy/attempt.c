/* Any write to a pipe or terminal may wait, but hardly any does, and a worker costs two changes of
 * thread. So the main thread makes such a call itself if its descriptor is ready. Another process
 * may get there first, and then a timer ends the wait. */
#include <time.h>

#include "proxy.h"

#define PATIENCE_NANOSECONDS 2000000

static int timer = -1;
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

void attempts_pause(void)
{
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
static bool is_ready(const struct call *call)
{
    bool writes = call->wire.number == SYS_write && call->arg[2] <= PIPE_BUF;
    struct pollfd entry = {call->arg[0], writes ? POLLOUT : POLLIN, 0};
    return (writes || call->wire.number == SYS_read) && poll(&entry, 1, 0) > 0;
}

bool attempt(struct call *call, long *result)
{
    if (!is_ready(call) || !(is_ticking = is_ticking || set_timer(PATIENCE_NANOSECONDS)))
        return false;
    signals_block(true);
    was_interrupted = false;
    *result = call_make(call);
    signals_block(false);
    if (!was_interrupted)
        return true;
    if (call->wire.number == SYS_write && *result > 0 && (uint64_t)*result < call->arg[2]) {
        call->done = *result;
        call->arg[1] += *result;
        call->arg[2] -= *result;
        return false;
    }
    return *result != -EINTR;
}
