/* OSv's futex knows a few operations and no signals. This one has Linux's, also between processes
 * that map the same memory at different addresses. */
#include <linux/futex.h>

#include "mm/mm.h"

#define BUCKETS 64
#define NODE_SHM_NANOSECONDS 1000000
#define ANY_BITS (~0U)
#define LOCK_PI2 13 /* these are newer than some hosts' headers */
#define MOST_AWAITED 128
#define WORD_OF_32_BITS 2

struct key {
    const void *space; /* a process, a shared file, or NULL for other shared memory */
    uint64_t offset;
};

struct bucket {
    pthread_mutex_t lock;
    struct waiter *waiters; /* oldest first */
};

struct futex {
    struct key key;
    struct bucket *bucket;
    atomic_uint *word; /* good until the task sleeps */
    bool between_guests;
};

struct waiter {
    struct waiter *next;
    struct task *task;
    struct key key;
    struct bucket *_Atomic bucket; /* requeueing changes it */
    uint32_t bits;
    atomic_bool woken;
};

static struct bucket buckets[BUCKETS];

static long locate(struct task *task, uint64_t address, int access, struct futex *futex)
{
    struct rank *rank = task->rank;
    WITH_OWNER_OF_MEMORY(rank);
    if (address % 4)
        return -EINVAL;
    if (!(futex->word = memory_span(rank, address, &(size_t){4}, access)))
        return -EFAULT;
    struct region *region = region_at(rank, address);
    if (region_cache(region))
        futex->key = (struct key){region_cache(region), region->offset + address - region->start};
    else
        futex->key = region->shared ? (struct key){NULL, (uint64_t)futex->word} : (struct key){rank, address};
    futex->bucket = &buckets[(futex->key.offset * 0x9e3779b97f4a7c15) >> 58];
    futex->between_guests = region->object && region->object->segment;
    return 0;
}

static bool waits_on(const struct waiter *waiter, const struct futex *futex)
{
    return !waiter->woken && !memcmp(&waiter->key, &futex->key, sizeof futex->key);
}

static void append(struct waiter *waiter, const struct futex *futex)
{
    struct waiter **slot = &futex->bucket->waiters;
    while (*slot)
        slot = &(*slot)->next;
    waiter->next = NULL;
    waiter->key = futex->key;
    waiter->bucket = futex->bucket;
    *slot = waiter;
}

/* Under the bucket's lock. */
static long wake(const struct futex *futex, int count, uint32_t bits)
{
    long woken = 0;
    for (struct waiter *waiter = futex->bucket->waiters; waiter && woken < count; waiter = waiter->next) {
        if (!waits_on(waiter, futex) || !(waiter->bits & bits))
            continue;
        waiter->woken = true;
        task_wake(waiter->task);
        woken++;
    }
    return woken;
}

long futex_wake(struct task *task, uint64_t address, int count, uint32_t bits)
{
    struct futex futex;
    long result = locate(task, address, PROT_READ, &futex);
    if (result)
        return result;
    pthread_mutex_lock(&futex.bucket->lock);
    result = wake(&futex, count, bits);
    pthread_mutex_unlock(&futex.bucket->lock);
    return result;
}

/* A process in another guest cannot wake one in this guest, so a wait in memory that guests share
 * SOON ends as if woken, and the caller looks again. MPICH's windows have mutexes there. */
static long enqueue(struct waiter *waiter, uint64_t address, uint32_t value, int64_t *soon)
{
    struct futex futex;
    long error = locate(waiter->task, address, PROT_READ, &futex);
    if (error)
        return error;
    pthread_mutex_lock(&futex.bucket->lock);
    if (!(error = *futex.word == value ? 0 : -EAGAIN))
        append(waiter, &futex);
    pthread_mutex_unlock(&futex.bucket->lock);
    if (futex.between_guests)
        *soon = clock_now() + NODE_SHM_NANOSECONDS;
    return error;
}

static void dequeue(struct waiter *waiter)
{
    for (bool found = false; !found;) {
        struct bucket *bucket = waiter->bucket;
        pthread_mutex_lock(&bucket->lock);
        struct waiter **slot = &bucket->waiters;
        while (*slot && *slot != waiter)
            slot = &(*slot)->next;
        if ((found = *slot))
            *slot = waiter->next;
        pthread_mutex_unlock(&bucket->lock);
    }
}

struct awaited { /* struct futex_waitv */
    uint64_t value, address;
    uint32_t flags, reserved;
};

static long first_woken(const struct waiter *waiters, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (waiters[i].woken)
            return i;
    return -1;
}

