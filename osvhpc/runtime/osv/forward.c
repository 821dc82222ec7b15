/* The calls that the stand-in makes just as the rank asked, and the shape of their arguments. */
#include <sys/socket.h>

#include "files.h"
#include "link.h"
#include "memory.h"

enum kind { NUMBER, DESCRIPTOR, PATH, STRING, READS, WRITES, UPDATES, READS_SIZED, FILLS, ADDRESS };

struct argument {
    uint8_t kind;
    uint16_t size; /* in bytes, or the index of the argument that gives the size */
};

enum traits {
    SERVED = 1,
    WAITS = 2,     /* if its descriptor blocks */
    OPENS = 4,     /* the result is a new descriptor */
    OPENS_TWO = 8, /* as pipe does, in its output */
    ALWAYS_WAITS = 16,
};

struct shape {
    uint8_t traits;
    struct argument arg[6];
    uint8_t open_flags; /* 1 + the argument that may hold O_CLOEXEC and O_NONBLOCK */
};

#define N {NUMBER, 0}
#define FD {DESCRIPTOR, 0}
#define P {PATH, 0}
#define S {STRING, 0}
#define IN(bytes) {READS, bytes}
#define OUT(bytes) {WRITES, bytes}
#define BOTH(bytes) {UPDATES, bytes}
#define IN_BY(index) {READS_SIZED, index}
#define OUT_BY(index) {FILLS, index}  /* the result says how much was filled */
#define OUT_AT(index) {ADDRESS, index} /* that argument points to the size */
#define STAT OUT(sizeof(struct stat))
#define CALL(name, ...) [SYS_##name] = {SERVED, {__VA_ARGS__}, 0}
#define SPECIAL(name, traits, flags, ...) [SYS_##name] = {SERVED | (traits), {__VA_ARGS__}, flags}

static const struct shape shapes[] = {
    CALL(stat, P, STAT), CALL(lstat, P, STAT), CALL(fstat, FD, STAT), CALL(newfstatat, FD, P, STAT),
    CALL(statx, FD, P, N, N, OUT(256)), CALL(statfs, P, OUT(120)), CALL(fstatfs, FD, OUT(120)),
    CALL(access, P), CALL(faccessat, FD, P), CALL(faccessat2, FD, P),
    CALL(readlinkat, FD, P, OUT_BY(3)), CALL(getdents, FD, OUT_BY(2)), CALL(getdents64, FD, OUT_BY(2)),
    CALL(getcwd, OUT_BY(1)), CALL(chdir, P), CALL(fchdir, FD), CALL(umask, N),
    CALL(mkdir, P), CALL(mkdirat, FD, P), CALL(mknod, P), CALL(mknodat, FD, P),
    CALL(rmdir, P), CALL(unlink, P), CALL(unlinkat, FD, P),
    CALL(rename, P, P), CALL(renameat, FD, P, FD, P), CALL(renameat2, FD, P, FD, P),
    CALL(link, P, P), CALL(linkat, FD, P, FD, P), CALL(symlink, S, P), CALL(symlinkat, S, FD, P),
    CALL(chmod, P), CALL(fchmod, FD), CALL(fchmodat, FD, P),
    CALL(chown, P), CALL(lchown, P), CALL(fchown, FD), CALL(fchownat, FD, P),
    CALL(utime, P, IN(16)), CALL(utimes, P, IN(32)), CALL(utimensat, FD, P, IN(32)),
    CALL(truncate, P), CALL(ftruncate, FD), CALL(fallocate, FD), CALL(lseek, FD),
    CALL(fsync, FD), CALL(syncfs, FD), CALL(sync, N), CALL(sync_file_range, FD),
    CALL(fadvise64, FD), CALL(readahead, FD), SPECIAL(flock, ALWAYS_WAITS, 0, FD),
    CALL(getxattr, P, S, OUT_BY(3)), CALL(lgetxattr, P, S, OUT_BY(3)), CALL(fgetxattr, FD, S, OUT_BY(3)),
    CALL(setxattr, P, S, IN_BY(3)), CALL(lsetxattr, P, S, IN_BY(3)), CALL(fsetxattr, FD, S, IN_BY(3)),
    CALL(listxattr, P, OUT_BY(2)), CALL(llistxattr, P, OUT_BY(2)), CALL(flistxattr, FD, OUT_BY(2)),
    CALL(removexattr, P, S), CALL(lremovexattr, P, S), CALL(fremovexattr, FD, S),

    SPECIAL(pipe, OPENS_TWO, 0, OUT(8)), SPECIAL(pipe2, OPENS_TWO, 2, OUT(8)),
    SPECIAL(memfd_create, OPENS, 0, S), SPECIAL(timerfd_create, OPENS, 2, N),
    CALL(timerfd_gettime, FD, OUT(32)), SPECIAL(inotify_init, OPENS, 0, N),
    SPECIAL(inotify_init1, OPENS, 1, N), CALL(inotify_add_watch, FD, P), CALL(inotify_rm_watch, FD),

    SPECIAL(socket, OPENS, 2, N), SPECIAL(socketpair, OPENS_TWO, 2, N, N, N, OUT(8)),
    CALL(bind, FD, IN_BY(2)), CALL(listen, FD), CALL(shutdown, FD),
    SPECIAL(connect, WAITS, 0, FD, IN_BY(2)), SPECIAL(accept, WAITS | OPENS, 0, FD, OUT_AT(2), BOTH(4)),
    SPECIAL(accept4, WAITS | OPENS, 4, FD, OUT_AT(2), BOTH(4)),
    CALL(getsockname, FD, OUT_AT(2), BOTH(4)), CALL(getpeername, FD, OUT_AT(2), BOTH(4)),
    CALL(getsockopt, FD, N, N, OUT_AT(4), BOTH(4)), CALL(setsockopt, FD, N, N, IN_BY(4)),

    CALL(uname, OUT(390)), CALL(getrandom, OUT_BY(1)), CALL(getppid, N),
    CALL(getresuid, OUT(4), OUT(4), OUT(4)), CALL(getresgid, OUT(4), OUT(4), OUT(4)),
    CALL(getpgrp, N), CALL(getpgid, N), CALL(setpgid, N), CALL(getsid, N), CALL(setsid, N),
    CALL(getpriority, N), CALL(setpriority, N),
    CALL(sched_get_priority_max, N), CALL(sched_get_priority_min, N),
    CALL(getrlimit, N, OUT(16)), CALL(setrlimit, N, IN(16)), CALL(prlimit64, N, N, IN(16), OUT(16)),
    CALL(alarm, N), CALL(getitimer, N, OUT(32)),
    CALL(timer_gettime, N, OUT(32)), CALL(timer_getoverrun, N), CALL(timer_delete, N),
};

