/* Memory that the guest has too: its bounce buffer, and perhaps all its RAM. The guest can change
 * it at any moment, so the proxy copies what it must check, and hands the rest to the kernel as data. */
#include <sys/mman.h>

#include "root/root.h"

/* QEMU's pc machine leaves a hole below 4 GiB, and moves RAM out of it if there is this much. */
#define RAM_THAT_IS_SPLIT 0xe0000000UL
#define LOW_RAM 0xc0000000UL
#define HIGH_RAM_START 0x100000000UL

struct block {
    char *start;
    uint64_t size;
};
static struct block bounce_buffer, ram;

/* If that fails, as under `ulimit -v`, the guest learns that the proxy does not have it. */
static struct block map(int fd)
{
    struct stat status;
    void *start = fstat(fd, &status) ? MAP_FAILED : mmap(NULL, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (start == MAP_FAILED)
        return (struct block){0};
    madvise(start, status.st_size, MADV_DONTDUMP);
    return (struct block){start, status.st_size};
}

void shared_map(int bounce_buffer_fd, int ram_fd)
{
    bounce_buffer = map(bounce_buffer_fd);
    ram = map(ram_fd);
}

bool shared_has_ram(void)
{
    return ram.start;
}

static void *within(struct block block, uint64_t place, uint64_t size)
{
    return block.start && place <= block.size && size <= block.size - place ? block.start + place : NULL;
}

void *shared_at(uint64_t place, uint64_t size)
{
    return within(bounce_buffer, place, size);
}

static void *ram_at(uint64_t physical, uint64_t size)
{
    if (ram.size < RAM_THAT_IS_SPLIT)
        return within(ram, physical, size);
    if (physical < HIGH_RAM_START)
        return within((struct block){ram.start, LOW_RAM}, physical, size);
    return within((struct block){ram.start + LOW_RAM, ram.size - LOW_RAM}, physical - HIGH_RAM_START, size);
}

static long transfer(bool reads, int fd, void *data, uint64_t size, int64_t offset)
{
    return SYSCALL(offset < 0 ? (reads ? SYS_read : SYS_write) : reads ? SYS_pread64 : SYS_pwrite64,
                   fd, (uint64_t)data, size, offset);
}

long shared_transfer(struct call *call)
{
    const volatile uint64_t *token = shared_at(RINGS_AT, sizeof *token);
    void *data = shared_at(call->arg[1], call->arg[2]);
    if (call->arg[4] && (!token || *token != call->arg[4]))
        return -ENOTCONN;
    return data ? transfer(call->wire.number == CALL_READ_BOUNCE, call->arg[0], data, call->arg[2], call->arg[3]) : -EINVAL;
}

static long transfer_each(bool reads, int fd, const struct iovec *parts, size_t count, int64_t offset)
{
    long done = 0, got = 0;
    for (const struct iovec *part = parts; part < parts + count; part++) {
        got = transfer(reads, fd, part->iov_base, part->iov_len, offset < 0 ? offset : (int64_t)((uint64_t)offset + done));
        done += GREATER(got, 0);
        if (got != (long)part->iov_len)
            break;
    }
    return done ?: got;
}

/* One system call takes all the pieces, so that an append is not split. */
long shared_transfer_ram(struct call *call)
{
    const struct ram_piece *pieces = (void *)call->buffer[1];
    struct iovec parts[IOV_MAX];
    size_t count = call->size[1] / sizeof *pieces;
    uint64_t size = 0;
    int64_t offset = call->arg[2];
    bool reads = call->wire.number == CALL_READ_RAM;
    if (!count || count > COUNT(parts))
        return -EINVAL;
    for (size_t i = 0; i < count; size += pieces[i++].size)
        if (!(parts[i] = (struct iovec){ram_at(pieces[i].physical, pieces[i].size), pieces[i].size}).iov_base)
            return -EINVAL;
    if (count == 1 || (reads && root_is_in_use())) /* a root's files know only plain reads */
        return transfer_each(reads, call->arg[0], parts, count, offset);
    return (reads ? 0 : changes_announce(offset < 0 ? SYS_write : SYS_pwrite64, (uint64_t[6]){call->arg[0], 0, size, offset}))
               ?: SYSCALL(offset < 0 ? (reads ? SYS_readv : SYS_writev) : reads ? SYS_preadv : SYS_pwritev,
                          call->arg[0], (uint64_t)parts, count, offset);
}
