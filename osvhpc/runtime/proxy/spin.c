/* Waking the proxy costs the guest an exit, and far more time than most calls take. So after a call
 * the proxy watches its ring for a moment, if calls have lately come close together, and watching has
 * paid off.
 *
 * Usually it also wants an idle CPU. But in a long burst of calls, being woken for each takes more of
 * the node's CPU time than watching does. And lines of output keep their readers runnable, so that
 * the node looks busier than it is. */
#include <sched.h>
#include <stdio.h>
#include <time.h>
#include <x86intrin.h>

#include "proxy.h"

/* In nanoseconds */
#define AWAKE 250000        /* after a call */
#define AWAKE_FOR_FUSE 1000000 /* on an idle CPU: a guest has one file proxy, and FUSE spaces its calls out */
#define BETWEEN_POLLS 20000 /* of the descriptors, while it is awake */
#define BETWEEN_LOADS 10000000
#define END_OF_BURST 5000000 /* without a call */

#define LONG_BURST 500  /* calls */
#define DENSE 8         /* calls that came soon after another, less two for each that did not */
#define MOST_SKIPPED 64 /* calls after which it does not watch, once watching has failed */

static uint64_t last_call, last_poll, last_load, calls_in_burst, awake_for;
static bool is_awake, is_file_proxy;
static unsigned to_skip, penalty;
static int density;
static int load_file = -1;
static long cpu_count;
static cpu_set_t all_cpus[8], other_cpus[8]; /* those that it may use; those of them that are not its rank's */
static bool has_other_cpus, is_on_other_cpus;

static uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000UL + time.tv_nsec;
}

/* The launcher has bound the proxy to its rank's cores, where the rank's vCPUs now are. */
void spin_start(pid_t launcher)
{
    cpu_set_t own[COUNT(all_cpus)];
    if (launcher && !sched_getaffinity(launcher, sizeof all_cpus, all_cpus) && !sched_getaffinity(0, sizeof own, own)) {
        CPU_OR_S(sizeof own, all_cpus, all_cpus, own);
        CPU_XOR_S(sizeof own, other_cpus, all_cpus, own);
        has_other_cpus = !sched_setaffinity(0, sizeof all_cpus, all_cpus) && CPU_COUNT_S(sizeof own, other_cpus);
    }
    is_file_proxy = option("connection", 0);
    cpu_count = sysconf(_SC_NPROCESSORS_ONLN);
    load_file = descriptor_set_aside(open("/proc/loadavg", O_RDONLY));
}

/* The count of runnable threads includes this one. */
static bool has_cpu_to_itself(void)
{
    static long runnable;
    char text[128] = "";
    if (last_call - last_load > (runnable <= cpu_count ? BETWEEN_LOADS : BETWEEN_LOADS / 10)) {
        last_load = last_call;
        if (pread(load_file, text, sizeof text - 1, 0) <= 0 || sscanf(text, "%*s %*s %*s %ld", &runnable) != 1)
            runnable = LONG_MAX;
    }
    return runnable <= cpu_count;
}

/* Linux likes to wake a thread on its waker's CPU. There the proxy and the vCPU would each watch for
 * the other in vain. */
static void choose_cpus(void)
{
    bool keeps_away = has_other_cpus && calls_in_burst > LONG_BURST && (is_on_other_cpus || has_cpu_to_itself());
    if (keeps_away != is_on_other_cpus)
        sched_setaffinity(0, sizeof all_cpus, keeps_away ? other_cpus : all_cpus);
    is_on_other_cpus = keeps_away;
}

/* The gap before a call that had to wake the proxy includes that delay. */
void spin_note_arrival(void)
{
    bool is_soon = is_awake || now() - last_call < 2 * (is_file_proxy ? AWAKE_FOR_FUSE : AWAKE);
    density = is_soon ? LESSER(density + 1, 2 * DENSE) : GREATER(density - 2, 0);
}

void spin_note_call(void)
{
    uint64_t time = now();
    calls_in_burst = time - last_call < END_OF_BURST ? calls_in_burst + 1 : 0;
    last_call = time;
    choose_cpus();
    if (is_awake)
        penalty = 0;
    else if (to_skip)
        to_skip--;
    is_awake = connection_has_rings() && density >= DENSE && !to_skip &&
               (calls_in_burst > LONG_BURST || has_cpu_to_itself());
    awake_for = is_awake && is_file_proxy && has_cpu_to_itself() ? AWAKE_FOR_FUSE : AWAKE;
    connection_listen(is_awake);
}

bool spin_must_poll(void)
{
    uint64_t time = now();
    if (!is_awake)
        last_poll = time;
    if (time - last_poll < BETWEEN_POLLS)
        return false;
    last_poll = time;
    return true;
}

bool spin_for_call(void)
{
    if (!is_awake)
        return false;
    for (int turn = 0; turn < 64; turn++, _mm_pause())
        if (connection_has_call())
            return true;
    connection_wake_guest(false);
    if (now() - last_call > awake_for) {
        is_awake = false;
        to_skip = penalty;
        penalty = LESSER(2 * penalty + 1, MOST_SKIPPED);
    }
    return is_awake;
}
