/* OSv lacks process_vm_readv, with which MPI moves large messages in one copy.
 * Ranks share an address space, so here it is a checked memcpy. */
#include <limits.h>
#include <sys/uio.h>

#include "mm/mm.h"

pthread_rwlock_t foreign_memory_lock = PTHREAD_RWLOCK_INITIALIZER;

#define LARGEST_PART (4UL << 20) /* no thread of either rank waits longer to unmap than this takes */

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

static bool is_present(const struct side *side, size_t size)
{
    uint64_t start = (uint64_t)side->vector->iov_base;
    return region_allows(side->rank, start, size, side->access) &&
           memory_first_absent(side->rank, start, start + size, side->access) == start + size;
}

static bool bring_in(const struct side *side, size_t size)
{
    pthread_mutex_lock(&side->rank->lock);
    bool owns = side->rank->ending || rank_owns(side->rank, (uint64_t)side->vector->iov_base, size, side->access);
    pthread_mutex_unlock(&side->rank->lock);
    return owns;
}

/* Holding the ranks' locks for the copy would keep ranks from copying at the same time. So both
 * ranges are checked under the locks, and pinned: see regions_await_unpinned. */
static long pin(const struct side *to, const struct side *from, size_t size)
{
    do {
        lock_both(to->rank, from->rank);
        bool gone = to->rank->ending || from->rank->ending;
        bool ready = !gone && is_present(to, size) && is_present(from, size);
        to->rank->memory_pins += ready;
        from->rank->memory_pins += ready;
        pthread_mutex_unlock(&to->rank->lock);
        if (to->rank != from->rank)
            pthread_mutex_unlock(&from->rank->lock);
        if (gone || ready)
            return gone ? -ESRCH : 0;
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
        size = LESSER(LESSER(to.vector->iov_len, from.vector->iov_len), LARGEST_PART);
        long error = pin(&to, &from, size);
        if (error)
            return total ?: error;
        memcpy(to.vector->iov_base, from.vector->iov_base, size);
        to.rank->memory_pins--;
        from.rank->memory_pins--;
    }
    return total;
}

static long transfer(struct task *task, const uint64_t *arg, bool writing)
{
    struct iovec local[IOV_MAX], remote[IOV_MAX];
    struct rank *peer = rank_find(arg[0]);
    if (arg[2] > IOV_MAX || arg[4] > IOV_MAX || arg[5])
        return -EINVAL;
    if (!peer)
        return -ESRCH;
    if (copy_in(task, local, arg[1], arg[2] * sizeof *local) ||
        copy_in(task, remote, arg[3], arg[4] * sizeof *remote))
        return -EFAULT;
    struct side ours = {task->rank, local, local + arg[2], writing ? PROT_READ : PROT_WRITE};
    struct side theirs = {peer, remote, remote + arg[4], writing ? PROT_WRITE : PROT_READ};

    pthread_mutex_unlock(&task->rank->lock);
    pthread_rwlock_rdlock(&foreign_memory_lock);
    long result = writing ? copy(theirs, ours) : copy(ours, theirs);
    pthread_rwlock_unlock(&foreign_memory_lock);
    pthread_mutex_lock(&task->rank->lock);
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
