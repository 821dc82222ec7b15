/* mq_notify. For SIGEV_THREAD, Linux puts a cookie into a netlink socket that a thread of the C
 * library reads. Nothing can be put into the host's socket, so one of the runtime's takes its place. */
#include <poll.h>

#include "ipc/mqueue.h"
#include "mm/mm.h"

enum { WOKEN_UP = 1, REMOVED = 2 }; /* in a cookie's last byte */

struct notify_socket {
    int references;
    struct buffer cookies;
};

static void drop(struct notify_socket *socket)
{
    if (--socket->references)
        return;
    buffer_free(&socket->cookies);
    free(socket);
}

static short events(struct task *task, struct file *file)
{
    pthread_mutex_lock(&ipc_lock);
    mqueue_add_poller(task->rank);
    short ready = ((struct notify_socket *)file->object)->cookies.size ? POLLIN : 0;
    pthread_mutex_unlock(&ipc_lock);
    return ready;
}

static long read_cookie(struct task *task, struct file *file, struct buffer *to, size_t size)
{
    struct notify_socket *socket = file->object;
    pthread_mutex_lock(&ipc_lock);
    while (!socket->cookies.size && file_blocks(file) && !task_interrupted(task))
        ipc_sleep(task, socket, NEVER);
    long error = socket->cookies.size ? 0 : file_blocks(file) ? -ERESTART_IF_ASKED : -EAGAIN;
    if (!error) {
        buffer_add(to, socket->cookies.data, LESSER(size, COOKIE_SIZE));
        buffer_drop(&socket->cookies, COOKIE_SIZE);
    }
    pthread_mutex_unlock(&ipc_lock);
    return error;
}

static void hold(struct file *file)
{
    pthread_mutex_lock(&ipc_lock);
    ((struct notify_socket *)file->object)->references++;
    pthread_mutex_unlock(&ipc_lock);
}

static void release(struct rank *rank, struct file *file)
{
    (void)rank;
    pthread_mutex_lock(&ipc_lock);
    drop(file->object);
    pthread_mutex_unlock(&ipc_lock);
}

static const struct file_operations operations = {.read = read_cookie, .events = events, .hold = hold, .release = release};

static long adopt_socket(struct task *task, int fd, struct notify_socket **socket)
{
    struct rank *rank = task->rank;
    struct file *file = file_get(task, fd);
    if (!file)
        return -EBADF;
    if (file->operations == &operations) {
        *socket = file->object;
        return 0;
    }
    if (!S_ISSOCK(file->status.st_mode))
        return -ENOTSOCK;
    (*socket = allocate(sizeof **socket))->references = 1;
    struct file *own = file_for_object(&operations, *socket, file->flags);
    own->status = file->status;
    descriptor_set(rank, fd, own, rank->descriptors[fd].close_on_exec);
    file_get(task, fd);
    /* A thread that already reads the host's socket starts its call again, and finds this one. */
    for (struct task *other = rank->tasks; other; other = other->next)
        if (other->held_count && other->held_files[0] == file && other != task)
            task_interrupt(other);
    return file_drop(task, file);
}

static struct mqueue_notice end_notice(struct mqueue *queue, int reason)
{
    struct mqueue_notice notice = queue->notice;
    queue->notice = (struct mqueue_notice){0};
    if (notice.socket) {
        notice.cookie[COOKIE_SIZE - 1] = reason;
        buffer_add(&notice.socket->cookies, notice.cookie, COOKIE_SIZE);
        ipc_wake(notice.socket);
        mqueue_wake_pollers();
        drop(notice.socket);
    }
    return notice;
}

struct mqueue_notice mqueue_take_notice(struct mqueue *queue)
{
    return end_notice(queue, WOKEN_UP);
}

void mqueue_cancel_notice(struct rank *rank, struct mqueue *queue)
{
    if (queue->notice.pid == rank->pid)
        end_notice(queue, REMOVED);
}

void mqueue_signal(struct task *sender, const struct mqueue_notice *notice)
{
    struct rank *receiver = notice->signal ? rank_find(notice->pid) : NULL;
    siginfo_t info = {.si_signo = notice->signal, .si_code = SI_MESGQ};
    if (!receiver)
        return;
    info.si_pid = sender->rank->pid;
    info.si_uid = sender->rank->uid;
    info.si_value = notice->value;
    pthread_mutex_unlock(&sender->rank->lock);
    pthread_mutex_lock(&receiver->lock);
    signal_send(receiver, NULL, &info);
    pthread_mutex_unlock(&receiver->lock);
    rank_put(receiver);
    pthread_mutex_lock(&sender->rank->lock);
}

static long read_notice(struct task *task, uint64_t from, struct mqueue_notice *notice)
{
    struct sigevent event;
    if (copy_in(task, &event, from, sizeof event))
        return -EFAULT;
    *notice = (struct mqueue_notice){.pid = task->rank->pid, .how = event.sigev_notify, .value = event.sigev_value};
    if (notice->how == SIGEV_THREAD) /* the signal's field then holds the socket */
        return copy_in(task, notice->cookie, (uint64_t)notice->value.sival_ptr, COOKIE_SIZE)
                   ?: adopt_socket(task, event.sigev_signo, &notice->socket);
    if (notice->how == SIGEV_SIGNAL)
        return (unsigned)(notice->signal = event.sigev_signo) > SIGNAL_COUNT ? -EINVAL : 0;
    return notice->how == SIGEV_NONE ? 0 : -EINVAL;
}

long syscall_mq_notify(struct task *task, const uint64_t *arg)
{
    struct mqueue *queue = mqueue_of(file_get(task, arg[0]));
    struct mqueue_notice notice = {0};
    long error = arg[1] ? read_notice(task, arg[1], &notice) : 0;
    if (error || !queue)
        return error ?: -EBADF;
    pthread_mutex_lock(&ipc_lock);
    if (!arg[1])
        mqueue_cancel_notice(task->rank, queue);
    else if (queue->notice.pid)
        error = -EBUSY;
    else if ((queue->notice = notice).socket)
        notice.socket->references++;
    pthread_mutex_unlock(&ipc_lock);
    return error;
}
