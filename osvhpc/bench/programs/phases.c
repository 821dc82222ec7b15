/* Does each kind of work that its arguments name. Before the first, and after each, rank 0 prints a
 * line and waits for a byte from the named pipe "go". The line says how much work was done. */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define CALLS 5000
#define ROUND_TRIPS 2000
#define SECONDS 2

static int rank;

static double write_a_little(void)
{
    int fd = open("small", O_WRONLY | O_CREAT | O_TRUNC, 0600), done = 0;
    while (done < CALLS && write(fd, "sixteen bytes..\n", 16) == 16)
        done++;
    return close(fd) ? 0 : done;
}

static double compute(void)
{
    for (double end = MPI_Wtime() + SECONDS; MPI_Wtime() < end;)
        for (volatile int step = 0; step < 1000000; step++)
            continue;
    return SECONDS;
}

static double exchange(void)
{
    long word = 0;
    for (int turn = 0; turn < 2 * ROUND_TRIPS; turn++) {
        if (turn % 2 == rank)
            MPI_Send(&word, 1, MPI_LONG, !rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(&word, 1, MPI_LONG, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    return 2 * ROUND_TRIPS;
}

int main(int argc, char **argv)
{
    char byte;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    int go = rank ? -1 : open("go", O_RDONLY);
    for (int i = 0; i < argc; i++) {
        double done = !i ? 0 : !strcmp(argv[i], "calls") ? write_a_little() : !strcmp(argv[i], "compute") ? compute() : exchange();
        if (!rank && (printf("%g\n", done) < 0 || fflush(stdout) || read(go, &byte, 1) != 1))
            MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return MPI_Finalize();
}
