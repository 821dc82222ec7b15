/* What `osvhpc doctor` runs in each guest: a little of all that a job needs. With -DWITH_MPI it is
 * an MPI program. Each rank then says in one line where it ran. */
#include <cpuid.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

#define COUNT 4096 /* enough for the C and MPI libraries to use their widest vectors */

static int rank, size = 1;
static double given[COUNT], sums[COUNT];
static volatile sig_atomic_t caught;

static void require(int condition, const char *part)
{
    if (!condition) {
        fprintf(stderr, "the self-test of %s failed\n", part);
        exit(1);
    }
}

static void *fill(void *unused)
{
    for (int i = 0; i < COUNT; i++)
        given[i] = round(exp(log(i + 1)));
    return unused;
}

static void test_arithmetic(void)
{
    pthread_t thread;
    require(!pthread_create(&thread, NULL, fill, NULL) && !pthread_join(thread, NULL), "threads");
#ifdef WITH_MPI
    MPI_Allreduce(given, sums, COUNT, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
#else
    memcpy(sums, given, sizeof sums);
#endif
    for (int i = 0; i < COUNT; i++)
        require(sums[i] == size * (i + 1), "arithmetic");
}

static void note_signal(int number)
{
    caught = number;
}

static void test_signals(void)
{
    signal(SIGUSR1, note_signal);
    require(!raise(SIGUSR1) && caught == SIGUSR1, "signals");
}

static double now(void)
{
    struct timespec time;
    require(!clock_gettime(CLOCK_MONOTONIC, &time), "clocks");
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void test_clock(void)
{
    double before = now();
    require(!usleep(20000) && now() - before > 0.019, "clocks");
}

/* The caller looks for this file on the host. */
static void test_files(void)
{
    char name[32];
    snprintf(name, sizeof name, "rank-%d", rank);
    FILE *file = fopen(name, "w");
    require(file && fprintf(file, "%.0f\n", sums[COUNT - 1]) > 0 && !fclose(file), "files");
}

/* On OSv, a rank's code segment is not Linux's. A Linux guest has a boot id of its own. */
static void say_where(void)
{
    unsigned highest, name[4] = {0};
    unsigned short selector;
    char boot[40] = "unknown";
    __cpuid(0x40000000, highest, name[0], name[1], name[2]);
    __asm__("mov %%cs, %0" : "=r"(selector));
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "r");
    if (file)
        require(fscanf(file, "%39s", boot) == 1 && !fclose(file), "/proc");
    printf("rank=%d hypervisor=%s segment=%x boot=%s\n", rank, highest ? (char *)name : "none",
           selector, boot);
}

int main(void)
{
#ifdef WITH_MPI
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
#endif
    test_arithmetic();
    test_signals();
    test_clock();
    test_files();
    say_where();
#ifdef WITH_MPI
    MPI_Finalize();
#endif
    return 0;
}