/* Gives the index of one that was woken. */
static long wait_for_any(struct task *task, const struct awaited *list, size_t count, uint32_t bits, int64_t deadline)
{
    struct waiter waiters[count];
    int64_t soon = NEVER;
    size_t queued = 0;
    long error = 0;
    while (queued < count && !error) {
        waiters[queued] = (struct waiter){.task = task, .bits = bits};
        queued += !(error = enqueue(&waiters[queued], list[queued].address, list[queued].value, &soon));
    }
    bool in_time = true;
    while (!error && first_woken(waiters, count) < 0 && in_time && !task_interrupted(task))
        in_time = task_sleep(task, LESSER(deadline, soon));
    for (size_t i = 0; i < queued; i++)
        dequeue(&waiters[i]);
    long woken = first_woken(waiters, queued);
    if (woken >= 0 || error || soon < deadline)
        return woken >= 0 ? woken : error;
    return !in_time ? -ETIMEDOUT : deadline == NEVER ? -ERESTART_IF_ASKED : -ERESTART_IF_UNHANDLED;
}

static long wait(struct task *task, uint64_t address, uint32_t value, uint32_t bits, int64_t deadline)
{
    return wait_for_any(task, &(struct awaited){.value = value, .address = address}, 1, bits, deadline);
}

/* Finds the two futexes of a call, and takes their buckets' locks. */
static long lock_both(struct task *task, const uint64_t *arg, int second_access, struct futex both[2])
{
    long error = rank_owns(task->rank, arg[4], 4, second_access) || arg[4] % 4 ? 0 : -EFAULT; /* so the second does not sleep */
    if ((error = error ?: locate(task, arg[0], PROT_READ, both) ?: locate(task, arg[4], second_access, both + 1)))
        return error;
    pthread_mutex_lock(&(LESSER(both[0].bucket, both[1].bucket))->lock);
    if (both[0].bucket != both[1].bucket)
        pthread_mutex_lock(&(GREATER(both[0].bucket, both[1].bucket))->lock);
    return 0;
}

static void unlock_both(struct futex both[2])
{
    pthread_mutex_unlock(&both[0].bucket->lock);
    if (both[0].bucket != both[1].bucket)
        pthread_mutex_unlock(&both[1].bucket->lock);
}

static long move_waiters(const struct futex *from, const struct futex *to, int most)
{
    struct waiter *moved = NULL, **last = &moved, *waiter;
    long count = 0;
    for (struct waiter **slot = &from->bucket->waiters; (waiter = *slot) && count < most;) {
        if (!waits_on(waiter, from)) {
            slot = &waiter->next;
            continue;
        }
        *slot = waiter->next;
        *last = waiter;
        *(last = &waiter->next) = NULL;
        count++;
    }
    for (; (waiter = moved); append(waiter, to))
        moved = waiter->next;
    return count;
}

static long requeue(struct task *task, const uint64_t *arg, bool compares)
{
    struct futex both[2];
    long result = (int)arg[2] < 0 || (int)arg[3] < 0 ? -EINVAL : lock_both(task, arg, PROT_READ, both);
    if (result)
        return result;
    result = compares && *both->word != (uint32_t)arg[5] ? -EAGAIN : wake(both, arg[2], ANY_BITS);
    if (result >= 0)
        result += move_waiters(both, both + 1, arg[3]);
    unlock_both(both);
    return result;
}

static long wake_after_operation(struct task *task, const uint64_t *arg)
{
    struct futex both[2];
    uint32_t code = arg[5], operation = code >> 28 & 7, comparison = code >> 24 & 15;
    int operand = (int)(code << 8) >> 20, other = (int)(code << 20) >> 20;
    if (operation > FUTEX_OP_XOR || comparison > FUTEX_OP_CMP_GE)
        return -ENOSYS;
    if (code >> 31)
        operand = 1U << (operand & 31);
    long result = lock_both(task, arg, PROT_WRITE, both);
    if (result)
        return result;
    uint32_t old = *both[1].word;
    while (!atomic_compare_exchange_weak(both[1].word, &old,
                                         ((uint32_t[]){operand, old + operand, old | operand, old & ~operand, old ^ operand})[operation]))
        continue;
    int was = old;
    result = wake(both, GREATER((int)arg[2], 1), ANY_BITS);
    if (((bool[]){was == other, was != other, was < other, was <= other, was > other, was >= other})[comparison])
        result += wake(both + 1, GREATER((int)arg[3], 1), ANY_BITS);
    unlock_both(both);
    return result;
}

