/* OSv v0.57.0 aborts when memory runs out. Later kernels may try again for ever instead. */
#include <unistd.h>

#include "mm/mm.h"

#define LEAST_FREE (1UL << 20)
#define LOOK_MICROSECONDS 500000
#define MOST_LOOKS 6

static void *watch(void *unused)
{
    for (int looks = 0; looks < MOST_LOOKS; looks = memory_free() < LEAST_FREE ? looks + 1 : 0)
        usleep(LOOK_MICROSECONDS);
    die("out of memory");
    return unused;
}

void oom_watchdog_start(void)
{
    start_thread(watch, NULL, -1);
}
