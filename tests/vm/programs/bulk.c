/* Large reads and writes with every kind of buffer. Each line is a checksum of what arrived. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define SIZE (3 << 20)
#define RW (PROT_READ | PROT_WRITE)

static char in_program[SIZE];
static atomic_int over;

static void show(const char *name, long result, const char *data, size_t size)
{
    unsigned sum = 0;
    for (size_t i = 0; i < size; i += 509)
        sum = sum * 31 + data[i];
    printf("%s %ld %u\n", name, result, sum);
    fflush(stdout);
}

static char *fresh(size_t size, int protection, int kind)
{
    return mmap(NULL, size, protection, kind | MAP_ANONYMOUS, -1, 0);
}

static void *churn(void *unused)
{
    while (!over)
        munmap(memset(fresh(65536, RW, MAP_PRIVATE), 1, 65536), 65536);
    return unused;
}

static void load_code_twice(void)
{
    int fd = open("code", O_RDWR | O_CREAT, 0600);
    char *code = memset(fresh(65536, RW, MAP_PRIVATE), 0, 65536);
    for (char value = 1; value <= 2; value++) {
        pwrite(fd, (char[65536]){0xb8, value, 0, 0, 0, 0xc3}, 65536, 0); /* return VALUE */
        mprotect(code, 65536, RW);
        pread(fd, code, 65536, 0);
        mprotect(code, 65536, PROT_READ | PROT_EXEC);
        show("code", ((int (*)(void))code)(), "", 0);
    }
}

int main(void)
{
    pthread_t thread;
    for (size_t i = 0; i < SIZE; i++)
        in_program[i] = i * 7 + i / 4099;
    int fd = open("data", O_WRONLY | O_CREAT | O_APPEND, 0600);
    show("append", write(fd, in_program + 1, SIZE - 1), "", 0);
    show("zeros", write(fd, fresh(SIZE, PROT_READ, MAP_PRIVATE), 70000), "", 0);
    fd = open("data", O_RDWR);
    char *buffers[] = {in_program, fresh(SIZE, RW, MAP_PRIVATE), fresh(SIZE, RW, MAP_SHARED),
                       mmap(NULL, SIZE, RW, MAP_PRIVATE, fd, 0)};
    pthread_create(&thread, NULL, churn, NULL);
    for (int i = 0; i < 4; i++)
        show("read", pread(fd, buffers[i] + 5, SIZE - 9, 11), buffers[i], SIZE);
    over = 1;
    pthread_join(thread, NULL);
    show("to the end", pread(fd, buffers[1], SIZE, SIZE - 100000), buffers[1], SIZE);
    if (!fork()) {
        show("child", read(fd, buffers[1], SIZE), buffers[1], SIZE);
        exit(0);
    }
    wait(NULL);
    show("parent", lseek(fd, 0, SEEK_CUR), buffers[1], SIZE);
    show("read-only", pread(fd, fresh(SIZE, PROT_READ, MAP_PRIVATE), SIZE, 0), "", 0);
    load_code_twice();
    return 0;
}
