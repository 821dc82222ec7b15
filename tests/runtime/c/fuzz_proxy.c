/* The input is what a guest says to its proxy. The first byte chooses the serial port or the ring.
 *
 * No call reaches the real kernel. In its place stands one that touches all the memory that a call's
 * signature allows, and requires each descriptor to be one that the guest was given. */
#include <sanitizer/asan_interface.h>
#include <setjmp.h>
#include <sys/mman.h>

#include "fuzz.h"
#include "ring.h"

#define FIRST_DESCRIPTOR 100
#define DESCRIPTORS 4
#define RAM_SIZE (1 << 20)
#define TOKEN 7

const char *program_name = "fuzzed";
static jmp_buf ended;
static struct call *current;

void proxy_fail(const char *hint, const char *format, ...)
{
    (void)hint, (void)format;
    longjmp(ended, 1);
}

void proxy_end_rank(int status, const void *usage, size_t size)
{
    (void)status;
    CHECK(!__asan_region_is_poisoned((void *)usage, size));
    longjmp(ended, 1);
}

long proxy_fork(struct call *call)
{
    (void)call;
    return -EAGAIN;
}

static void touch(uint64_t address, uint64_t size)
{
    CHECK(size <= BOUNCE_BUFFER_SIZE && !__asan_region_is_poisoned((void *)address, size));
    if (size)
        (void)*(volatile char *)address, (void)*(volatile char *)(address + size - 1);
}

static void check_argument(const struct signature *signature, const uint64_t *arg, int index)
{
    struct argument argument = signature->arg[index];
    int fd = arg[index];
    if (argument.kind == DESCRIPTOR)
        CHECK(fd == -1 || fd == AT_FDCWD || (fd >= FIRST_DESCRIPTOR && fd < FIRST_DESCRIPTOR + DESCRIPTORS));
    else if (argument.kind == NUMBER || !arg[index])
        return;
    else if (argument.kind == PATH || argument.kind == STRING)
        touch(arg[index], strlen((char *)arg[index]) + 1);
    else if (argument.kind == READS_SIZED || argument.kind == FILLS)
        touch(arg[index], arg[argument.size]);
    else if (argument.kind == ADDRESS)
        touch(arg[index], arg[argument.size] ? *(uint32_t *)arg[argument.size] : 0);
    else
        touch(arg[index], argument.size);
}

long host_syscall(long number, const uint64_t arg[6])
{
    bool is_as_sent = number == current->wire.number;
    const struct signature *signature = is_as_sent ? &current->signature : signature_of(number);
    if (number == SYS_mmap)
        return arg[1] && arg[1] < RAM_SIZE ? (long)mmap(NULL, arg[1], arg[2], MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : -ENOMEM;
    if (number == SYS_readv || number == SYS_writev || number == SYS_preadv || number == SYS_pwritev)
        for (const struct iovec *part = (void *)arg[1], *end = part + arg[2]; part < end; part++)
            touch((uint64_t)part->iov_base, part->iov_len);
    if (!signature || number == SYS_sendmsg || number == SYS_recvmsg)
        return -EIO;
    for (int i = 0; i < 6; i++)
        check_argument(signature, arg, i);
    for (int i = 0; i < 6; i++) {
        if (signature->arg[i].kind == FILLS || signature->arg[i].kind == READS_SIZED)
            return arg[i] ? (long)arg[signature->arg[i].size] : -EFAULT;
        if (signature->arg[i].kind == WRITES && signature->traits & OPENS_TWO && !arg[i])
            return -EFAULT;
        if (signature->arg[i].kind == WRITES && signature->traits & OPENS_TWO)
            memcpy((void *)arg[i], (int[]){FIRST_DESCRIPTOR + 2, FIRST_DESCRIPTOR + 3}, 2 * sizeof(int));
    }
    return signature->traits & OPENS ? FIRST_DESCRIPTOR + 1 : 0;
}

static int memory_of(size_t size)
{
    int fd = memfd_create("fuzzed", 0);
    CHECK(!ftruncate(fd, size));
    return fd;
}

static struct rings *start(void)
{
    if (!shared_at(0, 0))
        shared_map(memory_of(BOUNCE_BUFFER_SIZE), memory_of(RAM_SIZE));
    is_main_thread = true;
    connection_start(-1);
    watches_forget();
    for (int i = 1; i < DESCRIPTORS; i++)
        descriptor_take(FIRST_DESCRIPTOR + i);
    descriptor_give(FIRST_DESCRIPTOR);
    connection_drop_rings(false);
    struct rings *rings = memset(shared_at(RINGS_AT, RINGS_SIZE), 0, RINGS_SIZE);
    rings->token = TOKEN;
    connection_use_rings(&(struct call){.arg = {RINGS_AT, TOKEN}});
    return rings;
}

/* A call's buffers share one allocation, so the room after each is marked as out of bounds. */
static long make(struct call *call)
{
    for (int i = 0; i < 6; i++)
        if (call->buffer[i])
            ASAN_POISON_MEMORY_REGION(call->buffer[i] + call->size[i] + 1, -(call->size[i] + 1) % 16);
    long result = call_check(call) ?: call_make(call);
    reply(call, result);
    return result;
}

void parse(const char *data, size_t size, struct buffer *description)
{
    struct rings *rings = start();
    if (size && *data & 1) {
        /* Its positions are the guest's to spoil too. */
        rings->calls.read = rings->calls.written = rings->messages.written = *data * 0x1357921u;
        rings->messages.listens = true;
        ring_put(&rings->calls, 0, data + 1, LESSER(size - 1, RING_ROOM - 1));
        ring_publish(&rings->calls, LESSER(size - 1, RING_ROOM - 1));
    } else if (size) {
        buffer_add(connection_unread(), data + 1, size - 1);
    }
    if (setjmp(ended))
        buffer_print(description, "ended");
    else
        for (; (current = connection_next_call()); free(current), current = NULL)
            buffer_print(description, "%ld ", make(current));
    free(current);
    current = NULL;
}
