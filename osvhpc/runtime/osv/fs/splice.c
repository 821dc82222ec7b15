/* Calls that move data from one descriptor to another. Where both are the host's, its kernel moves
 * the data, which then never enters the guest. */
#include <poll.h>
#include <sys/ioctl.h>

#include "fs/local/local.h"
#include "mm/mm.h"

#define SPLICE_FLAGS (SPLICE_F_MOVE | SPLICE_F_NONBLOCK | SPLICE_F_MORE | SPLICE_F_GIFT)

/* One side of a transfer. */
struct end {
    struct file *file;
    uint64_t offset_address; /* in the rank, or 0 to use the descriptor's position */
    off_t offset;
    bool has_offset;
};

static bool on_host(const struct end *end)
{
    return end->file->kind == FILE_HOST && !is_local(end->file->host);
}

static long open_end(struct task *task, struct end *end, int fd, uint64_t offset_address)
{
    *end = (struct end){file_get(task, fd), offset_address, 0, offset_address};
    if (!end->file || file_reach_host(task, end->file))
        return -EBADF;
    if (end->file->kind != FILE_HOST)
        return -EINVAL;
    if (offset_address)
        return copy_in(task, &end->offset, offset_address, sizeof end->offset);
    end->offset = end->file->image_offset; /* of a cached library, only the guest knows the position */
    end->has_offset = end->file->image;
    return 0;
}

static long close_end(struct task *task, const struct end *end, long moved, bool out)
{
    end->file->changes++;
    file_count(task->rank, end->file, moved, out);
    if (end->offset_address)
        return copy_out(task, end->offset_address, &end->offset, sizeof end->offset);
    if (end->has_offset)
        end->file->image_offset = end->offset;
    return 0;
}

static struct host_argument offset_argument(struct end *end)
{
    uint32_t size = end->has_offset ? sizeof end->offset : 0;
    return (struct host_argument){.input = &end->offset, .output = &end->offset, .input_size = size, .output_size = size};
}

/* Writes back what the transfer may touch of a mapped file, and gives where that starts. */
static long flush(struct task *task, const struct end *end, uint64_t size, bool out)
{
    if (!filemap_exists(&end->file->status))
        return -1;
    long start = end->has_offset ? end->offset : HOST(task, SYS_lseek, VALUE(end->file->host), VALUE(0), VALUE(SEEK_CUR));
    if (start >= 0)
        filemap_flush(task->rank, &end->file->status, start, LESSER(size, (uint64_t)INT_MAX), out);
    return start;
}

static long finish(struct task *task, const struct end *from, const struct end *to, long moved)
{
    return moved < 0 ? moved : close_end(task, from, moved, false) ?: close_end(task, to, moved, true) ?: moved;
}

static long move_on_host(struct task *task, struct host_call *call, struct end *from, struct end *to, uint64_t size)
{
    if ((to->file->flags & O_ACCMODE) == O_RDONLY) /* the host's copy of a file in /proc can be written */
        return -EBADF;
    if (file_can_wait(from->file) || file_can_wait(to->file))
        call->flags = CALL_BLOCKS;
    flush(task, from, size, false);
    long start = flush(task, to, size, true), moved = host_call(task, call);
    if (moved == -EPIPE)
        signal_raise(task, SIGPIPE);
    if (moved > 0 && start >= 0)
        moved = filemap_reload(task->rank, &to->file->status, start, moved) ?: moved;
    return finish(task, from, to, moved);
}

/* sendfile may send less than it was asked to, so one part is enough. */
static long send_through_guest(struct task *task, struct end *from, struct end *to, size_t size)
{
    int source = from->file->host;
    if (!S_ISREG(from->file->status.st_mode) || to->file->flags & O_APPEND || from->offset < 0)
        return -EINVAL;
    if (!from->has_offset)
        from->offset = HOST(task, SYS_lseek, VALUE(source), VALUE(0), VALUE(SEEK_CUR));
    char *data = resize(NULL, size);
    long moved = file_transfer(task, from->file, data, size, from->offset, false);
    if (moved > 0)
        moved = file_transfer(task, to->file, data, moved, AT_POSITION, true);
    free(data);
    from->offset += GREATER(moved, 0);
    if (!from->has_offset)
        HOST(task, SYS_lseek, VALUE(source), VALUE(from->offset), VALUE(SEEK_SET));
    return finish(task, from, to, moved);
}

