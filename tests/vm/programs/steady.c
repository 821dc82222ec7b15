/* Ranks that talk, print and write a file without a pause, until each has seen the file "go". */
#include "check.h"

#include <mpi.h>

#define WORDS 4096

int main(int argc, char **argv)
{
    static long sent[WORDS], received[WORDS];
    int rank, size, over = 0;
    char name[32];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    snprintf(name, sizeof name, "steps-%d", rank);
    FILE *steps = fopen(name, "w");
    for (long step = 1; !over; step++) {
        int from = (rank + size - 1) % size, seen = !access("go", F_OK);
        for (int i = 0; i < WORDS; i++)
            sent[i] = step * i + rank;
        MPI_Sendrecv(sent, WORDS, MPI_LONG, (rank + 1) % size, 0, received, WORDS, MPI_LONG, from, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < WORDS; i++)
            if (received[i] != step * i + from)
                MPI_Abort(MPI_COMM_WORLD, 3);
        if (!rank)
            printf("%ld\n", step);
        fprintf(steps, "%ld\n", step);
        fflush(NULL);
        MPI_Allreduce(&seen, &over, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
        usleep(2000);
    }
    return MPI_Finalize();
}
