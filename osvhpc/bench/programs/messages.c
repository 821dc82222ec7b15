/* Two ranks send a message to and fro. Each line is a sample: a name and a figure. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define LARGE (1 << 20)
#define SAMPLE_SECONDS 0.2

static char data[LARGE];

/* The seconds that one way takes. Rank 0 says in the message's first byte when to stop. */
static double one_way(int rank, int size, int batch)
{
    double start = MPI_Wtime();
    long trips = 0;
    for (data[0] = 1; data[0];) {
        for (int i = 0; i < batch; i++, trips++) {
            if (!rank && i == batch - 1)
                data[0] = MPI_Wtime() - start < SAMPLE_SECONDS;
            if (!rank)
                MPI_Send(data, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
            MPI_Recv(data, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            if (rank)
                MPI_Send(data, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
        }
    }
    return (MPI_Wtime() - start) / trips / 2;
}

int main(int argc, char **argv)
{
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int sample = 0; sample <= atoi(argv[1]); sample++) { /* the first only warms up */
        double latency = one_way(rank, 8, 100), large = one_way(rank, LARGE, 2);
        if (sample && !rank)
            printf("latency %g\nbandwidth %g\n", latency * 1e6, LARGE / large / 1e6);
    }
    return MPI_Finalize();
}
