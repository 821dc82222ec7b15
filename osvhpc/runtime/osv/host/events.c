/* What a proxy reports unasked: its signals, and the readiness of the descriptors that the rank watches.
 * Keeping that here lets poll be answered in the guest. */
#include <sys/signalfd.h>

#include "host/line.h"

struct readiness {
    short events;
    unsigned edges;
};

static void wake_pollers(struct connection *connection)
{
    for (struct task *task = connection->pollers; task; task = task->next_poller)
        task_wake(task);
}

void connection_note_ready(struct connection *connection, size_t host, short events)
{
    if (host >= connection->ready_count) {
        size_t count = 2 * host + 16;
        connection->ready = resize(connection->ready, count * sizeof *connection->ready);
        memset(connection->ready + connection->ready_count, 0,
               (count - connection->ready_count) * sizeof *connection->ready);
        connection->ready_count = count;
    }
    connection->ready[host] = (struct readiness){events & ~READY_EDGE, connection->ready[host].edges + !!(events & READY_EDGE)};
    wake_pollers(connection);
}

bool connection_take_signal(struct connection *connection, siginfo_t *info)
{
    struct signalfd_siginfo from;
    if (!__atomic_load_n(&connection->signals.size, __ATOMIC_RELAXED)) /* every system call asks */
        return false;
    pthread_mutex_lock(&connection->lock);
    bool found = connection->signals.size >= sizeof from;
    if (found) {
        memcpy(&from, connection->signals.data, sizeof from);
        buffer_drop(&connection->signals, sizeof from);
        *info = (siginfo_t){.si_signo = from.ssi_signo, .si_code = from.ssi_code};
        info->si_pid = from.ssi_pid;
        info->si_uid = from.ssi_uid;
        if (from.ssi_signo == SIGCHLD && from.ssi_code > 0)
            info->si_status = from.ssi_status;
        else if (from.ssi_band)
            info->si_band = from.ssi_band, info->si_fd = from.ssi_fd;
        else
            info->si_ptr = (void *)from.ssi_ptr;
    }
    pthread_mutex_unlock(&connection->lock);
    return found;
}

short connection_events(struct connection *connection, int host, unsigned *edges)
{
    struct readiness ready = {0};
    pthread_mutex_lock(&connection->lock);
    if ((size_t)host < connection->ready_count)
        ready = connection->ready[host];
    pthread_mutex_unlock(&connection->lock);
    if (edges)
        *edges = ready.edges;
    return ready.events;
}

void connection_add_poller(struct task *task)
{
    struct connection *connection = task->rank->connection;
    pthread_mutex_lock(&connection->lock);
    task->next_poller = connection->pollers;
    connection->pollers = task;
    pthread_mutex_unlock(&connection->lock);
}

void connection_remove_poller(struct task *task)
{
    struct connection *connection = task->rank->connection;
    pthread_mutex_lock(&connection->lock);
    struct task **place = &connection->pollers;
    while (*place != task)
        place = &(*place)->next_poller;
    *place = task->next_poller;
    pthread_mutex_unlock(&connection->lock);
}

void connection_wake_pollers(struct connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    wake_pollers(connection);
    pthread_mutex_unlock(&connection->lock);
}
