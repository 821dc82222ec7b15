/* MPI jobs that end in every way. Rank 1 does what the argument says. */
#include "check.h"

#include <mpi.h>
#include <sys/syscall.h>

#define LARGE (1 << 20)

static void communicate(int rank, int size)
{
    static int sent[LARGE], received[LARGE];
    long own = 0, sum;
    for (int i = 0; i < LARGE; i++)
        sent[i] = i * (rank + 1) % 1009;
    MPI_Sendrecv(sent, LARGE, MPI_INT, (rank + 1) % size, 0, received, LARGE, MPI_INT,
                 (rank + size - 1) % size, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < LARGE; i++)
        own += received[i];
    MPI_Allreduce(&own, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d received %ld of %ld\n", rank, size, own, sum);
}

int main(int argc, char **argv)
{
    int rank = atoi(getenv("OMPI_COMM_WORLD_RANK") ?: "0"), size;
    char text[4096] = "";
    CASE("early") if (rank == 1) return 5;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    CASE("sum") communicate(rank, size);
    CASE("where") {
        const char *value = getenv("GIVEN") ?: "unset";
        printf("%s %s in %s", argv[2], value, getcwd(text, sizeof text));
        printf(" read %s\n", fgets(text, sizeof text, stdin) ?: "nothing");
    }
    CASE("wait") {
        snprintf(text, sizeof text, "ready-%d", rank);
        close(creat(text, 0644));
        while (access("go", F_OK))
            usleep(20000);
        communicate(rank, size);
    }
    if (rank == 1) {
        CASE("exit") exit(7);
        CASE("abort") MPI_Abort(MPI_COMM_WORLD, 9);
        CASE("segv") *(volatile int *)8 = 1;
        CASE("hidden-ptrace") syscall(SYS_ptrace, 0, 0, 0, 0);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    CASE("outlive") if (rank == 0) sleep(1), puts("still here");
    exit(0);
}
