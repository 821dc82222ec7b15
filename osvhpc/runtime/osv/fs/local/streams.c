/* Reading and writing OSv's descriptors, and its pipes and sockets. Those never block in OSv,
 * where no signal could reach the caller: the waiting is done here. */
#include <netinet/in.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fs/local/local.h"
#include "net/stream.h"

#define FD (call->file->fd)
#define TERMIOS_SIZE 36
#define PASSED_FLAGS (MSG_OOB | MSG_PEEK | MSG_DONTROUTE)

static long await(struct local_args *call, short events)
{
    struct timeval limit = {0};
    if (call->file->kind == LOCAL_SOCKET)
        getsockopt(FD, SOL_SOCKET, events == POLLIN ? SO_RCVTIMEO : SO_SNDTIMEO, &limit,
                   &(socklen_t){sizeof limit});
    int64_t wait = limit.tv_sec * BILLION + limit.tv_usec * 1000;
    return local_await(call->task, call->file, events, wait ? clock_now() + wait : NEVER);
}

static long move_on_socket(struct local_args *call, char *data, size_t size, bool out)
{
    bool plain = call->number == SYS_read || call->number == SYS_write;
    int flags = plain ? 0 : call->arg[3] & PASSED_FLAGS;
    if (stream_is_carried(call->file->stream))
        return stream_socket_move(call->file->stream, data, size, flags, out);
    /* OSv fails if it is asked for the sender on a stream. */
    struct sockaddr *address = plain || !call->file->datagrams || !call->arg[5] ? NULL : (void *)call->arg[4];
    if (out)
        return checked(sendto(FD, data, size, flags | MSG_NOSIGNAL, address, address ? call->arg[5] : 0));
    return checked(address ? recvfrom(FD, data, size, flags, address, (void *)call->arg[5])
                           : recv(FD, data, size, flags));
}

static long move(struct local_args *call, char *data, size_t size, bool out)
{
    struct local_file *file = call->file;
    bool placed = call->number == SYS_pread64 || call->number == SYS_pwrite64;
    if (placed && file->kind != LOCAL_FILE)
        return -ESPIPE;
    if (file->kind == LOCAL_SOCKET)
        return move_on_socket(call, data, size, out);
    if ((file->flags & O_ACCMODE) == (out ? O_RDONLY : O_WRONLY))
        return -EBADF;
    if (call->number == SYS_recvfrom && call->arg[3] & MSG_PEEK)
        return rank_refuse(call->task->rank, "recv with MSG_PEEK on a socket pair");
    /* An inherited pipe is shared with programs that expect it to block. */
    if (!(local_events(call->task, file, out ? POLLOUT : POLLIN)))
        return -EAGAIN;
    pthread_mutex_unlock(&call->task->rank->lock);
    long result = checked(placed ? out ? pwrite(FD, data, size, call->arg[3]) : pread(FD, data, size, call->arg[3])
                                 : out ? write(FD, data, size) : read(FD, data, size));
    pthread_mutex_lock(&call->task->rank->lock);
    return result;
}

static long do_transfer(struct local_args *call)
{
    int number = call->number;
    bool out = number == SYS_write || number == SYS_pwrite64 || number == SYS_sendto;
    bool whole = call->blocks && (out || (number == SYS_recvfrom && call->arg[3] & MSG_WAITALL));
    size_t size = call->arg[2], done = 0;
    long got;
    if ((number == SYS_sendto || number == SYS_recvfrom) && call->file->type != S_IFSOCK)
        return -ENOTSOCK;
    if (number == SYS_recvfrom && !call->file->datagrams)
        *(socklen_t *)call->arg[5] = 0;
    do {
        while ((got = move(call, (char *)call->arg[1] + done, size - done, out)) == -EAGAIN && call->blocks)
            if ((got = await(call, out ? POLLOUT : POLLIN)))
                break;
        done += GREATER(got, 0);
    } while (got > 0 && done < size && whole);
    return done ? (long)done : got;
}