/* What a call's arguments point to while it is away. */
struct room {
    char strings[2][PATH_MAX];
    int string_count;
};

bool forwards(uint64_t number)
{
    return number < COUNT(shapes) && shapes[number].traits;
}

void forward_subjects(int number, unsigned *descriptors, unsigned *paths)
{
    for (int i = 0; forwards(number) && i < 6; i++) {
        *descriptors |= (shapes[number].arg[i].kind == DESCRIPTOR) << i;
        *paths |= (shapes[number].arg[i].kind == PATH) << i;
    }
}

static long describe(struct task *task, const struct shape *shape, const uint64_t *arg, int index,
                     struct host_call *call, struct room *room)
{
    struct argument argument = shape->arg[index];
    struct host_argument *to = &call->arg[index];
    uint64_t value = arg[index];
    uint32_t size = argument.size;
    if (argument.kind == DESCRIPTOR && (int)value != AT_FDCWD) {
        struct file *file = file_get(task, value);
        value = file && !file_reach_host(task, file) ? file->host : -1;
        if (file && call->number == SYS_flock)
            file->locked = true;
        if (file && shape->traits & WAITS && file_blocks(file))
            call->flags |= CALL_BLOCKS;
    }
    if (argument.kind <= DESCRIPTOR || !value) {
        to->value = value;
        return 0;
    }
    if (argument.kind == PATH || argument.kind == STRING) {
        char *text = room->strings[room->string_count++];
        long error = copy_string(task, text, value, PATH_MAX)
                         ?: argument.kind == PATH ? path_for_host(task, text) : 0;
        *to = (struct host_argument)TEXT(error ? "" : text);
        return error;
    }
    if (argument.kind == ADDRESS && copy_in(task, &size, arg[argument.size], sizeof size))
        return -EFAULT;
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
    return copy_out(task, address, ends, sizeof ends);
}

long forward(struct task *task, int number, const uint64_t *arg)
{
    const struct shape *shape = &shapes[number];
    struct stat status;
    struct room room;
    struct host_call call = {.number = number, .flags = shape->traits & ALWAYS_WAITS ? CALL_BLOCKS : 0,
                             .opened = shape->traits & OPENS ? &status : NULL};
    long result = room.string_count = 0;
    for (int i = 0; i < 6 && !result; i++)
        result = describe(task, shape, arg, i, &call, &room);
    if (call.trimmed)
        call.arg[shape->arg[call.trimmed - 1].size].value = call.arg[call.trimmed - 1].output_size;
    if (result || (result = host_call(task, &call)) < 0)
        return result;

    int flags = shape->open_flags ? arg[shape->open_flags - 1] & (O_CLOEXEC | O_NONBLOCK) : 0;
    if (shape->traits & OPENS)
        return descriptor_add(task, file_from_host(result, flags | O_RDWR, &status), 0, flags & O_CLOEXEC);
    if (shape->traits & OPENS_TWO)
        return adopt_two(task, arg[number == SYS_socketpair ? 3 : 0], flags, number != SYS_socketpair);
    return result;
}

static long sys_getgroups(struct task *task, const uint64_t *arg)
{
    long count = HOST(task, SYS_getgroups, VALUE(0));
    if (count <= 0 || !(int)arg[0])
        return count;
    if ((int)arg[0] < count)
        return -EINVAL;
    return HOST(task, SYS_getgroups, VALUE(count),
                {.output = (void *)arg[1], .output_size = count * sizeof(gid_t), .in_rank = true});
}

const struct call forward_calls[] = {{SYS_getgroups, sys_getgroups}, {0}};
