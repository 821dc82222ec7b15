/* A reduction that is long enough for Open MPI's vector code, and a file written through MPI-IO. */
#include "check.h"

#include <mpi.h>
#include <sys/statfs.h>

#define LENGTH 4096

int main(int argc, char **argv)
{
    static double own[LENGTH], sum[LENGTH];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 0; i < LENGTH; i++)
        own[i] = i * (rank + 1);
    MPI_Allreduce(own, sum, LENGTH, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d has %g\n", rank, sum[LENGTH - 1]);
    if (argc > 1) {
        MPI_File file;
        struct statfs system;
        if (MPI_File_open(MPI_COMM_WORLD, argv[1], MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file) ||
            MPI_File_write_at_all(file, rank * sizeof own, own, LENGTH, MPI_DOUBLE, MPI_STATUS_IGNORE) ||
            MPI_File_close(&file) || statfs(argv[1], &system))
            MPI_Abort(MPI_COMM_WORLD, 1);
        fprintf(stderr, "%#lx\n", system.f_type);
    }
    MPI_Finalize();
}