static long add_stream(struct local_args *call, int fd, enum local_kind kind, mode_t type, int flags)
{
    if (fd >= 0)
        fcntl(fd, F_SETFL, O_NONBLOCK);
    return local_add(call->task->rank, fd, kind, type, flags);
}

static long do_pair(struct local_args *call)
{
    bool is_pipe = call->number != SYS_socketpair;
    int *ends = (int *)call->arg[is_pipe ? 0 : 3];
    int flags = call->number == SYS_pipe ? 0 : call->arg[1] & O_NONBLOCK;
    if (!ends)
        return -EFAULT;
    if (!is_pipe && (call->arg[0] != AF_UNIX || (call->arg[1] & 0xf) != SOCK_STREAM))
        return -EOPNOTSUPP;
    if (is_pipe ? pipe(ends) : socketpair(AF_UNIX, SOCK_STREAM, 0, ends))
        return -errno;
    for (int i = 0; i < 2; i++)
        ends[i] = add_stream(call, ends[i], LOCAL_PIPE, is_pipe ? S_IFIFO : S_IFSOCK,
                             flags | (!is_pipe ? O_RDWR : i ? O_WRONLY : O_RDONLY));
    return 0;
}

static long do_socket(struct local_args *call)
{
    int type = call->arg[1] & 0xf, flags = O_RDWR | (call->arg[1] & SOCK_NONBLOCK);
    if (call->arg[0] == AF_NETLINK && !call->arg[2]) /* the eventfd only holds a number for it */
        return local_add(call->task->rank, eventfd(0, 0), LOCAL_NETLINK, S_IFSOCK, flags);
    if (call->arg[0] != AF_INET)
        return -EAFNOSUPPORT;
    if (type != SOCK_STREAM && type != SOCK_DGRAM)
        return -EPERM;
    long host = add_stream(call, socket(AF_INET, type, call->arg[2]), LOCAL_SOCKET, S_IFSOCK, flags);
    if (host >= 0)
        local_find(host)->datagrams = type == SOCK_DGRAM;
    return host;
}

static long do_connect(struct local_args *call)
{
    int failure = 0;
    long error;
    if (!stream_socket_connect(call, &error))
        error = checked(connect(FD, (void *)call->arg[1], call->arg[2]));
    if (!call->blocks || (error != -EINPROGRESS && error != -EALREADY))
        return error;
    if ((error = await(call, POLLOUT)))
        return error == -EAGAIN ? -EINPROGRESS : error;
    if (stream_is_carried(call->file->stream))
        return -stream_take_error(call->file->stream);
    getsockopt(FD, SOL_SOCKET, SO_ERROR, &failure, &(socklen_t){sizeof failure});
    return -failure;
}

void local_give_address(struct local_args *call, const struct sockaddr_in *address)
{
    socklen_t *size = (void *)call->arg[2];
    if (call->arg[1] && size)
        memcpy((void *)call->arg[1], address, LESSER(*size, sizeof *address));
    if (size)
        *size = sizeof *address;
}

static long try_accept(struct local_args *call, struct sockaddr_in *peer)
{
    int flags = O_RDWR | (call->number == SYS_accept4 ? call->arg[3] & SOCK_NONBLOCK : 0);
    long result;
    if (stream_socket_accept(call, flags, peer, &result))
        return result;
    result = checked(accept(FD, (void *)peer, &(socklen_t){sizeof *peer}));
    return result < 0 ? result : add_stream(call, result, LOCAL_SOCKET, S_IFSOCK, flags);
}

static long do_accept(struct local_args *call)
{
    struct sockaddr_in peer = {0};
    long result;
    while ((result = try_accept(call, &peer)) == -EAGAIN && call->blocks)
        if ((result = await(call, POLLIN)))
            break;
    if (result >= 0)
        local_give_address(call, &peer);
    return result;
}

