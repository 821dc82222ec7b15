/* What all ports have in common: being served by one thread at a time, and frames that wait. */
#include <arpa/inet.h>
#include <sys/epoll.h>

#include "switch.h"

#define LARGEST_BACKLOG (16 << 20) /* of one port. Past it, frames are dropped */
#define ALL_BACKLOGS (256 << 20)

struct waiting {
    struct waiting *next;
    size_t size, done;
    char data[];
};

pthread_rwlock_t topology = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
struct port *ports;
int epoll_fd;
static struct port **by_descriptor;
static int descriptor_count;
static atomic_size_t all_waiting;

void *port_create(const struct port_kind *kind, size_t size, struct guest *guest)
{
    struct port *port = allocate(size);
    *port = (struct port){.kind = kind, .next = ports, .guest = guest,
                          .receiving = PTHREAD_MUTEX_INITIALIZER, .sending = PTHREAD_MUTEX_INITIALIZER};
    return ports = port;
}

void port_destroy(struct port *port)
{
    struct port **place = &ports;
    while (*place != port)
        place = &(*place)->next;
    *place = port->next;
    backlog_drain(&port->backlog, NULL);
    if (port->kind->release)
        port->kind->release(port);
    free(port);
}

void port_watch(struct port *port, int fd)
{
    if (fd >= descriptor_count) {
        struct port **larger = allocate(2 * (fd + 1) * sizeof *larger);
        for (int i = 0; i < descriptor_count; i++)
            larger[i] = by_descriptor[i];
        free(by_descriptor);
        by_descriptor = larger;
        descriptor_count = 2 * (fd + 1);
    }
    by_descriptor[fd] = port;
    if (epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN | EPOLLRDHUP, {.fd = fd}}))
        die("cannot watch a port: %s", strerror(errno));
}

void port_ask_for_room(int fd, bool wanted)
{
    epoll_ctl(epoll_fd, EPOLL_CTL_MOD, fd, &(struct epoll_event){EPOLLIN | (wanted ? EPOLLOUT : 0), {.fd = fd}});
}

void port_unwatch(int fd)
{
    epoll_ctl(epoll_fd, EPOLL_CTL_DEL, fd, NULL);
    by_descriptor[fd] = NULL;
}

struct port *port_of(int fd)
{
    return by_descriptor[fd];
}

/* If the agent cannot be told now, FD stays watched, and so this is called again. */
void port_break(struct port *port, int fd)
{
    port->broken = true;
    if (port->guest || tell_agent(TRUNK_LOST, port->trunk))
        epoll_ctl(epoll_fd, EPOLL_CTL_DEL, fd, NULL);
}

static void as_parts(struct frame *frame, struct iovec parts[2])
{
    frame->head.length = htonl(frame->head_size + frame->body_size);
    parts[0] = (struct iovec){&frame->head.length, LENGTH_BYTES + frame->head_size};
    parts[1] = (struct iovec){(void *)frame->body, frame->body_size};
}

/* A frame of which some has been written is never dropped, or the stream would lose its place. */
static void keep(struct backlog *backlog, const struct iovec parts[2], size_t done)
{
    size_t size = parts[0].iov_len + parts[1].iov_len;
    if (!done && (backlog->bytes > LARGEST_BACKLOG || all_waiting > ALL_BACKLOGS)) {
        counters->dropped_frames++;
        return;
    }
    struct waiting *waiting = malloc(sizeof *waiting + size);
    if (!waiting)
        die("out of memory");
    *waiting = (struct waiting){NULL, size, done};
    memcpy(waiting->data, parts[0].iov_base, parts[0].iov_len);
    if (parts[1].iov_len)
        memcpy(waiting->data + parts[0].iov_len, parts[1].iov_base, parts[1].iov_len);
    *(backlog->first ? &backlog->last->next : &backlog->first) = waiting;
    backlog->last = waiting;
    backlog->bytes += sizeof *waiting + size;
    all_waiting += sizeof *waiting + size;
}

static void remove_first(struct backlog *backlog)
{
    struct waiting *first = backlog->first;
    backlog->first = first->next;
    backlog->bytes -= sizeof *first + first->size;
    all_waiting -= sizeof *first + first->size;
    free(first);
}

void backlog_keep(struct backlog *backlog, struct frame *frame)
{
    struct iovec parts[2];
    as_parts(frame, parts);
    keep(backlog, parts, 0);
}

static bool write_backlog(struct port *port)
{
    bool progressed = false;
    for (struct waiting *first; (first = port->backlog.first); remove_first(&port->backlog)) {
        size_t taken = port->kind->write(port, (struct iovec[2]){{first->data + first->done, first->size - first->done}});
        progressed |= taken > 0;
        if ((first->done += taken) < first->size)
            break;
    }
    return progressed;
}

/* With the sending lock. Room may have come just before it was asked for, hence the second try. */
static bool flush(struct port *port)
{
    bool progressed = write_backlog(port), was_waiting = port->has_backlog;
    if (port->backlog.first) {
        port->has_backlog = was_waiting = true;
        port->kind->await_room(port, true);
        progressed |= write_backlog(port);
    }
    if (!port->backlog.first && was_waiting) {
        port->has_backlog = false;
        port->kind->await_room(port, false);
    }
    return progressed;
}

static void send_parts(struct port *port, const struct iovec parts[2])
{
    if (port->broken)
        return;
    pthread_mutex_lock(&port->sending);
    bool is_first = !port->backlog.first;
    size_t done = is_first ? port->kind->write(port, parts) : 0;
    if (done < parts[0].iov_len + parts[1].iov_len) {
        keep(&port->backlog, parts, done);
        if (is_first)
            flush(port);
    }
    pthread_mutex_unlock(&port->sending);
}

void port_send(struct port *port, struct frame *frame)
{
    struct iovec parts[2];
    as_parts(frame, parts);
    send_parts(port, parts);
}

void backlog_drain(struct backlog *backlog, struct port *to)
{
    for (; backlog->first; remove_first(backlog))
        if (to)
            send_parts(to, (struct iovec[2]){{backlog->first->data, backlog->first->size}});
}

bool port_serve(struct port *port)
{
    if (pthread_mutex_trylock(&port->receiving))
        return false;
    bool worked = port->kind->receive(port);
    pthread_mutex_unlock(&port->receiving);
    if (port->has_backlog && !port->broken) {
        pthread_mutex_lock(&port->sending);
        worked |= flush(port);
        pthread_mutex_unlock(&port->sending);
    }
    return worked;
}
