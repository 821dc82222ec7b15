/* random_calls SEED COUNT: makes COUNT random file, mapping, lock and descriptor calls on two files,
 * and writes each result to results.RANK.
 *
 * Several ranks take turns, so the results do not depend on timing. Like NFS, guests promise that
 * mappings agree between them only at a lock, so a rank holds flock on the files during its turn.
 * Its record locks stay when the turn ends, and the other ranks run into them. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <mpi.h>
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
#define SPAN (24 * PAGE)
#define RW (PROT_READ | PROT_WRITE)
#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %m\n", __LINE__), exit(9)))

enum { DESCRIPTORS = 3, MAPPINGS = 2, FILES = 2, TURN = 50 };

static struct file {
    const char *name;
    int turn_lock, fds[DESCRIPTORS];
    char *maps[MAPPINGS];
} files[FILES] = {{.name = "one"}, {.name = "two"}};

static sigjmp_buf back;
static uint64_t state;
static long chosen; /* which call of its kind, so that a difference can be traced */
static char data[2 * PAGE];

static void caught(int number)
{
    siglongjmp(back, number);
}

static long below(long limit)
{
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % limit;
}

static long checksum(const volatile char *bytes, long size)
{
    unsigned total = size;
    if (size < 0)
        return -1;
    while (size--)
        total = total * 31 + *bytes++;
    return total;
}

static long size_of(int fd)
{
    struct stat status;
    MUST(!fstat(fd, &status));
    return status.st_size;
}

/* Through a descriptor of its own, whose closing drops this process's record locks. */
static char *map(const struct file *file)
{
    int fd = open(file->name, O_RDWR);
    char *at = mmap(NULL, SPAN, RW, MAP_SHARED, fd, 0);
    MUST(at != MAP_FAILED && !close(fd));
    return at;
}

static long file_call(struct file *file, int fd, long offset, long size)
{
    struct iovec halves[] = {{data, size / 2}, {data + size / 2, size - size / 2}};
    struct file *other = &files[file == files];
    off_t from = offset, to = below(SPAN - size);
    struct stat status;
    switch (chosen = below(13)) {
    case 0: case 1: return checksum(data, pread(fd, data, size, offset));
    case 2: return pwrite(fd, data, size, offset);
    case 3: return write(fd, data, size);
    case 4: return checksum(data, read(fd, data, size));
    case 5: return pwritev(fd, halves, 2, offset);
    case 6: return checksum(data, readv(fd, halves, 2));
    case 7: return ftruncate(fd, offset);
    case 8: return truncate(file->name, SPAN - size);
    case 9: return fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
    case 10: return fallocate(fd, 0, offset, size);
    case 11: return stat(file->name, &status) ?: status.st_size;
    default: return copy_file_range(fd, &from, other->fds[below(DESCRIPTORS)], &to, size, 0);
    }
}

static long mapping_call(struct file *file, int fd, long offset, long size)
{
    char **at = &file->maps[below(MAPPINGS)], *page = *at + offset / PAGE * PAGE;
    long left = size_of(fd) - offset, inside = left < 0 ? 0 : left < size ? left : size;
    switch (chosen = below(10)) {
    case 0: case 1: case 2: /* file systems differ over stores just past the end */
        memset(*at + offset, *data, inside);
        return inside;
    case 3: case 4: case 5:
        if (sigsetjmp(back, 1))
            return SIGBUS;
        return checksum(*at + offset, size);
    case 6: return pwrite(files[file == files].fds[0], *at + offset, inside, offset);
    case 7: return msync(page, size, below(2) ? MS_ASYNC : MS_INVALIDATE);
    case 8: return mprotect(page, size, PROT_READ) ?: madvise(page, size, MADV_DONTNEED) ?: mprotect(*at, SPAN, RW);
    default:
        MUST(!munmap(*at, SPAN));
        *at = map(file);
        return 0;
    }
}

static long lock_call(struct file *file, int fd, long offset, long size)
{
    static const int commands[] = {F_SETLK, F_SETLK, F_OFD_SETLK, F_OFD_SETLK, F_GETLK, F_OFD_GETLK};
    int command = commands[chosen = below(6)], is_test = command == F_GETLK || command == F_OFD_GETLK;
    struct flock range = {.l_type = below(is_test ? 2 : 3), .l_start = offset, .l_len = size * 4};
    (void)file;
    /* Which of several locks in the way is reported, Linux does not say. */
    return fcntl(fd, command, &range) ?: range.l_type == F_UNLCK;
}

static long descriptor_call(struct file *file, int fd, long offset, long size)
{
    static const int ways[] = {O_RDWR, O_RDWR, O_RDWR, O_RDWR | O_APPEND, O_RDONLY, O_WRONLY};
    int opened;
    switch (chosen = below(8)) {
    case 0: case 1: return lseek(fd, offset, SEEK_SET);
    case 2: return lseek(fd, -size, below(2) ? SEEK_CUR : SEEK_END);
    case 3: return fcntl(fd, F_SETFL, below(3) ? 0 : O_APPEND);
    case 4: return fcntl(fd, F_GETFL) & (O_ACCMODE | O_APPEND);
    case 5: return dup2(file->fds[below(DESCRIPTORS)], fd) != fd;
    default:
        MUST((opened = open(file->name, ways[below(6)])) >= 0);
        return dup3(opened, fd, O_CLOEXEC) != fd || close(opened);
    }
}

static void random_call(FILE *results)
{
    static long (*const kinds[])(struct file *, int, long, long) = {
        file_call, file_call, mapping_call, mapping_call, lock_call, descriptor_call};
    struct file *file = &files[below(FILES)];
    int fd = file->fds[below(DESCRIPTORS)], kind = below(6);
    long offset = below(SPAN - sizeof data), size = 1 + below(below(4) ? 40 : sizeof data);
    memset(data, below(256), size);
    long result = kinds[kind](file, fd, offset, size);
    fprintf(results, "%s %d.%ld %ld+%ld: %ld %d\n", file->name, kind, chosen, offset, size, result, result < 0 ? errno : 0);
}

static void lock_files(int how)
{
    for (int i = 0; i < FILES; i++)
        MUST(!flock(files[i].turn_lock, how));
}

int main(int argc, char **argv)
{
    int rank, ranks;
    char name[32];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    signal(SIGBUS, caught);
    state = atol(argv[1]) * ranks + rank;
    snprintf(name, sizeof name, "results.%d", rank);
    FILE *results = fopen(name, "w");
    for (struct file *file = files; file < files + FILES; file++) {
        MUST((file->turn_lock = open(file->name, O_RDWR | O_CREAT, 0644)) >= 0);
        for (int i = 0; i < DESCRIPTORS; i++)
            file->fds[i] = open(file->name, O_RDWR);
        for (int i = 0; i < MAPPINGS; i++)
            file->maps[i] = map(file);
    }
    /* The last barrier keeps each rank's locks until the last call. */
    for (long turn = 0; !MPI_Barrier(MPI_COMM_WORLD) && turn < atol(argv[2]) / TURN; turn++) {
        if (turn % ranks != rank)
            continue;
        lock_files(LOCK_EX);
        for (int i = 0; i < TURN; i++)
            random_call(results);
        lock_files(LOCK_UN);
    }
    MUST(!fclose(results));
    MPI_Finalize();
}
