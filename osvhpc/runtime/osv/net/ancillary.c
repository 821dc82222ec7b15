/* Ancillary data on the host's sockets. The descriptors in it are the process's on this side, and
 * its proxy's on the other. */
#include "net/ancillary.h"

#include "flat_message.h"
#include "host/connection.h"
#include "mm/mm.h"

#define MOST_CONTROL (64 << 10)

static long right_for_host(int *fd, void *state)
{
    struct task *task = state;
    struct file *file = file_peek(task->rank, *fd);
    if (!file)
        return -EBADF;
    if (file->kind != FILE_HOST || is_local(file->host))
        return rank_refuse(task->rank, "sendmsg with a descriptor that is not the host's");
    file->references++;
    long error = file_reach_host(task, file);
    if (!error && file->image) { /* the position is the host's from now on, since the receiver shares it */
        file->image = NULL;
        HOST(task, SYS_lseek, VALUE(file->host), VALUE(file->image_offset), VALUE(SEEK_SET));
    }
    *fd = file->host;
    file_drop(task, file);
    return error;
}

long ancillary_send(struct task *task, struct file *socket, const struct msghdr *message, char *data, size_t size,
                    int flags, int call_flags)
{
    struct message_head head = {.address_size = message->msg_name ? LESSER(message->msg_namelen, sizeof head.address) : 0};
    size_t control_size = message->msg_controllen;
    if (control_size > MOST_CONTROL)
        return -ENOBUFS;
    if (copy_in(task, &head.address, (uint64_t)message->msg_name, head.address_size))
        return -EFAULT;
    if (is_local(socket->host) || head.address.ss_family == AF_UNIX)
        return rank_refuse(task->rank, "sendmsg with ancillary data to a path, or on the job's network");
    char *control = allocate(control_size);
    long result = copy_in(task, control, (uint64_t)message->msg_control, control_size)
                  ?: each_right(control, control_size, right_for_host, task)
                  ?: host_call(task, &(struct host_call){
                         .number = SYS_sendmsg, .flags = call_flags,
                         .arg = {VALUE(socket->host), INPUT(data, size), VALUE(size), VALUE(flags),
                                 INPUT(&head, sizeof head), INPUT(control, control_size)}});
    free(control);
    return result;
}

struct receipt {
    struct task *task;
    bool close_on_exec;
};

static long right_from_host(int *fd, void *state)
{
    const struct receipt *receipt = state;
    struct task *task = receipt->task;
    struct stat status = {0};
    HOST(task, SYS_fstat, VALUE(*fd), OUTPUT(&status, sizeof status));
    struct file *file = file_from_host(*fd, HOST(task, SYS_fcntl, VALUE(*fd), VALUE(F_GETFL)), &status);
    *fd = descriptor_add(task, file, 0, receipt->close_on_exec);
    return 0;
}

long ancillary_receive(struct task *task, struct file *socket, struct msghdr *message, size_t size, int flags,
                       int call_flags)
{
    struct message_head head = {.address_size = message->msg_name ? sizeof head.address : 0};
    size_t room = message->msg_control ? LESSER(message->msg_controllen, MOST_CONTROL) : 0;
    char *data = allocate(size + 1), *control = allocate(room + 1);
    long got = host_call(task, &(struct host_call){
        .number = SYS_recvmsg, .flags = call_flags, .trimmed = 2,
        .arg = {VALUE(socket->host), OUTPUT(data, size), VALUE(size), VALUE(flags),
                {0, &head, &head, sizeof head, sizeof head, false}, OUTPUT(control, room)}});
    if (got >= 0) {
        each_right(control, room = LESSER(room, head.control_size), right_from_host,
                   &(struct receipt){task, flags & MSG_CMSG_CLOEXEC});
        size_t named = LESSER(LESSER(head.address_size, message->msg_namelen), sizeof head.address);
        got = vector_copy(task, (uint64_t)message->msg_iov, message->msg_iovlen, 0, data, LESSER((size_t)got, size), false)
              ?: copy_out(task, (uint64_t)message->msg_name, &head.address, named)
              ?: copy_out(task, (uint64_t)message->msg_control, control, room) ?: got;
        message->msg_namelen = message->msg_name ? head.address_size : message->msg_namelen;
        message->msg_controllen = room;
        message->msg_flags = head.flags;
    }
    free(control);
    free(data);
    return got;
}
