/* Preloaded into the ranks of Linux guests that share a block of memory. A stock kernel cannot put
 * a file's pages in that block, so where MPI maps one of its segment files, this maps the part of
 * the block that the runtime gives for it.
 *
 * It makes its own system calls, so that it fits any C library. */
#include <errno.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "node_block.h"
#include "segment_requests.h"

static struct {
    char *address;
    int64_t place;
} mappings[MOST_SEGMENTS];
static atomic_int mapping_count;
static atomic_flag busy;
static long server, owner; /* the process that connected; its children hold nothing of their own */

static long call6(long number, long a, long b, long c, long d, long e, long f)
{
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}

static long call(long number, long a, const void *b, long c)
{
    long result;
    while ((result = call6(number, a, (long)b, c, 0, 0, 0)) == -EINTR && number != SYS_close)
        continue;
    return result;
}

static long with_errno(long result)
{
    if ((unsigned long)result < -4095UL)
        return result;
    errno = -result;
    return -1;
}

static void lock(void)
{
    while (atomic_flag_test_and_set(&busy))
        call(SYS_sched_yield, 0, NULL, 0);
}

/* The connection lasts as long as the process, so the runtime learns of its end however it comes. */
static long ask(int fd, uint64_t end, int *device)
{
    struct segment_message message;
    long process = call(SYS_getpid, 0, NULL, 0), error = 0;
    if (owner != process) {
        mapping_count = 0;
        server = call6(SYS_socket, AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, 0, 0, 0);
        error = server < 0 ? server : call(SYS_connect, server, &SEGMENT_SERVER, sizeof SEGMENT_SERVER);
        owner = error ? 0 : process;
    }
    if (error || (error = call(SYS_sendmsg, server, segment_message(&message, end, fd), MSG_NOSIGNAL)) < 0 ||
        (error = call(SYS_recvmsg, server, segment_message(&message, 0, 0), MSG_CMSG_CLOEXEC)) <= 0)
        return error ?: -EIO;
    *device = segment_descriptor(&message);
    return message.value;
}

static void give_back(int64_t place)
{
    struct segment_message message;
    call(SYS_sendmsg, server, segment_message(&message, place, -1), MSG_NOSIGNAL);
}

void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    if (flags & MAP_ANONYMOUS || !(flags & MAP_SHARED) || fd < 0)
        return (void *)with_errno(call6(SYS_mmap, (long)address, size, protection, flags, fd, offset));
    int device = -1;
    lock();
    long place = mapping_count < MOST_SEGMENTS ? ask(fd, offset + size, &device) : -ENOMEM;
    long result = place < 0 ? place : call6(SYS_mmap, (long)address, size, protection, flags, place ? device : fd, place + offset);
    if (place > 0 && result < 0) {
        give_back(place);
    } else if (place > 0) {
        mappings[mapping_count].address = (char *)result;
        mappings[mapping_count++].place = place;
    }
    if (device >= 0)
        call(SYS_close, device, NULL, 0);
    atomic_flag_clear(&busy);
    return (void *)with_errno(result);
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

int munmap(void *address, size_t size)
{
    if (!mapping_count)
        return with_errno(call(SYS_munmap, (long)address, (void *)size, 0));
    lock();
    long result = call(SYS_munmap, (long)address, (void *)size, 0);
    for (int i = 0; !result && i < mapping_count; i++) {
        if (mappings[i].address == address && owner == call(SYS_getpid, 0, NULL, 0)) {
            give_back(mappings[i].place);
            mappings[i] = mappings[--mapping_count];
        }
    }
    atomic_flag_clear(&busy);
    return with_errno(result);
}
