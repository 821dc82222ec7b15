/* Writes and reads files in the working folder. Each line is a sample: a name and a figure. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define BLOCK (1 << 20)
#define BLOCKS 64
#define SMALL_FILES 1000
#define SMALL_SIZE 4096
#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static char data[BLOCK];

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static double pass(int files, int blocks, int size, int writing)
{
    double start = now();
    for (int file = 0; file < files; file++) {
        char name[32];
        snprintf(name, sizeof name, "file-%d", file);
        int fd = open(name, writing ? O_WRONLY | O_CREAT | O_TRUNC : O_RDONLY, 0600);
        for (int block = 0; block < blocks; block++)
            MUST((writing ? write(fd, data, size) : read(fd, data, size)) == size);
        MUST(!close(fd) && data[size - 1] == 7 && (writing || !unlink(name)));
    }
    return now() - start;
}

int main(int argc, char **argv)
{
    memset(data, 7, sizeof data);
    for (int sample = 0; argc > 1 && sample < atoi(argv[1]); sample++) {
        printf("write %g\n", BLOCKS * (BLOCK / 1e6) / pass(1, BLOCKS, BLOCK, 1));
        printf("read %g\n", BLOCKS * (BLOCK / 1e6) / pass(1, BLOCKS, BLOCK, 0));
        double writing = pass(SMALL_FILES, 1, SMALL_SIZE, 1);
        printf("small %g\n", SMALL_FILES / (writing + pass(SMALL_FILES, 1, SMALL_SIZE, 0)));
    }
    return 0;
}
