/* On a job network a rank has the guest's name and addresses, yet must reach its launcher on the
 * host. A socket starts as the host's, and moves once its address shows where it belongs. */
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/utsname.h>

#include "fs/local/local.h"
#include "mm/mm.h"

struct option {
    int level, name;
    socklen_t size;
    char value[32];
};

static bool has_two_sides(struct rank *rank)
{
    return rank->view && rank->view->networked && !rank->view->no_proxy;
}

long syscall_socket(struct task *task, const uint64_t *arg)
{
    int family = arg[0], flags = O_RDWR | (arg[1] & SOCK_NONBLOCK);
    if (!has_two_sides(task->rank))
        return forward(task, SYS_socket, arg);
    if (family == AF_INET6)
        return -EAFNOSUPPORT;
    if (family == AF_NETLINK && !(int)arg[2]) {
        struct stat status;
        long host = local_perform(task, &(struct host_call){
            .number = SYS_socket, .opened = &status, .arg = {VALUE(family), VALUE(arg[1])}});
        return host < 0 ? host : descriptor_add(task, file_from_host(host, flags, &status), 0, arg[1] & SOCK_CLOEXEC);
    }
    long fd = forward(task, SYS_socket, arg);
    if (fd >= 0 && family == AF_INET)
        file_peek(task->rank, fd)->socket_type = arg[1] & 0xf;
    return fd;
}

static long move(struct task *task, struct file *file, bool to_guest)
{
    if (is_local(file->host) == to_guest)
        return 0;
    struct host_call call = {.number = SYS_socket,
                             .arg = {VALUE(AF_INET), VALUE(file->socket_type | (file->flags & O_NONBLOCK))}};
    long host = to_guest ? local_perform(task, &call) : connection_call(task, &call);
    if (host < 0)
        return host;
    for (size_t at = 0; at < file->options.size; at += sizeof(struct option)) {
        struct option option;
        memcpy(&option, file->options.data + at, sizeof option);
        HOST(task, SYS_setsockopt, VALUE(host), VALUE(option.level), VALUE(option.name),
             INPUT(option.value, option.size), VALUE(option.size));
    }
    int old = file->host;
    file->host = host;
    short watched = file->watched;
    file->watched = 0;
    if (watched)
        poll_watch(task, file, watched);
    connection_wake_pollers(task->rank->connection);
    return HOST(task, CALL_CLOSE, VALUE(old));
}

long syscall_setsockopt(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    struct option option = {arg[1], arg[2], arg[4], {0}};
    long error = forward(task, SYS_setsockopt, arg);
    if (!error && file && file->socket_type && option.size <= sizeof option.value &&
        !copy_in(task, option.value, arg[3], option.size))
        buffer_add(&file->options, &option, sizeof option);
    return error;
}

static long place(struct task *task, int number, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    struct sockaddr_in address = {.sin_family = AF_INET};
    if (!file || !file->socket_type ||
        (number != SYS_listen && (arg[2] < sizeof address || copy_in(task, &address, arg[1], sizeof address))) ||
        address.sin_family != AF_INET)
        return forward(task, number, arg);
    const struct view *view = task->rank->view;
    uint32_t ip = ntohl(address.sin_addr.s_addr);
    bool to_guest = number == SYS_connect ? (ip & view->mask) == view->subnet : ip >> 24 != IN_LOOPBACKNET;
    long result = move(task, file, to_guest) ?: forward(task, number, arg);
    /* Bound in the guest, it may still connect to the outside, and then gets another port. */
    if ((!result || result == -EINPROGRESS) && (number != SYS_bind || !to_guest)) {
        file->socket_type = 0;
        buffer_free(&file->options);
    }
    return result;
}

long syscall_bind(struct task *task, const uint64_t *arg) { return place(task, SYS_bind, arg); }
long syscall_listen(struct task *task, const uint64_t *arg) { return place(task, SYS_listen, arg); }
long syscall_connect(struct task *task, const uint64_t *arg) { return place(task, SYS_connect, arg); }

long syscall_uname(struct task *task, const uint64_t *arg)
{
    const char *name = task->rank->view ? task->rank->view->hostname : NULL;
    return forward(task, SYS_uname, arg)
               ?: name ? copy_out(task, arg[0] + offsetof(struct utsname, nodename), name, strlen(name) + 1) : 0;
}
