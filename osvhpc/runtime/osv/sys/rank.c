/* On OSv, one program's exit powers the guest off. Here each rank ends by itself:
 * a supervisor thread loads it, waits for its end, reports the status and frees what it held. */
#include "sys/rank.h"

#include <stdarg.h>
#include <stdio.h>

#include "fs/local/local.h"
#include "host/connection.h"
#include "ipc/ipc.h"
#include "mm/mm.h"
#include "routes.h"
#include "sys/timer.h"

static _Atomic(struct rank *) ranks; /* newest first */

static atomic_flag parts_taken[RANK_PARTS];

struct rank *rank_find(int pid)
{
    struct rank *rank = ranks;
    while (rank && rank->pid != pid)
        rank = rank->next;
    return rank;
}

void rank_end(struct rank *rank, int status)
{
    if (rank->ending)
        return;
    rank->ending = true;
    rank->status = status;
    for (struct task *task = rank->tasks; task; task = task->next)
        task_interrupt(task);
    task_wake(rank->supervisor);
}

long rank_refuse(struct rank *rank, const char *format, ...)
{
    if (!rank->ending) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(rank->unserved, sizeof rank->unserved, format, arguments);
        va_end(arguments);
    }
    rank_end(rank, 125 << 8);
    return -ENOSYS;
}

long rank_load(struct task *loader, struct task *first)
{
    struct rank *rank = loader->rank;
    const char *slash = strrchr(rank->program, '/');
    snprintf(first->name, sizeof first->name, "%s", slash ? slash + 1 : rank->program);
    long error = load_program(loader, first);
    return error ? rank_refuse(rank, "execve (%s)", strerror(-error)) : 0;
}

static void launch(struct task *supervisor)
{
    struct rank *rank = supervisor->rank;
    struct task *first = rank->first_task ?: task_create(rank, rank->pid);
    first->blocked = supervisor->blocked;
    first->affinity = rank->affinity;
    if (!connection_await_host(rank->connection)) {
        rank_end(rank, SIGKILL);
    } else if (!rank->first_task && !rank_load(supervisor, first)) {
        clock_adjust(supervisor);
    }
    task_start(first, rank->home_cpu);
}

static void report_end(struct rank *rank)
{
    struct rank_usage usage = usage_of(rank);
    struct host_call call = {.number = CALL_EXIT,
                             .arg = {VALUE(rank->status), INPUT(&usage, sizeof usage)}};
    if (*rank->unserved)
        call = (struct host_call){.number = CALL_UNSERVED, .arg = {TEXT(rank->unserved)}};
    rank->record->status = rank->status;
    host_tell(rank->connection, &call);
}

/* What the rank was started with. A persistent guest may serve thousands of ranks in turn. */
static void free_launch(struct rank *rank)
{
    struct view *view = rank->view;
    if (view && view->image_folders) {
        http_free_list(view->image_folders);
        http_free_list(view->host_folders);
    }
    if (view)
        free(view->hostname);
    free(view);
    free(rank->program);
    free(rank->node_shm);
    http_free_list(rank->argv);
    http_free_list(rank->envp);
    http_free_list(rank->redirects);
    rank->view = NULL;
    rank->program = rank->node_shm = NULL;
    rank->argv = rank->envp = rank->redirects = NULL;
}

static void clean_up(struct task *supervisor)
{
    struct rank *rank = supervisor->rank;
    /* Mapped files reach the host before the status does; the rest can go afterwards. */
    filemap_unmap_all(supervisor);
    ipc_leave(rank);
    report_end(rank);
    spawn_give_back(rank);

    pthread_mutex_unlock(&rank->lock);
    pthread_rwlock_wrlock(&foreign_memory_lock);
    pthread_mutex_lock(&rank->lock);
    rank->finished = true;
    pthread_rwlock_unlock(&foreign_memory_lock);

    region_remove(supervisor, 0, UINT64_MAX, true);
    task_release(supervisor);
    descriptors_forget(supervisor);
    signal_forget(&rank->signals);
    atomic_flag_clear(&parts_taken[rank->part]);
    if (connection_has_proxy(rank->connection))
        free_launch(rank);
    connection_close(rank->connection);
    rank->connection = NULL;
    free(rank->descriptors);
    rank->descriptors = NULL;
    rank->descriptor_count = 0;
    free(rank->regions);
    rank->regions = NULL;
    free(rank->actions);
    rank->actions = NULL;
    task_free(supervisor);
    rank->supervisor = NULL;
}

static void *supervise(void *argument)
{
    struct task *supervisor = argument;
    struct rank *rank = supervisor->rank;
    pthread_mutex_lock(&rank->lock);
    launch(supervisor);
    while (rank->tasks) {
        siginfo_t info;
        while (connection_take_signal(rank->connection, &info))
            signal_from_proxy(rank, &info);
        if (connection_broken(rank->connection))
            rank_end(rank, SIGKILL);
        task_sleep(supervisor, timers_expire(rank));
    }
    rank->ending = true;
    timers_forget(rank);
    clean_up(supervisor);
    pthread_mutex_unlock(&rank->lock);
    return NULL;
}

bool rank_start(struct rank *rank, unsigned port, uint64_t blocked)
{
    static _Atomic uint64_t started;
    rank->serial = ++started;
    pthread_mutex_init(&rank->lock, NULL);
    rank->supervisor = task_create(rank, 0);
    rank->supervisor->blocked = blocked;
    rank->last_cpu = rank->home_cpu;
    if (!(rank->connection = connection_open(rank, port)))
        return false;
    while (atomic_flag_test_and_set(&parts_taken[rank->part]) && rank->part < RANK_PARTS - 1)
        rank->part++;
    while (!atomic_compare_exchange_weak(&ranks, &rank->next, rank))
        continue;
    start_thread(supervise, rank->supervisor, rank->home_cpu);
    return true;
}
