/* One-sided operations, on each kind of window: created, allocated and shared. */
#include <mpi.h>
#include <stdio.h>

#define WORDS 4096
#define TURNS 20

static int rank, size;

static void report(const char *what, long mine)
{
    long total;
    mine *= rank + 1;
    MPI_Reduce(&mine, &total, 1, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (!rank)
        printf("%s %ld\n", what, total);
}

static long weigh(const long *words)
{
    long sum = 0;
    for (int i = 0; i < WORDS; i++)
        sum += words[i] * (i + 1);
    return sum;
}

static void with_fences(void)
{
    static long exposed[WORDS], mine[WORDS], fetched[WORDS];
    int next = (rank + 1) % size;
    MPI_Win window;
    for (int i = 0; i < WORDS; i++)
        mine[i] = i * (rank + 2);
    MPI_Win_create(exposed, sizeof exposed, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(mine, WORDS, MPI_LONG, next, 0, WORDS, MPI_LONG, window);
    MPI_Win_fence(0, window);
    report("put", weigh(exposed));
    MPI_Win_fence(0, window);
    MPI_Accumulate(mine, WORDS, MPI_LONG, 0, 0, WORDS, MPI_LONG, MPI_SUM, window);
    MPI_Win_fence(0, window);
    MPI_Get(fetched, WORDS, MPI_LONG, next, 0, WORDS, MPI_LONG, window);
    MPI_Win_fence(0, window);
    report("accumulate and get", weigh(fetched));
    MPI_Win_free(&window);
}

static void with_locks(void)
{
    long *counter, step = rank + 1, before;
    MPI_Win window;
    MPI_Win_allocate(sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &counter, &window);
    *counter = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    for (int turn = 0; turn <= TURNS; turn++) {
        if (turn == TURNS)
            MPI_Barrier(MPI_COMM_WORLD);
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Fetch_and_op(&step, &before, MPI_LONG, 0, 0, turn < TURNS ? MPI_SUM : MPI_NO_OP, window);
        MPI_Win_unlock(0, window);
    }
    report("fetch and add", before);
    MPI_Win_free(&window);
}

static void with_shared_memory(void)
{
    long *mine, *theirs;
    int place, neighbours, unit;
    MPI_Aint bytes;
    MPI_Comm node;
    MPI_Win window;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &place);
    MPI_Comm_size(node, &neighbours);
    MPI_Win_allocate_shared(WORDS * sizeof(long), sizeof(long), MPI_INFO_NULL, node, &mine, &window);
    MPI_Win_shared_query(window, (place + 1) % neighbours, &bytes, &unit, &theirs);
    MPI_Win_fence(0, window);
    for (int i = 0; i < WORDS; i++)
        theirs[i] = i + 7 * rank;
    MPI_Win_fence(0, window);
    report("shared", weigh(mine));
    MPI_Win_free(&window);
    MPI_Comm_free(&node);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    with_fences();
    with_locks();
    with_shared_memory();
    return MPI_Finalize();
}
