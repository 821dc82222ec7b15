/* OSv's futex knows a few operations and no signals. This one serves all that glibc's locks use,
 * also between ranks that map the same file at different addresses. */
#include <linux/futex.h>

#include "mm/mm.h"

#define BUCKETS 64
#define NODE_SHM_NANOSECONDS 1000000

struct key {
    const void *space; /* a process, a shared file, or NULL for other shared memory */
    uint64_t offset;
};

struct waiter {
    struct waiter *next;
    struct task *task;
    struct key key;
    uint32_t bits;
    bool woken;
};

static struct bucket {
    pthread_mutex_t lock;
    struct waiter *waiters;
} buckets[BUCKETS];

/* WORD is good until the task sleeps. */
static struct bucket *locate(struct task *task, uint64_t address, struct key *key, atomic_uint **word)
{
    struct rank *rank = task->rank;
    WITH_OWNER_OF_MEMORY(rank);
    if (address % 4 || !(*word = memory_span(rank, address, &(size_t){4}, PROT_READ)))
        return NULL;
    struct region *region = region_at(rank, address);
    if (region_cache(region))
        *key = (struct key){region_cache(region), region->offset + address - region->start};
    else
        *key = region->shared ? (struct key){NULL, (uint64_t)*word} : (struct key){rank, address};
    return &buckets[(key->offset * 0x9e3779b97f4a7c15) >> 58];
}

long futex_wake(struct task *task, uint64_t address, int count, uint32_t bits)
{
    struct key key;
    atomic_uint *word;
    struct bucket *bucket = locate(task, address, &key, &word);
    long woken = 0;
    if (!bucket)
        return -EFAULT;
    pthread_mutex_lock(&bucket->lock);
    for (struct waiter *waiter = bucket->waiters; waiter && woken < count; waiter = waiter->next) {
        if (waiter->woken || !(waiter->bits & bits) || memcmp(&waiter->key, &key, sizeof key))
            continue;
        waiter->woken = true;
        task_wake(waiter->task);
        woken++;
    }
    pthread_mutex_unlock(&bucket->lock);
    return woken;
}

static long wait(struct task *task, uint64_t address, uint32_t value, uint32_t bits, int64_t deadline)
{
    struct waiter waiter = {.task = task, .bits = bits}, **slot;
    atomic_uint *word;
    struct bucket *bucket = locate(task, address, &waiter.key, &word);
    if (!bucket)
        return -EFAULT;
    pthread_mutex_lock(&bucket->lock);
    if (*word != value) {
        pthread_mutex_unlock(&bucket->lock);
        return -EAGAIN;
    }
    for (slot = &bucket->waiters; *slot;)
        slot = &(*slot)->next;
    *slot = &waiter;
    bool in_time = true;
    while (!waiter.woken && in_time && !task_interrupted(task)) {
        pthread_mutex_unlock(&bucket->lock);
        in_time = task_sleep(task, deadline);
        pthread_mutex_lock(&bucket->lock);
    }
    for (slot = &bucket->waiters; *slot != &waiter;)
        slot = &(*slot)->next;
    *slot = waiter.next;
    pthread_mutex_unlock(&bucket->lock);
    if (waiter.woken)
        return 0;
    if (!in_time)
        return -ETIMEDOUT;
    return deadline == NEVER ? -ERESTART_IF_ASKED : -ERESTART_IF_UNHANDLED;
}

/* A rank in another guest cannot wake one in this guest, so a wait in memory that guests share
 * soon ends as if woken, and the caller looks again. MPICH's windows have mutexes there. */
static long wait_or_poll(struct task *task, uint64_t address, uint32_t value, uint32_t bits, int64_t deadline)
{
    struct region *region = region_at(task->rank, address);
    bool between_guests = region && region->object && region->object->segment;
    int64_t soon = between_guests ? clock_now() + NODE_SHM_NANOSECONDS : NEVER;
    long result = wait(task, address, value, bits, LESSER(deadline, soon));
    return soon < deadline && result != -EAGAIN && result != -EFAULT ? 0 : result;
}

long syscall_futex(struct task *task, const uint64_t *arg)
{
    int operation = arg[1] & FUTEX_CMD_MASK;
    clockid_t clock = arg[1] & FUTEX_CLOCK_REALTIME ? CLOCK_REALTIME : CLOCK_MONOTONIC;
    bool with_bits = operation == FUTEX_WAIT_BITSET || operation == FUTEX_WAKE_BITSET;
    uint32_t bits = with_bits ? arg[5] : ~0U, value;
    int64_t deadline;
    if (arg[0] % 4 || !bits)
        return -EINVAL;
    switch (operation) {
    case FUTEX_WAIT:
    case FUTEX_WAIT_BITSET:
        return clock_deadline(task, arg[3], clock, with_bits, &deadline)
                   ?: wait_or_poll(task, arg[0], arg[2], bits, task_deadline(task, deadline));
    case FUTEX_WAKE:
    case FUTEX_WAKE_BITSET:
        return futex_wake(task, arg[0], GREATER((int)arg[2], 1), bits);
    case FUTEX_CMP_REQUEUE:
        if (copy_in(task, &value, arg[0], sizeof value))
            return -EFAULT;
        if (value != (uint32_t)arg[5])
            return -EAGAIN;
        /* fall through */
    case FUTEX_REQUEUE: /* waiters must expect early wake-ups, so they are woken, not moved */
        return futex_wake(task, arg[0], INT32_MAX, bits);
    case FUTEX_UNLOCK_PI: /* glibc asks so whether priority inheritance exists */
        return -ENOSYS;
    default:
        return rank_refuse(task->rank, "futex operation %d", operation);
    }
}
