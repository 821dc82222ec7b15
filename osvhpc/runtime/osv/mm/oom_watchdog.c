/* OSv v0.57.0 aborts when memory runs out. Later kernels may try again for ever instead. */
#include <unistd.h>

#include "mm/mm.h"

#define LEAST_FREE (1UL << 20)
#define CHECK_MICROSECONDS 500000
#define MOST_CHECKS 6

static void *watch(void *unused)
{
    for (int checks = 0; checks < MOST_CHECKS; checks = memory_free() < LEAST_FREE ? checks + 1 : 0)
        usleep(CHECK_MICROSECONDS);
    die("out of memory");
    return unused;
}

void oom_watchdog_start(void)
{
    start_thread(watch, NULL, -1);
}
