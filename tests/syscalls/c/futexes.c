/* The futex operations beyond waiting and waking, and memory barriers. */
#include "case.h"

#include <linux/futex.h>
#include <stdint.h>

#define FUTEX(word, operation, ...) syscall(SYS_futex, word, (operation) | FUTEX_PRIVATE_FLAG, __VA_ARGS__)
#define WAITV 449

static uint32_t first, second;
static pthread_mutex_t mutex;
static long counted;

static void *wait_on_first(void *unused)
{
    FUTEX(&first, FUTEX_WAIT, 0, NULL);
    return unused;
}

CASE(waiters_are_moved_without_being_woken)
{
    pthread_t threads[3];
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, wait_on_first, NULL);
    for (long moved = 0; moved < 3; usleep(1000))
        moved += FUTEX(&first, FUTEX_CMP_REQUEUE, 0, 9L, &second, 0);
    TRY(FUTEX(&first, FUTEX_CMP_REQUEUE, 0, 9L, &second, 1)), SHOW(FUTEX(&first, FUTEX_WAKE, 9));
    SHOW(FUTEX(&first, FUTEX_WAKE_OP, 1, 2L, &second, FUTEX_OP(FUTEX_OP_ADD, 5, FUTEX_OP_CMP_EQ, 0))), SHOW(second);
    SHOW(FUTEX(&first, FUTEX_WAKE_OP, 1, 2L, &second, FUTEX_OP(FUTEX_OP_SET, 0, FUTEX_OP_CMP_LT, 5)));
    SHOW(FUTEX(&second, FUTEX_WAKE, 9)), TRY(FUTEX(&second, 99, 0));
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
}

static void *count_up(void *unused)
{
    for (int i = 0; i < 50; i++) {
        pthread_mutex_lock(&mutex);
        long before = counted;
        usleep(10);
        counted = before + 1;
        pthread_mutex_unlock(&mutex);
    }
    pthread_mutex_lock(&mutex); /* and ends with it */
    return unused;
}

static void *time_out(void *unused)
{
    puts(strerror(pthread_mutex_timedlock(&mutex, &(struct timespec){1, 0})));
    return unused;
}

CASE(a_lock_with_priority_inheritance_excludes)
{
    pthread_t other;
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setprotocol(&kind, PTHREAD_PRIO_INHERIT), pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    SHOW(pthread_mutex_init(&mutex, &kind));
    pthread_create(&other, NULL, count_up, NULL);
    while (pthread_mutex_lock(&mutex) != EOWNERDEAD) {
        long before = counted;
        usleep(10);
        if (counted != before)
            puts("NOT SO: both had the lock");
        pthread_mutex_unlock(&mutex), usleep(100);
    }
    pthread_join(other, NULL), SHOW(counted);
    pthread_create(&other, NULL, time_out, NULL), pthread_join(other, NULL);
    pthread_mutex_consistent(&mutex), SHOW(pthread_mutex_unlock(&mutex));
}

static void *wake_second(void *unused)
{
    while (!FUTEX(&second, FUTEX_WAKE, 1))
        usleep(1000);
    return unused;
}

CASE(one_wait_is_for_several_words)
{
    pthread_t waker;
    uint64_t list[2][3] = {{0, (uintptr_t)&first, FUTEX_PRIVATE_FLAG | 2}, {0, (uintptr_t)&second, FUTEX_PRIVATE_FLAG | 2}};
    long index = 1;
    if (!syscall(WAITV, NULL, 0, 0, NULL, 0) || errno != ENOSYS) { /* it is new in Linux 5.16 */
        pthread_create(&waker, NULL, wake_second, NULL);
        index = syscall(WAITV, list, 2, 0, NULL, 0);
        pthread_join(waker, NULL);
    }
    SHOW(index);
}

CASE(a_barrier_needs_registering)
{
    TRY(syscall(SYS_membarrier, 8, 0)), TRY(syscall(SYS_membarrier, 16, 0)), TRY(syscall(SYS_membarrier, 8, 0));
    TRY(syscall(SYS_membarrier, 3, 0));
}
