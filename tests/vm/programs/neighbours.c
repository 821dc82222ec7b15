/* Uses each kind of memory that the MPI ranks of one node share. */
#include <mpi.h>
#include <semaphore.h>
#include <stdio.h>
#include <unistd.h>

#define WORDS (1 << 17)
#define MESSAGES 32
#define SHARED_BYTES (40 << 20)
#define TURNS 2000

static int rank, size;

static void report(const char *what, long mine)
{
    long total;
    MPI_Reduce(&mine, &total, 1, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (!rank)
        printf("%s %ld\n", what, total);
}

static void pass_messages(void)
{
    static long words[WORDS];
    long sum = 0;
    for (int i = 0; i < WORDS; i++)
        words[i] = i + rank;
    for (int turn = 0; turn < MESSAGES; turn++) {
        MPI_Sendrecv_replace(words, WORDS, MPI_LONG, (rank + 1) % size, 0, (rank + size - 1) % size,
                             0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        sum += words[turn] * (rank + 1);
    }
    report("messages", sum);
}

/* Each rank sleeps on a futex in its own part of the window, until its neighbour wakes it. */
static long pass_a_baton(sem_t *mine, sem_t *theirs, MPI_Comm node)
{
    int place;
    MPI_Comm_rank(node, &place);
    sem_init(mine, 1, place == 0);
    MPI_Barrier(node);
    long rounds = 0;
    for (; rounds < 5 && !sem_wait(mine); rounds++)
        usleep(10000), sem_post(theirs);
    MPI_Barrier(node);
    return rounds;
}

static void share_a_window(void)
{
    long *mine, *theirs, last = SHARED_BYTES / sizeof(long) - 1;
    int neighbours, unit;
    MPI_Aint bytes;
    MPI_Comm node;
    MPI_Win window;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &neighbours);
    report("neighbours", neighbours);
    MPI_Win_allocate_shared(SHARED_BYTES, sizeof(long), MPI_INFO_NULL, node, &mine, &window);
    MPI_Win_shared_query(window, (rank + 1) % neighbours, &bytes, &unit, &theirs);
    MPI_Win_fence(0, window);
    theirs[0] = theirs[last] = rank + 7;
    MPI_Win_fence(0, window);
    report("stores", (mine[0] + mine[last]) * (rank + 1));
    report("batons", pass_a_baton((sem_t *)(mine + 8), (sem_t *)(theirs + 8), node));
    MPI_Win_free(&window);
    MPI_Comm_free(&node);
}

/* Long enough for ranks to meet at the window's lock. */
static void contend(void)
{
    static long ones[1024] = {1};
    long *counters;
    MPI_Win window;
    MPI_Win_allocate(sizeof ones, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &counters, &window);
    counters[0] = 0;
    MPI_Win_fence(0, window);
    for (int turn = 0; turn < TURNS; turn++)
        MPI_Accumulate(ones, 1024, MPI_LONG, 0, 0, 1024, MPI_LONG, MPI_SUM, window);
    MPI_Win_fence(0, window);
    report("accumulated", counters[0]);
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    pass_messages();
    share_a_window();
    contend();
    return MPI_Finalize();
}
