/* OSv's poll and select know only OSv's descriptors. These work on a rank's own. MPI polls in a
 * tight loop, so the rank proxy reports changes as they happen, and a poll never asks the host. */
#include <poll.h>
#include <sys/select.h>

#include "fs/local/local.h"
#include "mm/mm.h"

#define MOST_POLLED (1 << 20)
#define WATCHABLE (POLLIN | POLLPRI | POLLOUT | POLLRDNORM | POLLWRNORM | POLLRDHUP | READY_EDGE)

struct poll_set {
    struct pollfd *entries;
    size_t count;
};

bool poll_watch(struct task *task, struct file *file, short events)
{
    events = (events & WATCHABLE) | POLLERR | file->watched;
    if (file->kind != FILE_HOST || !file_can_wait(file) || is_local(file->host) ||
        events == file->watched)
        return false;
    file->references++;
    HOST(task, CALL_WATCH, VALUE(file->host), VALUE(events));
    file->watched |= events;
    file_drop(task, file);
    return true;
}

short poll_events(struct task *task, struct file *file, short events)
{
    short ready = POLLIN | POLLOUT | POLLRDNORM | POLLWRNORM;
    if (file->kind == FILE_EVENTFD)
        ready = (file->counter->value ? POLLIN : 0) | (file->counter->value < UINT64_MAX - 1 ? POLLOUT : 0);
    else if (file->kind == FILE_EPOLL)
        ready = epoll_ready(task, file) ? POLLIN : 0;
    else if (file->kind == FILE_OBJECT)
        ready = file->operations->events ? file->operations->events(task, file) : ready;
    else if (is_local(file->host))
        ready = local_events(task, local_find(file->host), events);
    else if (file_can_wait(file))
        ready = file->watched ? connection_events(task->rank->connection, file->host, NULL) : 0;
    return ready & (events | POLLERR | POLLHUP);
}

long poll_until(struct task *task, long (*scan)(struct task *, void *), void *state, int64_t deadline)
{
    if (!deadline) /* the call's own mask may have let a signal in */
        return scan(task, state) ?: task->restore_mask && task_interrupted(task) ? -ERESTART_IF_UNHANDLED : 0;
    long result;
    deadline = task_deadline(task, deadline);
    connection_add_poller(task);
    task->polling = true;
    for (bool in_time = true; !(result = scan(task, state)) && in_time;) {
        if (task_interrupted(task)) {
            result = -ERESTART_IF_UNHANDLED;
            break;
        }
        in_time = task_sleep(task, deadline);
    }
    task->polling = false;
    connection_remove_poller(task);
    return result;
}

int64_t poll_deadline(int milliseconds)
{
    return milliseconds < 0 ? NEVER : milliseconds ? clock_now() + milliseconds * 1000000L : 0;
}

static long scan_set(struct task *task, void *state)
{
    const struct poll_set *set = state;
    struct pollfd *entry, *end = set->entries + set->count;
    struct file *file;
    long ready = 0;
    /* poll_watch may sleep and so consume a wake-up. Events are therefore read only afterwards. */
    for (entry = set->entries; entry < end; entry++)
        if ((file = file_peek(task->rank, entry->fd)))
            poll_watch(task, file, entry->events);
    for (entry = set->entries; entry < end; entry++) {
        file = file_peek(task->rank, entry->fd);
        entry->revents = file ? poll_events(task, file, entry->events) : entry->fd < 0 ? 0 : POLLNVAL;
        ready += entry->revents != 0;
    }
    return ready;
}

static long poll_list(struct task *task, uint64_t address, uint64_t count, int64_t deadline)
{
    if (count > MOST_POLLED)
        return -EINVAL;
    size_t size = count * sizeof(struct pollfd);
    struct poll_set set = {resize(NULL, size), count};
    long result = copy_in(task, set.entries, address, size) ?: poll_until(task, scan_set, &set, deadline);
    if (result >= 0)
        result = copy_out(task, address, set.entries, size) ?: result;
    free(set.entries);
    return result;
}