/* All threads have one priority, so there is none to inherit. The word has its owner's id. One who
 * has waited cannot know whether others still do, and so leaves FUTEX_WAITERS set. */
static long lock_inheriting(struct task *task, uint64_t address, bool waits, int64_t deadline)
{
    for (struct futex futex;;) {
        long error = locate(task, address, PROT_WRITE, &futex);
        if (error)
            return error;
        uint32_t value = *futex.word, owner = value & FUTEX_TID_MASK;
        if (owner == (uint32_t)task->tid || (owner && !waits))
            return owner == (uint32_t)task->tid ? -EDEADLK : -EAGAIN;
        if (!atomic_compare_exchange_strong(futex.word, &value, value | FUTEX_WAITERS | (owner ? 0 : task->tid)))
            continue;
        if (!owner)
            return 0;
        error = wait(task, address, value | FUTEX_WAITERS, ANY_BITS, deadline);
        if (error && error != -EAGAIN)
            return error == -ETIMEDOUT || error == -EFAULT ? error : -ERESTART_ALWAYS;
    }
}

static long unlock_inheriting(struct task *task, uint64_t address)
{
    struct futex futex;
    long error = locate(task, address, PROT_WRITE, &futex);
    if (error || (*futex.word & FUTEX_TID_MASK) != (uint32_t)task->tid)
        return error ?: -EPERM;
    *futex.word = 0;
    futex_wake(task, address, 1, ANY_BITS);
    return 0;
}

long syscall_futex(struct task *task, const uint64_t *arg)
{
    int operation = arg[1] & FUTEX_CMD_MASK;
    bool by_date = arg[1] & FUTEX_CLOCK_REALTIME || operation == FUTEX_LOCK_PI;
    clockid_t clock = by_date ? CLOCK_REALTIME : CLOCK_MONOTONIC;
    bool with_bits = operation == FUTEX_WAIT_BITSET || operation == FUTEX_WAKE_BITSET;
    uint32_t bits = with_bits ? arg[5] : ANY_BITS;
    int64_t deadline;
    if (!bits)
        return -EINVAL;
    switch (operation) {
    case FUTEX_WAIT:
    case FUTEX_WAIT_BITSET:
        return clock_deadline(task, arg[3], clock, with_bits, &deadline)
                   ?: wait(task, arg[0], arg[2], bits, task_deadline(task, deadline));
    case FUTEX_WAKE:
    case FUTEX_WAKE_BITSET: {
        long woken = futex_wake(task, arg[0], GREATER((int)arg[2], 1), bits);
        return woken == -EFAULT && arg[1] & FUTEX_PRIVATE_FLAG && arg[0] < SPACE_END ? 0 : woken; /* a lock may be freed by now */
    }
    case FUTEX_REQUEUE:
    case FUTEX_CMP_REQUEUE:
        return requeue(task, arg, operation == FUTEX_CMP_REQUEUE);
    case FUTEX_WAKE_OP:
        return wake_after_operation(task, arg);
    case FUTEX_LOCK_PI:
    case LOCK_PI2:
        return clock_deadline(task, arg[3], clock, true, &deadline) ?: lock_inheriting(task, arg[0], true, deadline);
    case FUTEX_TRYLOCK_PI:
        return lock_inheriting(task, arg[0], false, 0);
    case FUTEX_UNLOCK_PI:
        return unlock_inheriting(task, arg[0]);
    case FUTEX_WAIT_REQUEUE_PI:
    case FUTEX_CMP_REQUEUE_PI:
        return rank_refuse(task->rank, "futex operation %d", operation);
    default:
        return -ENOSYS;
    }
}

long syscall_futex_waitv(struct task *task, const uint64_t *arg)
{
    struct awaited list[MOST_AWAITED];
    size_t count = (unsigned)arg[1];
    int64_t deadline;
    if (!arg[0] || !count || count > MOST_AWAITED || (unsigned)arg[2] ||
        (arg[3] && (int)arg[4] != CLOCK_REALTIME && (int)arg[4] != CLOCK_MONOTONIC))
        return -EINVAL;
    long result = clock_deadline(task, arg[3], arg[4], true, &deadline) ?: copy_in(task, list, arg[0], count * sizeof *list);
    for (size_t i = 0; i < count && !result; i++)
        if ((list[i].flags & ~FUTEX_PRIVATE_FLAG) != WORD_OF_32_BITS || list[i].reserved || list[i].value >> 32)
            result = -EINVAL;
    result = result ?: wait_for_any(task, list, count, ANY_BITS, deadline);
    return result == -ERESTART_IF_UNHANDLED ? -ERESTART_IF_ASKED : result;
}
