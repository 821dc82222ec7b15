/* mappings CASE [ARGUMENT...] ...: uses mapped files, and prints what Linux defines of the result. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define PAGE 4096L
#define RW (PROT_READ | PROT_WRITE)
#define MUST(condition) ((condition) ? (void)0 : (printf("line %d: %m\n", __LINE__), exit(9)))
#define SHOW(call) (errno = 0, printf("%s: %ld", #call, (long)(call)), printf(" %d\n", errno))
/* The signal that a statement raises, or 0. */
#define SIGNAL_OF(statement) ({ int number = sigsetjmp(back, 1); if (!number) { statement; } number; })

static sigjmp_buf back;
static char **arguments;

static void caught(int number)
{
    siglongjmp(back, number);
}

static int create(const char *name, int flags, long size)
{
    int fd = open(name, O_RDWR | O_CREAT | flags, 0644);
    MUST(fd >= 0 && !ftruncate(fd, size));
    return fd;
}

static char *map(int fd, long size, int sharing, long offset)
{
    char *at = mmap(NULL, size, RW, sharing, fd, offset);
    MUST(at != MAP_FAILED);
    return at;
}

static int byte_at(int fd, long offset)
{
    char byte;
    return pread(fd, &byte, 1, offset) == 1 ? byte : -1;
}

static void descriptors(void)
{
    int fd = create("append", O_APPEND, PAGE + 10), reader = open("append", O_RDONLY);
    char *at = map(fd, 2 * PAGE, MAP_SHARED, 0);
    memset(at, 'M', PAGE + 10);
    SHOW(byte_at(reader, 5));
    SHOW(write(fd, "tail", 4));
    SHOW(at[PAGE + 10]);
    SHOW(msync(at, PAGE, MS_SYNC));
    SHOW(sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE));
    SHOW(syncfs(-1));
    SHOW(pwrite(open("append", O_WRONLY), "WWWW", 4, 100));
    SHOW(at[100]);
    memset(at, 'M', PAGE);
    SHOW(mprotect(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, reader, 0), PAGE, RW));
    /* Calls whose buffers are pages that nothing has touched yet. */
    char *fresh = map(create("fresh", 0, 600 * PAGE), 601 * PAGE, MAP_SHARED, 0);
    SHOW(pread(fd, fresh + 40 * PAGE - 5, PAGE, 0));
    SHOW(write(create("copy", 0, 0), fresh, 600 * PAGE));
    SHOW(write(fd, fresh + 600 * PAGE, 1));
    SHOW(process_vm_readv(getpid(), &(struct iovec){fresh + 90 * PAGE, 20}, 1, &(struct iovec){at + PAGE, 20}, 1, 0));
}

static void past_end(void)
{
    for (int sharing = MAP_SHARED; sharing <= MAP_PRIVATE; sharing++) {
        int fd = create(sharing == MAP_SHARED ? "shared" : "private", 0, 10);
        volatile char *at = map(fd, 3 * PAGE, sharing, 0);
        printf("%d\n", SIGNAL_OF(at[PAGE] = 1));
        MUST(pwrite(fd, "x", 1, PAGE) == 1);
        SHOW(at[PAGE]);
        printf("%d\n", SIGNAL_OF((void)at[2 * PAGE]));
    }
}

static void holes(void)
{
    int fd = create("holes", 0, 1L << 36);
    volatile char *at = map(fd, 1L << 36, MAP_SHARED, 0);
    at[0] = at[PAGE] = at[2 * PAGE] = at[1L << 35] = 7;
    SHOW(lseek(fd, 1L << 30, SEEK_DATA) > 1L << 34);
    SHOW(madvise((char *)at + PAGE, PAGE, MADV_REMOVE));
    SHOW(at[PAGE]);
    SHOW(truncate("holes", 2 * PAGE));
    printf("%d\n", SIGNAL_OF((void)at[2 * PAGE]));
    close(open("holes", O_WRONLY | O_TRUNC));
    printf("%d\n", SIGNAL_OF((void)at[0]));
}