static long do_socket_call(struct local_args *call)
{
    const uint64_t *arg = call->arg;
    struct sockaddr_in address = {0};
    socklen_t size = sizeof address;
    long result;
    if (stream_socket_call(call, &result))
        return result;
    if (call->number == SYS_shutdown && call->file->type == S_IFSOCK)
        return checked(shutdown(FD, arg[1]));
    if (call->file->kind != LOCAL_SOCKET)
        return call->file->type == S_IFSOCK ? -EOPNOTSUPP : -ENOTSOCK;
    switch (call->number) {
    case SYS_bind:
    case SYS_connect:
        if (!arg[1] || arg[2] < sizeof address)
            return arg[1] ? -EINVAL : -EFAULT;
        return call->number == SYS_bind ? checked(bind(FD, (void *)arg[1], sizeof address)) : do_connect(call);
    case SYS_listen:
        if (listen(FD, arg[1]))
            return -errno;
        call->file->listens = true;
        stream_socket_listen(call);
        return 0;
    case SYS_getsockname:
    case SYS_getpeername:
        if (call->number == SYS_getsockname ? getsockname(FD, (void *)&address, &size)
                                            : getpeername(FD, (void *)&address, &size))
            return -errno;
        local_give_address(call, &address);
        return 0;
    case SYS_getsockopt:
    case SYS_setsockopt:
        if (!arg[3] || !arg[4] || (arg[1] == SOL_SOCKET && arg[2] == SO_PEERCRED)) /* OSv aborts */
            return arg[3] && arg[4] ? -ENOPROTOOPT : -EFAULT;
        if (arg[1] == IPPROTO_IP && arg[2] == IP_RECVERR) /* glibc's resolver insists on it */
            return 0;
        return checked(call->number == SYS_setsockopt
                           ? setsockopt(FD, arg[1], arg[2], (void *)arg[3], arg[4])
                           : getsockopt(FD, arg[1], arg[2], (void *)arg[3], (void *)arg[4]));
    default:
        return do_accept(call);
    }
}

static long do_ioctl(struct local_args *call)
{
    unsigned code = call->arg[1];
    char terminal[128] = {0}; /* OSv fills in glibc's struct, which is longer than Linux's */
    if (code == FIONREAD && stream_is_carried(call->file->stream)) {
        *(int *)call->arg[2] = stream_unread(call->file->stream);
        return 0;
    }
    if (code == FIONREAD && call->file->kind == LOCAL_SOCKET) {
        local_events(call->task, call->file, POLLIN); /* takes in the packets that wait */
        return checked(ioctl(FD, FIONREAD, call->arg[2]));
    }
    if (code != TCGETS || call->file->type != S_IFCHR || !isatty(FD) || ioctl(FD, TCGETS, terminal))
        return -ENOTTY;
    memcpy((void *)call->arg[2], terminal, TERMIOS_SIZE);
    return 0;
}

const struct local_call local_stream_calls[] = {
    {SYS_read, do_transfer}, {SYS_write, do_transfer}, {SYS_sendto, do_transfer},
    {SYS_recvfrom, do_transfer}, {SYS_pread64, do_transfer}, {SYS_pwrite64, do_transfer},
    {SYS_pipe, do_pair}, {SYS_pipe2, do_pair}, {SYS_socketpair, do_pair}, {SYS_socket, do_socket},
    {SYS_bind, do_socket_call}, {SYS_listen, do_socket_call}, {SYS_connect, do_socket_call},
    {SYS_accept, do_socket_call}, {SYS_accept4, do_socket_call}, {SYS_shutdown, do_socket_call},
    {SYS_getsockname, do_socket_call}, {SYS_getpeername, do_socket_call},
    {SYS_getsockopt, do_socket_call}, {SYS_setsockopt, do_socket_call}, {SYS_ioctl, do_ioctl},
    {0},
};
