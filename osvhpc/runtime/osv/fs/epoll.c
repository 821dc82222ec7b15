/* OSv's epoll knows only OSv's descriptors. This one works on a rank's own. */
#include <sys/epoll.h>

#include "fs/local/local.h"
#include "mm/mm.h"

#define MOST_EVENTS 256
#define LONGEST_CHAIN 5 /* of epolls inside one another, as on Linux */
#define WITH_EXCLUSIVE (EPOLLIN | EPOLLOUT | EPOLLERR | EPOLLHUP | EPOLLWAKEUP | EPOLLET | EPOLLEXCLUSIVE)

struct interest {
    struct interest *next;
    int fd;
    struct file *file; /* not held: closing the file ends the interest */
    struct epoll_event event;
    bool disabled, reported;
    unsigned changes; /* when last reported */
};

struct ready_list {
    struct file *epoll;
    int limit;
    struct epoll_event events[MOST_EVENTS];
};

/* A number that grows with each edge. OSv does not tell of those, so for its own sockets and pipes, and
 * for an epoll, each use counts as one. */
static unsigned changes_of(struct task *task, const struct interest *interest)
{
    struct file *file = interest->file;
    uint32_t events = interest->event.events;
    unsigned changes;
    if (file->kind == FILE_EVENTFD)
        return (events & EPOLLIN ? file->counter->writes : 0) + (events & EPOLLOUT ? file->counter->reads : 0);
    if (file->kind == FILE_HOST && !is_local(file->host))
        return connection_events(task->rank->connection, file->host, &changes), changes;
    if (file->kind == FILE_OBJECT && file->operations->events) /* another process may have changed it */
        file->operations->events(task, file);
    return file->changes;
}

static void watch(struct task *task, struct file *file, uint32_t events)
{
    poll_watch(task, file, (events & ~READY_EDGE) | (events & EPOLLET ? READY_EDGE : 0));
}

static uint32_t pending(struct task *task, struct interest *interest)
{
    if (interest->disabled || (interest->event.events & EPOLLET && interest->reported &&
                               interest->changes == changes_of(task, interest)))
        return 0;
    return (uint16_t)poll_events(task, interest->file, interest->event.events);
}

bool epoll_ready(struct task *task, struct file *epoll)
{
    struct interest *interest = epoll->interests;
    while (interest && !pending(task, interest))
        interest = interest->next;
    return interest;
}

static void remove_interests(struct file *epoll, struct file *file, int fd)
{
    for (struct interest **slot = &epoll->interests, *interest; (interest = *slot);) {
        if ((!file || interest->file == file) && (fd < 0 || interest->fd == fd)) {
            *slot = interest->next;
            free(interest);
        } else {
            slot = &interest->next;
        }
    }
}

void epoll_forget(struct rank *rank, struct file *file)
{
    for (struct file **slot = &rank->epolls, *epoll; (epoll = *slot);) {
        remove_interests(epoll, epoll == file ? NULL : file, -1);
        if (epoll == file)
            *slot = epoll->next_epoll;
        else
            slot = &epoll->next_epoll;
    }
}

/* On Linux the two would share each list. Here a later change is one process's own. */
void epolls_inherit(struct rank *child, struct rank *parent)
{
    for (struct file *epoll = parent->epolls; epoll; epoll = epoll->next_epoll) {
        if (!epoll->copy)
            continue;
        epoll->copy->next_epoll = child->epolls;
        child->epolls = epoll->copy;
        struct interest **end = &epoll->copy->interests;
        for (struct interest *interest = epoll->interests; interest; interest = interest->next) {
            if (!interest->file->copy)
                continue;
            *end = allocate(sizeof **end);
            **end = (struct interest){.fd = interest->fd, .file = interest->file->copy, .event = interest->event,
                                      .disabled = interest->disabled};
            end = &(*end)->next;
        }
    }
}

void epolls_watch(struct task *task)
{
    for (struct file *epoll = task->rank->epolls; epoll; epoll = epoll->next_epoll)
        for (struct interest *interest = epoll->interests; interest; interest = interest->next)
            watch(task, interest->file, interest->event.events);
}

long syscall_epoll_create1(struct task *task, const uint64_t *arg)
{
    if ((int)arg[0] & ~EPOLL_CLOEXEC)
        return -EINVAL;
    struct file *epoll = file_create(FILE_EPOLL, O_RDWR);
    epoll->next_epoll = task->rank->epolls;
    task->rank->epolls = epoll;
    return descriptor_add(task, epoll, 0, arg[0] & EPOLL_CLOEXEC);
}

long syscall_epoll_create(struct task *task, const uint64_t *arg)
{
    return (int)arg[0] > 0 ? syscall_epoll_create1(task, (uint64_t[]){0}) : -EINVAL;
}

/* Whether a chain of more than MOST epolls starts at FILE. A ring is an endless chain. */
static bool nests_deeper(const struct file *file, int most)
{
    if (file->kind != FILE_EPOLL)
        return false;
    const struct interest *interest = file->interests;
    while (most && interest && !nests_deeper(interest->file, most - 1))
        interest = interest->next;
    return !most || interest;
}

