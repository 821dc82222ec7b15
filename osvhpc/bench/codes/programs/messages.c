/* Messages small and large, and collectives. The first rank prints what all of them saw. */
#include <mpi.h>
#include <stdio.h>

#define LONGEST (1 << 17)

int main(int argc, char **argv)
{
    static unsigned out[LONGEST], in[LONGEST];
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int count = 2; count <= LONGEST; count *= 16) {
        unsigned hash = 0, total;
        for (int i = 0; i < count; i++)
            out[i] = (i + 1u) * (rank + 3u) + count;
        MPI_Sendrecv(out, count, MPI_UNSIGNED, (rank + 1) % size, 0, in, count, MPI_UNSIGNED,
                     (rank + size - 1) % size, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Bcast(out, count, MPI_UNSIGNED, size - 1, MPI_COMM_WORLD);
        for (int i = 0; i < count; i++)
            hash = hash * 31 + in[i] * (rank + 1u) + out[i];
        MPI_Allreduce(&hash, &total, 1, MPI_UNSIGNED, MPI_SUM, MPI_COMM_WORLD);
        if (!rank)
            printf("%d ranks, %d words: %08x\n", size, count, total);
    }
    return MPI_Finalize();
}
