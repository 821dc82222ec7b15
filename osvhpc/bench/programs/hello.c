/* The least that an MPI job does. With an argument, it then waits for a file of that name. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    int rank, one = 1, count;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&one, &count, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (!rank)
        printf("%d ranks\n", count);
    fflush(stdout);
    while (argc > 1 && access(argv[1], F_OK))
        usleep(50000);
    return MPI_Finalize();
}
