/* Rank 0 stores to the address of a variable of rank 1's, and to where OSv keeps its kernel and all
 * physical memory. */
#include <mpi.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>

static sigjmp_buf after_fault;

static void on_fault(int number)
{
    siglongjmp(after_fault, number);
}

static const char *store(unsigned long address)
{
    if (sigsetjmp(after_fault, 1))
        return "faults";
    *(volatile int *)address = 0;
    return "is done";
}

int main(int argc, char **argv)
{
    int rank;
    unsigned long theirs = 0x380000000000;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    signal(SIGSEGV, on_fault);
    if (rank)
        *(int *)mmap((void *)theirs, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) = 7;
    MPI_Barrier(MPI_COMM_WORLD);
    const unsigned long addresses[] = {theirs, 0x40300000, 0x100000005000, 0x400000400000};
    for (int i = 0; !rank && i < 4; i++)
        printf("a store to %#lx %s\n", addresses[i], store(addresses[i]));
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank)
        printf("rank 1 %s\n", *(volatile int *)theirs == 7 ? "kept its value" : "was changed");
    MPI_Finalize();
}
