/* Each time the file "ask" appears, answers with the date and the monotonic
 * clock. Meanwhile it watches that the monotonic clock never goes back. */
#include "check.h"

#include <time.h>

static double seconds(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(void)
{
    for (double last = 0; access("go", F_OK); usleep(20000)) {
        int asked = !unlink("ask");
        double now = seconds(CLOCK_MONOTONIC);
        if (now < last)
            return fprintf(stderr, "the monotonic clock went from %f to %f\n", last, now), 1;
        last = now;
        if (asked) {
            FILE *file = fopen("writing", "w");
            fprintf(file, "%f %f\n", seconds(CLOCK_REALTIME), now);
            fclose(file);
            rename("writing", "answer");
        }
    }
    return 0;
}
