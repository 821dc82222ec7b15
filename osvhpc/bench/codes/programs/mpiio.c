/* MPI-IO: ranks write interleaved parts of one file, and each reads what another wrote. */
#include <mpi.h>
#include <stdio.h>

#define BLOCK 25 /* so that no part begins on a page */
#define BLOCKS 200
#define WORDS (BLOCK * BLOCKS)

static int rank, size;

static void settle(MPI_File file)
{
    MPI_File_sync(file);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_File_sync(file);
}

static void report(const char *what, const int *words)
{
    long mine = 0, total;
    for (int i = 0; i < WORDS; i++)
        mine += (long)words[i] * (i + 1) * (rank + 1);
    MPI_Reduce(&mine, &total, 1, MPI_LONG, MPI_SUM, 0, MPI_COMM_WORLD);
    if (!rank)
        printf("%s %ld\n", what, total);
}

int main(int argc, char **argv)
{
    static int mine[WORDS], theirs[WORDS];
    MPI_Datatype stripes;
    MPI_File file;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Offset next = (rank + 1) % size, end = (MPI_Offset)size * WORDS;
    for (int i = 0; i < WORDS; i++)
        mine[i] = i * (rank + 2) + 1;
    MPI_Type_vector(BLOCKS, BLOCK, BLOCK * size, MPI_INT, &stripes);
    MPI_Type_commit(&stripes);
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(MPI_COMM_WORLD, "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);

    MPI_File_set_view(file, rank * BLOCK * sizeof(int), MPI_INT, stripes, "native", MPI_INFO_NULL);
    MPI_File_write_all(file, mine, WORDS, MPI_INT, MPI_STATUS_IGNORE);
    settle(file);
    MPI_File_set_view(file, next * BLOCK * sizeof(int), MPI_INT, stripes, "native", MPI_INFO_NULL);
    MPI_File_read_all(file, theirs, WORDS, MPI_INT, MPI_STATUS_IGNORE);
    report("collective", theirs);

    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    MPI_File_write_at(file, end + rank * WORDS, mine, WORDS, MPI_INT, MPI_STATUS_IGNORE);
    settle(file);
    MPI_File_read_at(file, end + next * WORDS, theirs, WORDS, MPI_INT, MPI_STATUS_IGNORE);
    report("independent", theirs);

    MPI_File_seek_shared(file, 2 * end, MPI_SEEK_SET);
    MPI_File_write_ordered(file, mine, WORDS, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_write_ordered(file, theirs, WORDS, MPI_INT, MPI_STATUS_IGNORE);
    settle(file);
    /* Each rank must find the pointer where the others left it. */
    for (int turn = 0; turn < size; turn++) {
        if (turn == rank)
            MPI_File_write_shared(file, mine, WORDS, MPI_INT, MPI_STATUS_IGNORE);
        settle(file);
    }
    MPI_File_read_at(file, 4 * end + next * WORDS, theirs, WORDS, MPI_INT, MPI_STATUS_IGNORE);
    report("shared pointer", theirs);

    MPI_File_close(&file);
    MPI_Type_free(&stripes);
    return MPI_Finalize();
}
