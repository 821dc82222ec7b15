/* A rank's sockets are its proxy's, so it reaches the MPI launcher as a process would.
 * Messages come in many shapes. Most travel as sendto or recvfrom; net/ancillary.c has the rest. */
#include <sys/socket.h>
#include <sys/uio.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"
#include "net/stream.h"
#include "net/ancillary.h"
#include "sys/timer.h"

static long check_socket(const struct file *file)
{
    return !file ? -EBADF : file->kind != FILE_HOST && !S_ISSOCK(file->status.st_mode) ? -ENOTSOCK : 0;
}

static int blocking(struct file *file, int flags)
{
    return file_blocks(file) && !(flags & MSG_DONTWAIT) ? CALL_BLOCKS : 0;
}

/* Copies between DATA and the message's parts, which are the rank's or, if PLAIN, just one. */
static long copy_parts(struct task *task, const struct msghdr *message, const struct iovec *plain,
                       size_t skip, char *data, size_t size, bool from_rank)
{
    if (!plain)
        return vector_copy(task, (uint64_t)message->msg_iov, message->msg_iovlen, skip, data, size, from_rank);
    uint64_t address = (uint64_t)plain->iov_base + skip;
    return from_rank ? copy_in(task, data, address, size) : copy_out(task, address, data, size);
}

static long message_size(struct task *task, const struct msghdr *message, const struct iovec *plain)
{
    return plain ? (long)LESSER(plain->iov_len, INT_MAX)
                 : message->msg_iovlen > IOV_MAX ? -EMSGSIZE : vector_size(task, (uint64_t)message->msg_iov, message->msg_iovlen);
}

static bool took_shortcut(struct task *task, struct file *file, const struct msghdr *message,
                          const struct iovec *plain, int flags, bool out, long *result)
{
    return !(flags & ~(MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE)) &&
           stream_shortcut(task, file, (uint64_t)(plain ? plain->iov_base : message->msg_iov),
                           plain ? plain->iov_len : message->msg_iovlen, !plain, out, result);
}

static long send_message(struct task *task, int fd, const struct msghdr *message,
                         const struct iovec *plain, int flags)
{
    struct file *file = file_get(task, fd);
    struct sockaddr_storage address;
    socklen_t address_size = message->msg_name ? LESSER(message->msg_namelen, sizeof address) : 0;
    long size = check_socket(file) ?: message_size(task, message, plain), done = 0, part, got;
    if (size < 0 || copy_in(task, &address, (uint64_t)message->msg_name, address_size))
        return size < 0 ? size : -EFAULT;
    if (took_shortcut(task, file, message, plain, flags, true, &got))
        return got;
    char *data = resize(NULL, LESSER(size, WIRE_MAX_DATA));
    file->changes++;
    do {
        part = LESSER(size - done, WIRE_MAX_DATA);
        got = copy_parts(task, message, plain, done, data, part, true);
        if (!got && !done && message->msg_controllen)
            got = ancillary_send(task, file, message, data, part, flags, blocking(file, flags));
        else if (!got)
            got = host_call(task, &(struct host_call){
                .number = SYS_sendto, .flags = blocking(file, flags),
                .arg = {VALUE(file->host), INPUT(data, part), VALUE(part), VALUE(flags),
                        INPUT(&address, address_size), VALUE(address_size)}});
        done += GREATER(got, 0);
    } while (got == part && done < size);
    free(data);
    file_count(task->rank, file, done, true);
    if (got == -EPIPE && !(flags & MSG_NOSIGNAL))
        signal_raise(task, SIGPIPE);
    return done ?: got;
}