static bool any_nests_too_deep(const struct rank *rank)
{
    const struct file *epoll = rank->epolls;
    while (epoll && !nests_deeper(epoll, LONGEST_CHAIN))
        epoll = epoll->next_epoll;
    return epoll;
}

/* /dev/null, /dev/zero, /dev/full and /dev/urandom. Event loops find out so that they cannot watch one. */
static bool is_always_ready(const struct stat *status)
{
    unsigned device = S_ISCHR(status->st_mode) ? status->st_rdev : 0;
    return device == 0x103 || device == 0x105 || device == 0x107 || device == 0x109;
}

long syscall_epoll_ctl(struct task *task, const uint64_t *arg)
{
    struct file *epoll = file_get(task, arg[0]), *file = file_get(task, arg[2]);
    int operation = arg[1], fd = arg[2];
    struct epoll_event event;
    if (!epoll || !file || file->flags & O_PATH)
        return -EBADF;
    if (epoll->kind != FILE_EPOLL || epoll == file ||
        (operation != EPOLL_CTL_ADD && operation != EPOLL_CTL_MOD && operation != EPOLL_CTL_DEL))
        return -EINVAL;
    if (file->kind == FILE_HOST && (!file_can_wait(file) || is_always_ready(&file->status)))
        return -EPERM;
    if (operation != EPOLL_CTL_DEL) {
        if (copy_in(task, &event, arg[3], sizeof event))
            return -EFAULT;
        if (event.events & EPOLLEXCLUSIVE &&
            (operation == EPOLL_CTL_MOD || file->kind == FILE_EPOLL || event.events & ~WITH_EXCLUSIVE))
            return -EINVAL;
        /* Every waiter is woken. Linux allows that, but gives an edge to only one. */
        if (event.events & EPOLLEXCLUSIVE && event.events & EPOLLET)
            return rank_refuse(task->rank, "epoll_ctl with both EPOLLEXCLUSIVE and EPOLLET");
        watch(task, file, event.events);
    }
    struct interest *interest = epoll->interests;
    while (interest && (interest->file != file || interest->fd != fd))
        interest = interest->next;
    if (!interest != (operation == EPOLL_CTL_ADD))
        return interest ? -EEXIST : -ENOENT;
    if (operation == EPOLL_CTL_MOD && interest->event.events & EPOLLEXCLUSIVE)
        return -EINVAL;
    remove_interests(epoll, file, fd);
    if (operation != EPOLL_CTL_DEL) {
        interest = allocate(sizeof *interest);
        *interest = (struct interest){.next = epoll->interests, .fd = fd, .file = file, .event = event};
        epoll->interests = interest;
        if (file->kind == FILE_EPOLL && any_nests_too_deep(task->rank)) {
            remove_interests(epoll, file, fd);
            return -ELOOP;
        }
        connection_wake_pollers(task->rank->connection);
    }
    return 0;
}

static long scan_interests(struct task *task, void *state)
{
    struct ready_list *ready_list = state;
    struct interest **slot = &ready_list->epoll->interests, *interest;
    int count = 0;
    for (; (interest = *slot) && count < ready_list->limit; slot = &interest->next) {
        unsigned changes = changes_of(task, interest);
        uint32_t events = pending(task, interest);
        if (!events)
            continue;
        ready_list->events[count++] = (struct epoll_event){events, interest->event.data};
        interest->reported = true;
        interest->changes = changes;
        interest->disabled = interest->event.events & EPOLLONESHOT;
    }
    if (interest) { /* those that did not fit come first next time */
        struct interest *first = ready_list->epoll->interests;
        ready_list->epoll->interests = interest;
        *slot = NULL;
        while (interest->next)
            interest = interest->next;
        interest->next = first;
    }
    return count;
}

static long await_events(struct task *task, const uint64_t *arg, int64_t deadline)
{
    struct ready_list ready_list;
    if (!(ready_list.epoll = file_get(task, arg[0])))
        return -EBADF;
    if (ready_list.epoll->kind != FILE_EPOLL || (ready_list.limit = LESSER((int)arg[2], MOST_EVENTS)) <= 0)
        return -EINVAL;
    ready_list.epoll->changes++;
    long count = poll_until(task, scan_interests, &ready_list, deadline);
    return count <= 0 ? count : copy_out(task, arg[1], ready_list.events, count * sizeof *ready_list.events) ?: count;
}

static long await_with_mask(struct task *task, const uint64_t *arg, int64_t deadline)
{
    if (arg[4] && arg[5] != sizeof(uint64_t))
        return -EINVAL;
    /* With no time to wait, Linux lets no signal in. */
    return signal_mask_for_call(task, deadline ? arg[4] : 0) ?: await_events(task, arg, deadline);
}

long syscall_epoll_wait(struct task *task, const uint64_t *arg)
{
    return await_events(task, arg, poll_deadline(arg[3]));
}

long syscall_epoll_pwait(struct task *task, const uint64_t *arg)
{
    return await_with_mask(task, arg, poll_deadline(arg[3]));
}

long syscall_epoll_pwait2(struct task *task, const uint64_t *arg)
{
    int64_t deadline;
    return clock_deadline(task, arg[3], CLOCK_MONOTONIC, false, &deadline) ?: await_with_mask(task, arg, deadline);
}
