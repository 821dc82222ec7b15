/* Loads the pages of a file that a guest has mapped, and stores the bytes that it has changed. */
#include <sys/mman.h>

#include "proxy.h"

#define LONGEST_SPAN (4UL << 30)

long mapped_load(struct call *call)
{
    long size = host_syscall(SYS_pread64, call->arg);
    while (size > 0 && !call->buffer[1][size - 1])
        size--;
    return size;
}

long mapped_write_changes(struct call *call)
{
    const char *changed = call->buffer[2];
    if (call->size[1] != call->size[2])
        return -EINVAL;
    for (size_t start = 0, end; start < call->size[1];) {
        for (end = start; changed[end];)
            end++;
        long done = end == start ? 1 : SYSCALL(SYS_pwrite64, call->arg[0], call->arg[1] + start, end - start,
                                               call->arg[3] + start);
        if (done <= 0)
            return done ?: -EIO;
        start += done;
    }
    return 0;
}

/* Has the kernel copy DATA to the PLACES, so that a full disk gives an error and not a SIGBUS.
 * Gives how many bytes arrived. */
static size_t scatter(const char *data, size_t size, const struct iovec *places, int count)
{
    /* This needs no descriptor, of which the rank may have left none. But some containers forbid it. */
    ssize_t done = process_vm_readv(getpid(), places, count, &(struct iovec){(void *)data, size}, 1, 0);
    if (done < 0 && (errno == EPERM || errno == ENOSYS)) {
        int copy = syscall(SYS_memfd_create, "changes", 1);
        if (write(copy, data, size) == (ssize_t)size)
            done = preadv(copy, places, count, 0);
        close(copy);
    }
    return GREATER(done, 0);
}

/* Gives the address at which the runs could not be stored, or NULL. */
static char *store_runs(char *at, const struct store_run *runs, size_t count, const char *data)
{
    struct iovec places[IOV_MAX];
    for (size_t part; count; count -= part, runs += part) {
        size_t size = 0;
        for (part = 0; part < LESSER(count, COUNT(places)); part++) {
            places[part] = (struct iovec){at + runs[part].skip, runs[part].size};
            at += (size_t)runs[part].skip + runs[part].size;
            size += runs[part].size;
        }
        size_t done = scatter(data, size, places, part);
        for (const struct iovec *place = places; done < size; done -= place->iov_len, size -= place++->iov_len)
            if (done < place->iov_len)
                return (char *)place->iov_base + done;
        data += size;
    }
    return NULL;
}

/* The changes may be millions of short runs, too many for a write each. So the file is mapped here
 * too. Like the rank's own stores on Linux, this ignores O_APPEND and never makes the file longer. */
long mapped_store(struct call *call)
{
    const struct store_run *runs = (void *)call->buffer[1];
    size_t count = call->size[1] / sizeof *runs;
    uint64_t offset = call->arg[3], span = 0, size = 0;
    struct stat status;
    for (size_t i = 0; i < count; i++) {
        span += (uint64_t)runs[i].skip + runs[i].size;
        size += runs[i].size;
    }
    if (size != call->size[2] || span > LONGEST_SPAN)
        return -EINVAL;
    long start = changes_announce(SYS_pwrite64, (uint64_t[6]){call->arg[0], 0, span, offset})
                     ?: SYSCALL(SYS_mmap, 0, span, PROT_READ | PROT_WRITE, MAP_SHARED, call->arg[0], offset);
    if (start < 0)
        return start;
    char *failed = store_runs((char *)start, runs, count, call->buffer[2]);
    munmap((void *)start, span);
    if (!failed)
        return 0;
    /* Bytes past the end are lost on Linux too, if the file was just truncated. */
    return SYSCALL(SYS_fstat, call->arg[0], (uint64_t)&status)
               ?: offset + (failed - (char *)start) >= (uint64_t)status.st_size ? 0 : -EFAULT;
}
