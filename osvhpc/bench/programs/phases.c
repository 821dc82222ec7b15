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
#define MOST_SECONDS 20 /* after which calls and messages end early */

static int rank;

static void give_up(const char *file)
{
    perror(file);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static double write_a_little(void)
{
    int fd = open("small", O_WRONLY | O_CREAT | O_TRUNC, 0600), done = 0;
    for (double end = MPI_Wtime() + MOST_SECONDS; done < CALLS && MPI_Wtime() < end; done++)
        if (write(fd, "sixteen bytes..\n", 16) != 16)
            give_up("small");
    if (close(fd))
        give_up("small");
    return done;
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
    long is_last = 0, trips = 0;
    for (double end = MPI_Wtime() + MOST_SECONDS; !is_last;) {
        is_last = ++trips == ROUND_TRIPS || MPI_Wtime() > end; /* rank 0's word counts */
        if (!rank)
            MPI_Send(&is_last, 1, MPI_LONG, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(&is_last, 1, MPI_LONG, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank)
            MPI_Send(&is_last, 1, MPI_LONG, 0, 0, MPI_COMM_WORLD);
    }
    return 2 * trips;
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
