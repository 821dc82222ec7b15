/* A Linux signal interrupts a wait for a descriptor; a rank's signals cannot interrupt OSv's. So
 * tasks sleep in task_sleep, and one thread waits in OSv's epoll for all the descriptors that are
 * OSv's own. This is the table of those. */
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "compat/descriptors.h"
#include "fs/local/local.h"
#include "net/stream.h"

#define MOST_LOCAL 0x4000 /* OSv's own limit */
#define ALWAYS_READY (POLLIN | POLLOUT | POLLRDNORM | POLLWRNORM)

static struct local_file *table[MOST_LOCAL];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int watcher = -1;

long local_add(struct rank *rank, int fd, enum local_kind kind, mode_t type, int flags)
{
    if (fd < 0)
        return -errno;
    if (fd >= MOST_LOCAL) {
        close(fd);
        return -EMFILE;
    }
    struct local_file *file = allocate(sizeof *file);
    *file = (struct local_file){.fd = fd, .kind = kind, .type = type, .owner = rank,
                                .flags = flags & (O_ACCMODE | O_APPEND | O_NONBLOCK)};
    if (kind == LOCAL_SOCKET)
        file->socket = socket_hold(fd);
    pthread_mutex_lock(&lock);
    table[fd] = file;
    pthread_mutex_unlock(&lock);
    return LOCAL_BASE + fd;
}

struct local_file *local_find(int host)
{
    return is_local(host) && host - LOCAL_BASE < MOST_LOCAL ? table[host - LOCAL_BASE] : NULL;
}

void local_share(struct local_file *file)
{
    pthread_mutex_lock(&lock);
    file->sharers++;
    file->owner = NULL;
    pthread_mutex_unlock(&lock);
}

static void wake(struct local_file *file)
{
    if (file->owner)
        connection_wake_pollers(file->owner->connection);
    else
        processes_wake_pollers();
}

void local_wake(int fd)
{
    pthread_mutex_lock(&lock);
    if (table[fd])
        wake(table[fd]);
    pthread_mutex_unlock(&lock);
}

long local_close(int host)
{
    struct local_file *file = local_find(host);
    pthread_mutex_lock(&lock);
    bool is_last = !file->sharers--;
    if (is_last)
        table[file->fd] = NULL;
    pthread_mutex_unlock(&lock);
    if (!is_last)
        return 0;
    if (file->stream)
        stream_close(file->stream);
    if (file->registered)
        epoll_ctl(watcher, EPOLL_CTL_DEL, file->fd, NULL);
    if (file->socket)
        socket_release(file->socket, file->fd, file->listens);
    long result = checked(close(file->fd));
    buffer_free(&file->replies);
    free(file->path);
    free(file);
    return result;
}

static void *watch(void *unused)
{
    for (struct epoll_event events[32];;) {
        int count = epoll_wait(watcher, events, COUNT(events), -1);
        pthread_mutex_lock(&lock);
        for (int i = 0; i < count; i++) {
            struct local_file *file = table[events[i].data.fd];
            if (file) {
                file->armed = 0;
                wake(file);
            }
        }
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

/* Asks for one wake-up. OSv polls the descriptor as it registers it, so no event is missed. */
static void arm(struct local_file *file, short events)
{
    pthread_mutex_lock(&lock);
    if (watcher < 0) {
        if ((watcher = epoll_create1(0)) < 0)
            die("cannot wait for the guest's descriptors: %s", strerror(errno));
        start_thread(watch, NULL, -1);
    }
    bool has_new_events = events & ~file->armed;
    struct epoll_event event = {(file->armed |= events) | EPOLLONESHOT, {.fd = file->fd}};
    pthread_mutex_unlock(&lock);
    if (has_new_events)
        epoll_ctl(watcher, file->registered ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, file->fd, &event);
    file->registered = true;
}

short local_events(struct task *task, struct local_file *file, short events)
{
    if (!file->owner && !file->sharers)
        file->owner = task->rank;
    if (file->kind == LOCAL_FILE)
        return ALWAYS_READY;
    if (file->kind == LOCAL_NETLINK)
        return file->replies.size ? ALWAYS_READY : POLLOUT | POLLWRNORM;
    struct pollfd entry = {.fd = file->fd};
    entry.events = (events & (POLLIN | POLLRDNORM) ? POLLIN : 0) | (events & POLLPRI) |
                   (events & (POLLOUT | POLLWRNORM) ? POLLOUT : 0) | POLLHUP | POLLERR;
    bool is_carried = false;
    if (file->stream)
        entry.revents = stream_events(file->stream, entry.events | (events & POLLRDHUP), task->polling, &is_carried);
    if (!file->socket)
        poll(&entry, 1, 0);
    else if (!is_carried)
        entry.revents |= socket_poll(file->socket, entry.events);
    if (!entry.revents && task->polling && !is_carried)
        arm(file, entry.events);
    return entry.revents | (entry.revents & POLLIN ? POLLRDNORM : 0) |
           (entry.revents & POLLOUT ? POLLWRNORM : 0);
}

struct awaited {
    struct local_file *file;
    short events;
};

static long has_events(struct task *task, void *state)
{
    const struct awaited *awaited = state;
    return local_events(task, awaited->file, awaited->events) != 0;
}

long local_await(struct task *task, struct local_file *file, short events, int64_t deadline)
{
    long ready = poll_until(task, has_events, &(struct awaited){file, events}, deadline);
    return ready > 0 ? 0 : !ready ? -EAGAIN : deadline == NEVER ? -ERESTART_IF_ASKED : -EINTR;
}
