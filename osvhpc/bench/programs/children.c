/* Forks, has the child execute this program again with no argument, and waits for it. Each line is a
 * sample: a name and milliseconds. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHILDREN 40

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}

static void run_child(char *program)
{
    int status;
    pid_t pid = fork();
    if (!pid)
        _exit(execl(program, program, NULL));
    if (pid < 0 || waitpid(pid, &status, 0) != pid || status) {
        fprintf(stderr, "a child failed\n");
        exit(1);
    }
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return 0;
    run_child(argv[0]); /* an emulator translates the code only once */
    for (int turn = 0; turn < atoi(argv[1]); turn++) {
        double start = now();
        for (int child = 0; child < CHILDREN; child++)
            run_child(argv[0]);
        printf("child %g\n", (now() - start) / CHILDREN);
    }
    return 0;
}
