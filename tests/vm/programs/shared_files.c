/* Ranks store alternate bytes of one mapped page, and append records through MPI-IO's shared pointer. */
#include <fcntl.h>
#include <mpi.h>
#include <sys/mman.h>
#include <unistd.h>

#define SIZE 100

int main(int argc, char **argv)
{
    int rank, ranks, fd = open("mapped", O_RDWR | O_CREAT, 0644), failed = ftruncate(fd, SIZE);
    MPI_File log;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    char *bytes = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    for (int i = rank; i < SIZE; i += ranks)
        bytes[i] = 'A' + rank;
    failed |= MPI_File_open(MPI_COMM_WORLD, "log", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &log);
    for (int i = 0; i < 100; i++)
        failed |= MPI_File_write_shared(log, "0123456789abcde\n", 16, MPI_CHAR, MPI_STATUS_IGNORE);
    MPI_File_close(&log);
    MPI_Finalize();
    return failed;
}
