/* A program to debug. Its argument says what it does. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

volatile int rounds, status = 3;
char *on_heap;
static pthread_barrier_t started;

static void *stuck_reading(void *unused)
{
    int ends[2];
    pthread_barrier_wait(&started);
    return pipe(ends) || read(ends[0], &unused, 1) ? (abort(), NULL) : NULL;
}

static void *spinning(void *unused)
{
    for (pthread_barrier_wait(&started);;)
        continue;
    return unused;
}

static int one_round(int number, double share)
{
    usleep(20000 * share);
    return number + 1;
}

static void *fall_over(void *address)
{
    return *(void **)address;
}

static void crash(const char *how)
{
    pthread_t thread;
    on_heap = strdup("left on the heap");
    mmap(NULL, 1L << 30, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (!strcmp(how, "abort"))
        abort();
    pthread_create(&thread, NULL, fall_over, (void *)24);
    pthread_join(thread, NULL);
}

static void burn(void)
{
    for (struct rusage used; !getrusage(RUSAGE_SELF, &used) && used.ru_utime.tv_usec < 600000 && !used.ru_utime.tv_sec;)
        for (int i = 0; i < 3000000; i++)
            rounds++;
}

int main(int argc, char **argv)
{
    pthread_t thread;
    char ready[32];
    if (argc > 1 && !strcmp(argv[1], "burn"))
        return burn(), 0;
    if (argc > 1 && strcmp(argv[1], "spin"))
        crash(argv[1]);
    pthread_barrier_init(&started, NULL, 2);
    pthread_create(&thread, NULL, argc > 1 ? spinning : stuck_reading, NULL);
    pthread_barrier_wait(&started);
    snprintf(ready, sizeof ready, "ready-%s", getenv("OMPI_COMM_WORLD_RANK") ?: "0");
    close(creat(ready, 0600));
    while (access("go", F_OK))
        rounds = one_round(rounds, 0.5);
    return status;
}
