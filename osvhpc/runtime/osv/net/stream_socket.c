/* Makes a stream (net/stream.h) answer a socket's calls as Linux's TCP would. */
#include <sys/uio.h>
#include <unistd.h>

#include "fs/local/local.h"
#include "mm/mm.h"
#include "net/stream.h"

#define MOST_PARTS 32 /* of a vector that takes the shortcut */

static bool may_be_stream(const struct local_args *call)
{
    const struct view *view = call->task->rank->view;
    return !call->file->stream && !call->file->datagrams && view->networked && !view->no_proxy;
}

static struct sockaddr_in bound_address(int fd)
{
    struct sockaddr_in address = {0};
    getsockname(fd, (void *)&address, &(socklen_t){sizeof address});
    return address;
}

static bool is_on_job_network(const struct local_args *call, const struct sockaddr_in *address)
{
    const struct view *view = call->task->rank->view;
    return (ntohl(address->sin_addr.s_addr) & view->mask) == view->subnet;
}

void stream_socket_listen(struct local_args *call)
{
    struct sockaddr_in own = bound_address(call->file->fd);
    if (may_be_stream(call) && (!own.sin_addr.s_addr || is_on_job_network(call, &own)))
        call->file->stream = stream_listen(call->task->rank, call->file->fd, ntohs(own.sin_port));
}

bool stream_socket_connect(struct local_args *call, long *result)
{
    struct local_file *file = call->file;
    const struct sockaddr_in *peer = (void *)call->arg[1];
    if (stream_is_carried(file->stream)) {
        *result = stream_is_opening(file->stream) ? -EALREADY : -(stream_take_error(file->stream) ?: EISCONN);
        return true;
    }
    struct sockaddr_in earlier;
    if (!may_be_stream(call) || file->listens || peer->sin_family != AF_INET || !is_on_job_network(call, peer) ||
        !getpeername(file->fd, (void *)&earlier, &(socklen_t){sizeof earlier}))
        return false;
    if (!bound_address(file->fd).sin_port &&
        bind(file->fd, (void *)&(struct sockaddr_in){.sin_family = AF_INET}, sizeof(struct sockaddr_in)))
        return false;
    file->stream = stream_connect(call->task->rank, file->fd, ntohs(bound_address(file->fd).sin_port), peer);
    *result = -EINPROGRESS;
    return file->stream;
}

bool stream_socket_accept(struct local_args *call, int flags, struct sockaddr_in *peer, long *result)
{
    struct stream *stream = call->file->stream ? stream_accept(call->file->stream) : NULL;
    if (!stream)
        return false;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if ((*result = local_add(call->task->rank, fd, LOCAL_SOCKET, S_IFSOCK, flags)) < 0) {
        stream_close(stream);
        return true;
    }
    stream_give(local_find(*result)->stream = stream, fd);
    *peer = stream_address(stream, true);
    return true;
}

bool stream_socket_call(struct local_args *call, long *result)
{
    struct stream *stream = call->file->stream;
    const uint64_t *arg = call->arg;
    if (!stream_is_carried(stream))
        return false;
    *result = 0;
    switch (call->number) {
    case SYS_shutdown:
        *result = stream_shut(stream, arg[1]);
        return true;
    case SYS_bind:
    case SYS_listen:
    case SYS_accept:
    case SYS_accept4:
        *result = -EINVAL;
        return true;
    case SYS_getpeername:
    case SYS_getsockname: {
        struct sockaddr_in address = stream_address(stream, call->number == SYS_getpeername);
        if (call->number == SYS_getpeername && stream_is_opening(stream))
            *result = -ENOTCONN;
        else
            local_give_address(call, &address);
        return true;
    }
    case SYS_getsockopt:
        if (arg[1] != SOL_SOCKET || arg[2] != SO_ERROR || !arg[3] || !arg[4] || *(socklen_t *)arg[4] < sizeof(int))
            return false;
        *(int *)arg[3] = stream_take_error(stream);
        *(socklen_t *)arg[4] = sizeof(int);
        return true;
    default:
        return false;
    }
}