long syscall_sendfile(struct task *task, const uint64_t *arg)
{
    struct end from, to;
    long error = open_end(task, &from, arg[1], arg[2]) ?: open_end(task, &to, arg[0], 0);
    if (error)
        return error;
    if (!on_host(&from) || !on_host(&to))
        return send_through_guest(task, &from, &to, LESSER(arg[3], WIRE_MAX_DATA));
    struct host_call call = {.number = SYS_sendfile, .arg = {VALUE(to.file->host), VALUE(from.file->host),
                                                             offset_argument(&from), VALUE(arg[3])}};
    return move_on_host(task, &call, &from, &to, arg[3]);
}

long syscall_splice(struct task *task, const uint64_t *arg)
{
    struct end from, to;
    long error = open_end(task, &from, arg[0], arg[1]) ?: open_end(task, &to, arg[2], arg[3]);
    if (error)
        return error;
    if (!on_host(&from) || !on_host(&to)) /* EXDEV is what two unlike file systems give */
        return task->syscall == SYS_copy_file_range ? -EXDEV : rank_refuse(task->rank, "splice in an image or on the job's network");
    struct host_call call = {.number = task->syscall,
                             .arg = {VALUE(from.file->host), offset_argument(&from), VALUE(to.file->host),
                                     offset_argument(&to), VALUE(arg[4]), VALUE(arg[5])}};
    return move_on_host(task, &call, &from, &to, arg[4]);
}

SAME_SYSCALL(copy_file_range, splice);

long syscall_tee(struct task *task, const uint64_t *arg)
{
    struct end from, to;
    long error = open_end(task, &from, arg[0], 0) ?: open_end(task, &to, arg[1], 0);
    if (error)
        return error;
    if (!on_host(&from) || !on_host(&to))
        return rank_refuse(task->rank, "tee in an image or on the job's network");
    struct host_call call = {.number = SYS_tee,
                             .arg = {VALUE(from.file->host), VALUE(to.file->host), VALUE(arg[2]), VALUE(arg[3])}};
    return move_on_host(task, &call, &from, &to, arg[2]);
}

/* Unlike a write, vmsplice waits only until some of the data fits. The data is copied. */
long syscall_vmsplice(struct task *task, const uint64_t *arg)
{
    struct file *pipe = file_get(task, arg[0]);
    int held = 0;
    if ((unsigned)arg[3] & ~SPLICE_FLAGS)
        return -EINVAL;
    long size = pipe ? vector_size(task, arg[1], arg[2]) : -EBADF;
    if (size <= 0)
        return size;
    if (!S_ISFIFO(pipe->status.st_mode))
        return -EBADF;
    if (is_local(pipe->host))
        return rank_refuse(task->rank, "vmsplice in an image");
    bool out = (pipe->flags & O_ACCMODE) != O_RDONLY;
    poll_watch(task, pipe, out ? POLLOUT : POLLIN);
    HOST(task, SYS_ioctl, VALUE(pipe->host), VALUE(FIONREAD), OUTPUT(&held, sizeof held));
    long possible = out ? HOST(task, SYS_fcntl, VALUE(pipe->host), VALUE(F_GETPIPE_SZ)) - (long)ROUND_UP(held, PAGE) : held;
    if (possible <= 0 && arg[3] & SPLICE_F_NONBLOCK && !poll_events(task, pipe, 0))
        return -EAGAIN;
    size = LESSER(size, GREATER(possible, (long)PAGE));
    char *data = resize(NULL, size);
    long moved = out ? vector_copy(task, arg[1], arg[2], 0, data, size, true) : 0;
    moved = moved ?: file_transfer(task, pipe, data, size, AT_POSITION, out);
    if (!out && moved > 0)
        moved = vector_copy(task, arg[1], arg[2], 0, data, moved, false) ?: moved;
    free(data);
    return moved;
}
