/* Clocks and timers. */
#pragma once

#include "sys/rank.h"

/* What a clockid_t stands for, apart from the task that named it. */
struct clock {
    enum { STEADY_CLOCK, DATE_CLOCK, RANK_CPU_CLOCK, THREAD_CPU_CLOCK } kind;
    int tid; /* of the last kind */
};

/* sys/time.c */
/* For a timer or a sleep, which not every clock allows. */
long clock_to_wait_on(struct task *task, clockid_t id, struct clock *clock);
int64_t clock_read(struct rank *rank, struct clock clock); /* negative if its thread has ended */
/* When, by clock_now, to look again at a CLOCK that has REMAINING nanoseconds to go. */
int64_t clock_next_look(struct rank *rank, struct clock clock, int64_t remaining);
int64_t timespec_to_nanoseconds(struct timespec time); /* negative if it is malformed */

static inline bool is_date(clockid_t clock)
{
    return clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE || clock == CLOCK_TAI;
}

static inline bool is_steady(clockid_t clock)
{
    return clock == CLOCK_MONOTONIC || clock == CLOCK_MONOTONIC_RAW ||
           clock == CLOCK_MONOTONIC_COARSE || clock == CLOCK_BOOTTIME;
}

static inline bool is_cpu_clock(struct clock clock) { return clock.kind >= RANK_CPU_CLOCK; }

static inline struct timespec to_timespec(int64_t time)
{
    return (struct timespec){time / BILLION, time % BILLION};
}

static inline struct timeval to_timeval(int64_t time)
{
    return (struct timeval){time / BILLION, time % BILLION / 1000};
}

/* sys/timer.c */
/* Sends the signals that are due, and says when to call it again. */
int64_t timers_expire(struct rank *rank);
void timers_forget(struct rank *rank);
void timers_forget_created(struct rank *rank); /* those of timer_create */
void timers_limit_cpu(struct rank *rank, struct rlimit seconds);
/* The timer's signal has left its queue. This fills in INFO's overrun count. */
void timer_signal_taken(struct timer *timer, siginfo_t *info);
void timers_handler_returned(struct task *task);

/* sys/signal.c. False if the signal was dropped; otherwise timer_signal_taken will follow.
 * With no TARGET it is for any task, and FAVOURITE, if not NULL, is asked first. */
bool signal_send_for_timer(struct rank *rank, struct task *target, struct task *favourite,
                           const siginfo_t *info, struct timer *timer);
void signal_withdraw(struct rank *rank, const struct timer *timer);