long stream_socket_move(struct stream *stream, char *data, size_t size, int flags, bool out)
{
    if (flags & MSG_OOB)
        return -EOPNOTSUPP;
    if (!out)
        return stream_read(stream, &(struct sink){.at = data, .room = size}, flags & MSG_PEEK);
    size_t done = 0;
    long part;
    for (struct segment_of_stream *segment; (part = stream_reserve(stream, size - done, &segment)) > 0;) {
        memcpy(segment->data, data + done, part);
        stream_commit(stream, segment, true);
        if ((done += part) == size)
            break;
    }
    return done ? (long)done : part;
}

static void advance(struct iovec *part, size_t size)
{
    part->iov_base = (char *)part->iov_base + size;
    part->iov_len -= size;
}

static long write_parts(struct task *task, struct stream *stream, struct iovec *part, size_t total)
{
    size_t done = 0;
    long size;
    for (struct segment_of_stream *segment; (size = stream_reserve(stream, total - done, &segment)) > 0;) {
        long error = 0;
        for (size_t filled = 0, taken; filled < (size_t)size && !error; filled += taken) {
            while (!part->iov_len)
                part++;
            taken = LESSER(part->iov_len, size - filled);
            error = copy_in(task, segment->data + filled, (uint64_t)part->iov_base, taken);
            advance(part, taken);
        }
        stream_commit(stream, segment, !error);
        if (error)
            return done ? (long)done : error;
        if ((done += size) == total)
            break;
    }
    return done ? (long)done : size;
}

static bool next_span(struct sink *sink, void *(*reach)(struct rank *, uint64_t, size_t *, int))
{
    for (; sink->given == sink->part->iov_len; sink->part++, sink->given = 0)
        if (sink->part == sink->last_part)
            return false;
    size_t size = sink->part->iov_len - sink->given;
    if (!(sink->at = reach(sink->rank, (uint64_t)sink->part->iov_base + sink->given, &size, PROT_WRITE)))
        return false;
    sink->given += sink->room = size;
    return true;
}

static bool next_present_span(struct sink *sink)
{
    return next_span(sink, memory_present);
}

/* A page that is absent ends stream_read, since a fault may sleep. It is brought in here. */
static long read_parts(struct task *task, struct stream *stream, const struct iovec *parts, size_t count)
{
    struct sink sink = {.more = next_present_span, .rank = task->rank, .part = parts, .last_part = parts + count - 1};
    long done = 0, got = -EFAULT;
    while (!sink.room && next_span(&sink, memory_span) && (got = stream_read(stream, &sink, false)) > 0)
        done += got;
    return done ?: got;
}

bool stream_shortcut(struct task *task, struct file *file, uint64_t address, uint64_t size, bool is_vector,
                     bool out, long *result)
{
    struct local_file *local = file->kind == FILE_HOST ? local_find(file->host) : NULL;
    if (!local || !stream_is_carried(local->stream) || !(file->flags & O_NONBLOCK) || (is_vector && size > MOST_PARTS))
        return false;
    struct iovec parts[MOST_PARTS];
    size_t count = is_vector ? size : 1, total = 0;
    parts[0] = (struct iovec){(void *)address, size};
    if (is_vector && copy_in(task, parts, address, count * sizeof *parts))
        return false;
    for (size_t i = 0; i < count; i++)
        total += parts[i].iov_len = LESSER(parts[i].iov_len, INT_MAX);
    if (!total || task->rank->lender)
        return false;
    *result = out ? write_parts(task, local->stream, parts, LESSER(total, INT_MAX))
                  : read_parts(task, local->stream, parts, count);
    if (*result == -EPIPE) /* the usual way knows whether that raises a signal */
        return false;
    file->changes++;
    file_count(task->rank, file, *result, out);
    return true;
}
