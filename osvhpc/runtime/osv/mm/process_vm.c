/* OSv lacks process_vm_readv, with which MPI moves large messages in one copy.
 * Here it copies from one process's pages straight to the other's. */
#include <limits.h>
#include <sys/uio.h>

#include "mm/mm.h"

#define LARGEST_PART (4UL << 20) /* no thread of either rank waits longer to unmap than this takes */
#define MOST_RUNS 128

/* One rank's end of a copy. */
struct side {
    struct rank *rank;
    struct iovec *vector, *end;
    int access;
};

/* The newer rank's lock comes first. Trying the second and backing off would not do: OSv hands a
 * mutex straight to its next waiter, so a ring of ranks could keep each other backing off for ever. */
static void lock_both(struct rank *one, struct rank *other)
{
    struct rank *newer = one->serial > other->serial ? one : other, *older = newer == one ? other : one;
    pthread_mutex_lock(&newer->lock);
    if (older != newer)
        pthread_mutex_lock(&older->lock);
}

/* Bytes that are contiguous for the runtime on both sides. */
struct run {
    void *to, *from;
    size_t size;
};

static char *present(const struct side *side, size_t skip, size_t *size)
{
    uint64_t address = (uint64_t)side->vector->iov_base + skip;
    return side->rank->page_table ? memory_present(side->rank, address, size, side->access) : NULL;
}

static int list_runs(const struct side *to, const struct side *from, size_t size, struct run runs[MOST_RUNS])
{
    int count = 0;
    for (size_t done = 0, part; done < size && count < MOST_RUNS; done += part) {
        part = size - done;
        char *target = present(to, done, &part), *source = present(from, done, &part);
        if (!target || !source)
            break;
        runs[count++] = (struct run){target, source, part};
    }
    return count;
}

/* True if at least the first page is there. */
static bool bring_in(const struct side *side, size_t size)
{
    struct rank *rank = side->rank;
    size_t done = 0;
    pthread_mutex_lock(&rank->lock);
    for (size_t part; done < size && !rank->ending && rank->page_table; done += part) {
        part = size - done;
        if (!memory_span(rank, (uint64_t)side->vector->iov_base + done, &part, side->access))
            break;
    }
    bool ending = rank->ending;
    pthread_mutex_unlock(&rank->lock);
    return done || ending;
}

/* Holding the ranks' locks for the copy would keep ranks from copying at the same time. So the pages
 * are listed under the locks, and pinned: see regions_await_unpinned. Gives the number of runs. */
static long pin(const struct side *to, const struct side *from, size_t size, struct run runs[MOST_RUNS])
{
    do {
        lock_both(to->rank, from->rank);
        bool gone = to->rank->ending || from->rank->ending;
        int count = gone ? 0 : list_runs(to, from, size, runs);
        to->rank->memory_pins += count > 0;
        from->rank->memory_pins += count > 0;
        pthread_mutex_unlock(&to->rank->lock);
        if (to->rank != from->rank)
            pthread_mutex_unlock(&from->rank->lock);
        if (gone || count)
            return gone ? -ESRCH : count;
    } while (bring_in(to, size) && bring_in(from, size));
    return -EFAULT;
}

/* False at the end of the vector. */
static bool advance(struct side *side, size_t size)
{
    if (size)
        *side->vector = (struct iovec){(char *)side->vector->iov_base + size, side->vector->iov_len - size};
    while (side->vector < side->end && !side->vector->iov_len)
        side->vector++;
    return side->vector < side->end;
}

static long copy(struct side to, struct side from)
{
    long total = 0;
    for (size_t size = 0; advance(&to, size) && advance(&from, size); total += size) {
        struct run runs[MOST_RUNS];
        long count = pin(&to, &from, LESSER(LESSER(to.vector->iov_len, from.vector->iov_len), LARGEST_PART), runs);
        if (count < 0)
            return total ?: count;
        size = 0;
        for (struct run *run = runs; run < runs + count; size += run++->size)
            memcpy(run->to, run->from, run->size);
        to.rank->memory_pins--;
        from.rank->memory_pins--;
    }
    return total;
}

static long transfer(struct task *task, const uint64_t *arg, bool writing)
{
    struct iovec local[IOV_MAX], remote[IOV_MAX];
    if (arg[2] > IOV_MAX || arg[4] > IOV_MAX || arg[5])
        return -EINVAL;
    if (copy_in(task, local, arg[1], arg[2] * sizeof *local) ||
        copy_in(task, remote, arg[3], arg[4] * sizeof *remote))
        return -EFAULT;
    struct rank *peer = rank_find(arg[0]);
    if (!peer)
        return -ESRCH;
    struct side ours = {task->rank, local, local + arg[2], writing ? PROT_READ : PROT_WRITE};
    struct side theirs = {peer, remote, remote + arg[4], writing ? PROT_WRITE : PROT_READ};

    pthread_mutex_unlock(&task->rank->lock);
    long result = writing ? copy(theirs, ours) : copy(ours, theirs);
    pthread_mutex_lock(&task->rank->lock);
    rank_put(peer);
    return result;
}

long syscall_process_vm_readv(struct task *task, const uint64_t *arg)
{
    return transfer(task, arg, false);
}

long syscall_process_vm_writev(struct task *task, const uint64_t *arg)
{
    return transfer(task, arg, true);
}
