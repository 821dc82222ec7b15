/* MPI with OpenMP: loops, tasks, thread-private data, and messages sent by every thread. */
#include <mpi.h>
#include <omp.h>
#include <stdio.h>

#define THREADS 3

static long own;
#pragma omp threadprivate(own)

static long fibonacci(int n)
{
    long a, b;
    if (n < 2)
        return n;
#pragma omp task shared(a) if (n > 10)
    a = fibonacci(n - 1);
    b = fibonacci(n - 2);
#pragma omp taskwait
    return a + b;
}

int main(int argc, char **argv)
{
    int rank, size, level;
    long threads = 0, squares = 0, tasks = 0, heard = 0, totals[4];
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    if (level != MPI_THREAD_MULTIPLE) {
        fputs("this MPI library does not let several threads call it\n", stderr);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    omp_set_dynamic(0);
#pragma omp parallel num_threads(THREADS) reduction(+ : heard)
    {
        int me = omp_get_thread_num();
        long theirs;
        own = 100 * rank + me;
#pragma omp critical
        threads++;
#pragma omp for schedule(dynamic, 500) reduction(+ : squares)
        for (long i = rank; i < 100000; i += size)
            squares += i * i;
#pragma omp single
        tasks = fibonacci(16 + rank % 2);
        MPI_Sendrecv(&own, 1, MPI_LONG, (rank + 1) % size, me, &theirs, 1, MPI_LONG,
                     (rank + size - 1) % size, me, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        heard += theirs * (me + 1);
    }
    long mine[] = {threads, squares, tasks, heard};
    MPI_Reduce(mine, totals, 4, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (!rank)
        printf("threads %ld\nsquares %ld\ntasks %ld\nheard %ld\n", totals[0], totals[1], totals[2],
               totals[3]);
    return MPI_Finalize();
}