static void many(void)
{
    static char *pages[20000];
    char name[16];
    for (int i = 0; i < 1000; i++) {
        snprintf(name, sizeof name, "many.%d", i);
        int fd = create(name, 0, 100);
        *map(fd, 100, MAP_SHARED, 0) = i;
        close(fd);
    }
    for (int i = 0; i < 20000; i++)
        *(pages[i] = map(-1, PAGE, MAP_PRIVATE | MAP_ANONYMOUS, 0)) = i;
    for (int i = 0; i < 20000; i++)
        MUST(*pages[i] == (char)i && !munmap(pages[i], PAGE));
}

/* Most bytes of small numbers stay zero, so the changes are very many short runs. */
static void numbers(void)
{
    long count = atol(arguments[0]);
    int *at = (int *)map(create("numbers", 0, count * sizeof *at), count * sizeof *at, MAP_SHARED, 0);
    for (long i = 0; i < count; i++)
        at[i] = i % 1000;
}

static uint64_t state;

static long below(long limit)
{
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % limit;
}

#define SPAN (40 * PAGE)

/* Each of two processes stores to its own bytes at random, with no lock, and adds to a counter
 * under a lock. So the file's final bytes do not depend on their timing. */
static void two_writers(void)
{
    int me = atoi(getenv("OMPI_COMM_WORLD_RANK")), fd = create("bytes", 0, SPAN), counter = create("counter", 0, 8);
    volatile char *at = map(fd, SPAN, MAP_SHARED, 0);
    volatile long *count = (long *)map(counter, 8, MAP_SHARED, 0);
    state = me;
    for (long left = atol(arguments[0]); left--;) {
        long offset = below(SPAN / 2) * 2 + me;
        char byte = below(256);
        switch (below(12)) {
        case 0:
            MUST(pwrite(fd, &byte, 1, offset) == 1 && at[offset] == byte);
            break;
        case 1:
            MUST(!msync((char *)at, SPAN, byte % 2 ? MS_ASYNC : MS_INVALIDATE));
            break;
        case 2:
            MUST(!flock(counter, LOCK_EX));
            ++*count;
            MUST(!flock(counter, LOCK_UN));
            break;
        case 3:
            MUST(byte_at(fd, offset) == at[offset]);
            break;
        default:
            at[offset] = byte;
        }
    }
}

/* Stores, and waits for the test to see that and answer. */
static void unasked(void)
{
    char *at = map(create("unasked", 0, 4), 4, MAP_SHARED, 0);
    for (*at = 'A'; access("again", F_OK);)
        usleep(20000);
    for (at[2] = 'C'; access("go", F_OK);)
        usleep(20000);
}

static void fill(void)
{
    signal(SIGBUS, SIG_DFL);
    memset(map(create(arguments[0], 0, 1024 * PAGE), 1024 * PAGE, MAP_SHARED, 0), 'M', 1024 * PAGE);
}

/* More than the guest's memory, in the test. */
static void large(void)
{
    long size = atol(arguments[0]) << 20, total = 0;
    char *at = map(create("large", 0, size), size, MAP_SHARED, 0);
    for (long offset = 0; offset < size; offset += PAGE)
        at[offset] = 1 + offset / PAGE % 100;
    for (long offset = 0; offset < size; offset += PAGE)
        total += at[offset];
    printf("%ld\n", total);
    unlink("large");
}

int main(int count, char **words)
{
    static const struct { const char *name; void (*run)(void); } cases[] = {
        {"descriptors", descriptors}, {"past-end", past_end}, {"holes", holes}, {"many", many},
        {"numbers", numbers}, {"two-writers", two_writers},
        {"unasked", unasked}, {"fill", fill}, {"large", large}};
    signal(SIGBUS, caught);
    for (arguments = words + 1; arguments < words + count;) {
        const char *name = *arguments++;
        for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
            if (!strcmp(name, cases[i].name))
                cases[i].run();
    }
}