long syscall_poll(struct task *task, const uint64_t *arg)
{
    return poll_list(task, arg[0], arg[1], poll_deadline(arg[2]));
}

long syscall_ppoll(struct task *task, const uint64_t *arg)
{
    int64_t deadline;
    if (arg[3] && arg[4] != sizeof(uint64_t))
        return -EINVAL;
    return clock_deadline(task, arg[2], CLOCK_MONOTONIC, false, &deadline)
               ?: signal_mask_for_call(task, arg[3]) ?: poll_list(task, arg[0], arg[1], deadline);
}

static long select_sets(struct task *task, const uint64_t *arg, int64_t deadline)
{
    static const short asks[] = {POLLIN, POLLOUT, POLLPRI};
    static const short counts[] = {POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI};
    if ((int)arg[0] < 0)
        return -EINVAL;
    size_t limit = LESSER((unsigned)arg[0], MOST_POLLED), size = ROUND_UP(limit, 64UL) / 8;
    uint8_t *bits = allocate(3 * size);
    struct poll_set set = {allocate(limit * sizeof(struct pollfd)), 0};
    long result = 0;
    for (int i = 0; i < 3; i++)
        result = result ?: arg[1 + i] ? copy_in(task, bits + i * size, arg[1 + i], size) : 0;
    for (size_t fd = 0; fd < limit; fd++) {
        short events = 0;
        for (int i = 0; i < 3; i++)
            events |= bits[i * size + fd / 8] >> fd % 8 & 1 ? asks[i] : 0;
        if (events)
            set.entries[set.count++] = (struct pollfd){.fd = fd, .events = events};
        if (events && !file_peek(task->rank, fd))
            result = -EBADF;
    }
    if (!result && (result = poll_until(task, scan_set, &set, deadline)) >= 0) {
        memset(bits, 0, 3 * size);
        result = 0;
        for (struct pollfd *entry = set.entries; entry < set.entries + set.count; entry++)
            for (int i = 0; i < 3; i++)
                if (entry->events & asks[i] && entry->revents & counts[i])
                    bits[i * size + entry->fd / 8] |= 1 << entry->fd % 8, result++;
        for (int i = 0; i < 3; i++)
            if (arg[1 + i] && copy_out(task, arg[1 + i], bits + i * size, size))
                result = -EFAULT;
    }
    free(set.entries);
    free(bits);
    return result;
}

/* Both kinds of timeout are two longs, and both are left holding the time that remains. */
static long select_timed(struct task *task, const uint64_t *arg, long unit)
{
    long time[2];
    if (!arg[4])
        return select_sets(task, arg, NEVER);
    if (copy_in(task, time, arg[4], sizeof time))
        return -EFAULT;
    if (time[0] < 0 || time[1] < 0 || (unit == 1 && time[1] >= BILLION))
        return -EINVAL;
    int64_t wait = LESSER(time[0], INT_MAX) * BILLION + LESSER(time[1], INT_MAX) * unit;
    int64_t deadline = wait ? clock_now() + wait : 0;
    long result = select_sets(task, arg, deadline);
    wait = wait ? deadline - clock_now() : 0;
    wait = GREATER(wait, 0);
    copy_out(task, arg[4], (long[]){wait / BILLION, wait % BILLION / unit}, sizeof time);
    return result;
}

long syscall_select(struct task *task, const uint64_t *arg)
{
    return select_timed(task, arg, 1000);
}

long syscall_pselect6(struct task *task, const uint64_t *arg)
{
    struct { uint64_t address, size; } mask = {0};
    if (arg[5] && copy_in(task, &mask, arg[5], sizeof mask))
        return -EFAULT;
    if (mask.address && mask.size != sizeof(uint64_t))
        return -EINVAL;
    return signal_mask_for_call(task, mask.address) ?: select_timed(task, arg, 1);
}
