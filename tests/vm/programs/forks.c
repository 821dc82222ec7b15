/* An MPI program that starts processes. */
#include "check.h"

#include <mpi.h>
#include <sys/wait.h>

int main(int argc, char **argv)
{
    int rank, status;
    char line[100];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (!fork())
        _exit(3 + rank);
    wait(&status);
    fgets(line, sizeof line, popen("echo hello | tr a-z A-Z", "r"));
    printf("rank %d: child gave %d, shell gave %s", rank, WEXITSTATUS(status), line);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
}
