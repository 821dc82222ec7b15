/* Makes small calls on a file in the working folder. Each line is a sample: a name and microseconds.
 * With "lines COUNT" it only prints that many lines, each with a write of its own. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define CALLS 5000
#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void sample(void)
{
    char line[64] = "";
    struct stat status;
    int fd = open("small", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    double start = now();
    for (int call = 0; call < CALLS; call++)
        MUST(write(fd, line, sizeof line) == sizeof line);
    double between = now();
    for (int call = 0; call < CALLS; call++)
        MUST(!stat("small", &status) && status.st_size == CALLS * sizeof line);
    printf("write %g\nstat %g\n", (between - start) / CALLS, (now() - between) / CALLS);
    MUST(!close(fd) && !unlink("small"));
}

int main(int argc, char **argv)
{
    MUST(argc > 1);
    for (int line = 0; argc > 2 && line < atoi(argv[2]); line++)
        MUST(printf("Time = %d, residual 0.000123456\n", line) > 0 && !fflush(stdout));
    for (int turn = 0; turn < atoi(argv[1]); turn++)
        sample();
    return 0;
}
