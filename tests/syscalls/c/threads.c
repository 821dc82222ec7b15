/* Robust mutexes, futexes and the scheduler's calls. */
#include "case.h"

#include <linux/futex.h>
#include <sched.h>

static pthread_mutex_t mutexes[2];
static volatile bool holding;

static void *lock_and_end(void *unused)
{
    pthread_mutex_lock(&mutexes[0]), pthread_mutex_lock(&mutexes[1]);
    holding = true;
    usleep(30000);
    return unused;
}

CASE(a_robust_mutex_reports_its_owners_end)
{
    pthread_t thread;
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&mutexes[0], &robust), pthread_mutex_init(&mutexes[1], &robust);
    pthread_create(&thread, NULL, lock_and_end, NULL);
    while (!holding)
        usleep(1000);
    CHECK(pthread_mutex_lock(&mutexes[0]) == EOWNERDEAD);
    pthread_join(thread, NULL);
    CHECK(pthread_mutex_trylock(&mutexes[1]) == EOWNERDEAD);
    SHOW(pthread_mutex_consistent(&mutexes[0]));
    pthread_mutex_unlock(&mutexes[0]), pthread_mutex_unlock(&mutexes[1]);
    SHOW(pthread_mutex_lock(&mutexes[0])), SHOW(pthread_mutex_unlock(&mutexes[0]));
    CHECK(pthread_mutex_lock(&mutexes[1]) == ENOTRECOVERABLE);
}

CASE(the_robust_list_can_be_read_back)
{
    void *head = NULL;
    size_t size = 0;
    TRY(syscall(SYS_get_robust_list, 0, &head, &size)), SHOW(size), CHECK(head);
    TRY(syscall(SYS_set_robust_list, head, size + 1));
}

CASE(bad_futex_arguments)
{
    int words[2] = {0};
    TRY(syscall(SYS_futex, (char *)words + 1, FUTEX_WAKE, 1));
    TRY(syscall(SYS_futex, words, FUTEX_WAKE_BITSET, 1, NULL, NULL, 0));
}

CASE(the_policy_is_kept_and_checked)
{
    struct sched_param none = {0}, some = {5};
    TRY(sched_setscheduler(0, SCHED_BATCH, &none)), SHOW(sched_getscheduler(0));
    TRY(sched_setscheduler(0, SCHED_OTHER, &none)), SHOW(sched_getscheduler(0));
    TRY(sched_setscheduler(0, SCHED_OTHER, &some)), TRY(sched_setscheduler(0, SCHED_FIFO, &none));
    TRY(sched_setscheduler(0, 99, &none)), TRY(sched_setscheduler(-1, SCHED_OTHER, &none));
    TRY(sched_setparam(0, &none)), TRY(sched_setparam(0, &some)), TRY(syscall(SYS_sched_setparam, 0, NULL));
    TRY(sched_getscheduler(-1)), TRY(sched_getscheduler(0x3fffffff)), TRY(sched_getparam(0x3fffffff, &some));
}

static void *visit_each_cpu(void *failure)
{
    cpu_set_t allowed, one;
    long strays = sched_getaffinity(0, sizeof allowed, &allowed);
    for (int turn = 0; turn < 20 * CPU_SETSIZE; turn++) {
        int cpu = turn % CPU_SETSIZE;
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        strays += sched_setaffinity(0, sizeof one, &one) || sched_getcpu() != cpu;
    }
    return strays ? failure : NULL;
}

CASE(threads_move_between_cpus_at_the_same_time)
{
    pthread_t threads[3];
    void *has_strayed;
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, visit_each_cpu, threads);
    for (int i = 0; i < 3; i++)
        CHECK(!pthread_join(threads[i], &has_strayed) && !has_strayed);
}
