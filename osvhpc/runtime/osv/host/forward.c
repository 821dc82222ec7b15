/* OSv cannot reach the host's files, so the rank proxy makes many calls just as the rank asked.
 * abi/syscall.tbl describes their arguments. */
#include <sys/socket.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"
#include "signature.h"
#include "syscall_table.h"

static const struct signature signatures[] = {EACH_FORWARDED_CALL(SIGNATURE)};

/* Copies of a call's strings, which must last until the proxy has answered. */
struct scratch {
    char strings[2][PATH_MAX];
    int string_count;
    bool bad_address; /* Linux finds that out last */
    bool not_the_hosts; /* a descriptor is one of the runtime's own */
};

static bool forwards(uint64_t number)
{
    return number < COUNT(signatures) && signatures[number].traits;
}

void forward_subjects(int number, unsigned *descriptors, unsigned *paths)
{
    for (int i = 0; forwards(number) && i < 6; i++) {
        *descriptors |= (signatures[number].arg[i].kind == DESCRIPTOR) << i;
        *paths |= (signatures[number].arg[i].kind == PATH) << i;
    }
}

/* Files of the agent's stand for those that describe the hardware. They must not be linked, moved or
 * removed, so for these calls the host gets the path as it is, and gives Linux's error. */
static long translate(struct task *task, int number, char *path)
{
    bool changes_names = number == SYS_link || number == SYS_linkat || number == SYS_unlink || number == SYS_unlinkat ||
                         number == SYS_rename || number == SYS_renameat || number == SYS_renameat2 || number == SYS_rmdir;
    return changes_names && (after(path, "/sys/") || !strcmp(path, "/proc/cpuinfo")) ? 0 : path_for_host(task, path);
}

static long describe(struct task *task, const struct signature *signature, const uint64_t *arg, int index,
                     struct host_call *call, struct scratch *scratch)
{
    struct argument argument = signature->arg[index];
    struct host_argument *to = &call->arg[index];
    uint64_t value = arg[index];
    uint32_t size = argument.size;
    if (argument.kind == DESCRIPTOR && (int)value != AT_FDCWD) {
        struct file *file = file_get(task, value);
        value = file && !file_reach_host(task, file) ? file->host : -1;
        scratch->not_the_hosts |= file && file->kind != FILE_HOST;
        if (file && call->number == SYS_flock)
            file->locked = task->rank->has_locked = true;
        if (file && signature->traits & WAITS && file_blocks(file))
            call->flags |= CALL_BLOCKS;
    }
    if (argument.kind <= DESCRIPTOR || !value) {
        to->value = value;
        return 0;
    }
    if (argument.kind == PATH || argument.kind == STRING) {
        char *text = scratch->strings[scratch->string_count++];
        long error = copy_string(task, text, value, PATH_MAX)
                         ?: argument.kind == PATH ? translate(task, call->number, text) : 0;
        *to = (struct host_argument)TEXT(error ? "" : text);
        return error;
    }
    if (argument.kind == ADDRESS && copy_in(task, &size, arg[argument.size], sizeof size))
        return -EFAULT;
    if (argument.kind == ADDRESS && call->opened && !region_allows(task->rank, value, size, PROT_WRITE))
        return scratch->bad_address = true, 0;
    if (argument.kind == READS_SIZED || argument.kind == FILLS)
        size = LESSER(arg[argument.size], UINT32_MAX);
    if (size > WIRE_MAX_DATA && argument.kind != FILLS)
        return -EINVAL;
    size = LESSER(size, WIRE_MAX_DATA);
    /* The host fills only part of an address, so the rest makes the round trip. */
    bool reads = argument.kind != WRITES && argument.kind != FILLS;
    bool writes = argument.kind != READS && argument.kind != READS_SIZED;
    *to = (struct host_argument){0, (void *)value, (void *)value, reads ? size : 0, writes ? size : 0, true};
    if (argument.kind == FILLS)
        call->trimmed = index + 1;
    return rank_owns(task->rank, value, size, writes ? PROT_WRITE : PROT_READ) ? 0 : -EFAULT;
}

static long adopt_two(struct task *task, uint64_t address, int flags, bool is_pipe)
{
    int ends[2];
    if (copy_in(task, ends, address, sizeof ends))
        return -EFAULT;
    for (int i = 0; i < 2; i++) {
        struct stat status = {.st_mode = is_pipe ? S_IFIFO : S_IFSOCK};
        int access = !is_pipe ? O_RDWR : i ? O_WRONLY : O_RDONLY;
        ends[i] = descriptor_add(task, file_from_host(ends[i], flags | access, &status), 0, flags & O_CLOEXEC);
    }
    if (ends[0] >= 0 && ends[1] >= 0)
        return copy_out(task, address, ends, sizeof ends);
    syscall_serve(task, SYS_close, (uint64_t[]){GREATER(ends[0], ends[1])});
    return -EMFILE;
}

/* What Linux gives for an eventfd, an epoll and their like. */
static long error_for_no_file(int number, const struct signature *signature)
{
    if ((number >= SYS_connect && number <= SYS_getsockopt) || number == SYS_accept4)
        return -ENOTSOCK;
    return signature->arg[1].kind == PATH || number == SYS_fchdir || number == SYS_getdents64 ? -ENOTDIR : -EINVAL;
}

long forward(struct task *task, int number, const uint64_t *arg)
{
    const struct signature *signature = &signatures[number];
    struct stat status;
    struct scratch scratch;
    struct host_call call = {.number = number, .flags = signature->traits & ALWAYS_WAITS ? CALL_BLOCKS : 0,
                             .opened = signature->traits & OPENS ? &status : NULL};
    long result = scratch.string_count = scratch.bad_address = scratch.not_the_hosts = 0;
    for (int i = 0; i < 6 && !result; i++)
        result = describe(task, signature, arg, i, &call, &scratch);
    if (call.trimmed)
        call.arg[signature->arg[call.trimmed - 1].size].value = call.arg[call.trimmed - 1].output_size;
    if (result || (result = host_call(task, &call)) < 0)
        return result == -EBADF && scratch.not_the_hosts ? error_for_no_file(number, signature) : result;
    if (scratch.bad_address)
        return HOST(task, CALL_CLOSE, VALUE(result)) ?: -EFAULT;

    int flags = signature->open_flags ? arg[signature->open_flags - 1] & (O_CLOEXEC | O_NONBLOCK) : 0;
    if (signature->traits & OPENS)
        return descriptor_add(task, file_from_host(result, flags | O_RDWR, &status), 0, flags & O_CLOEXEC);
    if (signature->traits & OPENS_TWO)
        return adopt_two(task, arg[number == SYS_socketpair ? 3 : 0], flags, number != SYS_socketpair);
    return result;
}

long syscall_getgroups(struct task *task, const uint64_t *arg)
{
    long count = HOST(task, SYS_getgroups, VALUE(0));
    if (count <= 0 || !(int)arg[0])
        return count;
    if ((int)arg[0] < count)
        return -EINVAL;
    return HOST(task, SYS_getgroups, VALUE(count),
                {.output = (void *)arg[1], .output_size = count * sizeof(gid_t), .in_rank = true});
}