static long receive_message(struct task *task, int fd, struct msghdr *message,
                            const struct iovec *plain, int flags)
{
    struct file *file = file_get(task, fd);
    struct sockaddr_storage address;
    socklen_t address_size;
    long size = check_socket(file) ?: message_size(task, message, plain), done = 0, part, got;
    if (size < 0)
        return size;
    if (took_shortcut(task, file, message, plain, flags, false, &got)) {
        message->msg_namelen = message->msg_controllen = message->msg_flags = 0;
        return got;
    }
    file->changes++;
    if (!plain && file->kind == FILE_HOST && !is_local(file->host) && (size <= WIRE_MAX_DATA || !(flags & MSG_WAITALL))) {
        got = ancillary_receive(task, file, message, LESSER(size, WIRE_MAX_DATA), flags, blocking(file, flags));
        file_count(task->rank, file, flags & MSG_PEEK ? 0 : got, false);
        return got;
    }
    char *data = resize(NULL, LESSER(size, WIRE_MAX_DATA));
    do {
        part = LESSER(size - done, WIRE_MAX_DATA);
        address_size = sizeof address;
        got = file->kind == FILE_OBJECT && S_ISSOCK(file->status.st_mode) /* mq_notify's */
                  ? object_read(task, file, data, part, false) : host_call(task, &(struct host_call){
            .number = SYS_recvfrom, .flags = blocking(file, flags), .trimmed = 2,
            .arg = {VALUE(file->host), OUTPUT(data, part), VALUE(part), VALUE(flags),
                    OUTPUT(&address, sizeof address), {0, &address_size, &address_size, 4, 4, false}}});
        if (got > 0)
            got = copy_parts(task, message, plain, done, data, LESSER(got, part), false) ?: got;
        done += GREATER(got, 0);
    } while (got == part && done < size && flags & MSG_WAITALL);
    free(data);
    file_count(task->rank, file, flags & MSG_PEEK ? 0 : done, false);
    if (got < 0)
        return done ?: got;
    if (message->msg_name &&
        copy_out(task, (uint64_t)message->msg_name, &address, LESSER(address_size, message->msg_namelen)))
        return -EFAULT;
    message->msg_namelen = address_size;
    message->msg_controllen = 0;
    message->msg_flags = done > size ? MSG_TRUNC : 0;
    return done;
}

long syscall_sendto(struct task *task, const uint64_t *arg)
{
    struct msghdr message = {.msg_name = (void *)arg[4], .msg_namelen = arg[5]};
    if (arg[4] && message.msg_namelen > sizeof(struct sockaddr_storage))
        return -EINVAL;
    return send_message(task, arg[0], &message, &(struct iovec){(void *)arg[1], arg[2]}, arg[3]);
}

long syscall_sendmsg(struct task *task, const uint64_t *arg)
{
    struct msghdr message;
    return copy_in(task, &message, arg[1], sizeof message) ?: send_message(task, arg[0], &message, NULL, arg[2]);
}

long syscall_recvfrom(struct task *task, const uint64_t *arg)
{
    struct msghdr message = {.msg_name = (void *)arg[4]};
    if (arg[4] && copy_in(task, &message.msg_namelen, arg[5], sizeof(socklen_t)))
        return -EFAULT;
    if ((int)message.msg_namelen < 0)
        return -EINVAL;
    long size = receive_message(task, arg[0], &message, &(struct iovec){(void *)arg[1], arg[2]}, arg[3]);
    return size >= 0 && arg[4] ? copy_out(task, arg[5], &message.msg_namelen, sizeof(socklen_t)) ?: size : size;
}

long syscall_recvmsg(struct task *task, const uint64_t *arg)
{
    struct msghdr message;
    long size = copy_in(task, &message, arg[1], sizeof message)
                    ?: receive_message(task, arg[0], &message, NULL, arg[2]);
    return size < 0 ? size : copy_out(task, arg[1], &message, sizeof message) ?: size;
}

/* An error after the first message only ends the call early. */
static long transfer_several(struct task *task, syscall_handler *transfer, const uint64_t *arg, int64_t deadline)
{
    unsigned done = 0, flags = arg[3];
    long size = file_peek(task->rank, arg[0]) ? 0 : -EBADF;
    while (size >= 0 && done < LESSER((unsigned)arg[2], IOV_MAX) && (!done || clock_now() < deadline)) {
        uint64_t entry = arg[1] + done * sizeof(struct mmsghdr);
        size = transfer(task, (uint64_t[]){arg[0], entry, flags & ~MSG_WAITFORONE});
        task_release(task);
        if (size >= 0 && !(size = copy_out(task, entry + offsetof(struct mmsghdr, msg_len), &size, sizeof(unsigned))))
            done++;
        flags |= flags & MSG_WAITFORONE ? MSG_DONTWAIT : 0;
    }
    return done ?: size;
}

long syscall_sendmmsg(struct task *task, const uint64_t *arg)
{
    return transfer_several(task, syscall_sendmsg, arg, NEVER);
}

/* As on Linux, the timeout is looked at only after each message. */
long syscall_recvmmsg(struct task *task, const uint64_t *arg)
{
    int64_t deadline;
    long count = clock_deadline(task, arg[4], CLOCK_MONOTONIC, false, &deadline)
                     ?: transfer_several(task, syscall_recvmsg, arg, deadline);
    int64_t remaining = deadline - clock_now();
    struct timespec left = to_timespec(GREATER(remaining, 0));
    return count > 0 && arg[4] ? copy_out(task, arg[4], &left, sizeof left) ?: count : count;
}
