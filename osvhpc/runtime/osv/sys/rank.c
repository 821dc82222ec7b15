/* On OSv, one program's exit powers the guest off. Here each process ends by itself:
 * a supervisor thread loads it, waits for its end, reports the status and frees what it held. */
#include "sys/rank.h"

#include <stdarg.h>
#include <stdio.h>

#include "fs/local/local.h"
#include "host/connection.h"
#include "ipc/ipc.h"
#include "mm/mm.h"
#include "routes.h"
#include "sys/debugging.h"
#include "sys/process.h"
#include "sys/program.h"
#include "sys/timer.h"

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

static void launch(struct task *supervisor)
{
    struct rank *rank = supervisor->rank;
    struct task *first = rank->first_task;
    if (rank->was_forked) {
        if (limit_if_known(rank, RLIMIT_CPU) != RLIM_INFINITY)
            timers_limit_cpu(rank, rank->limits[RLIMIT_CPU]);
        if (!rank->lender)
            epolls_watch(supervisor);
    } else if (!connection_await_host(rank->connection)) {
        rank_end(rank, SIGKILL);
    } else {
        clock_adjust(supervisor);
        process_ask_for_group(supervisor);
        program_start(supervisor, first);
    }
    task_start(first, rank->home_cpu);
}

/* A call that cannot be served ends the whole rank, and its leader's proxy says so: a child's
 * status and messages may be ignored. False if the leader has ended already. */
static bool refuse_as_leader(struct rank *rank)
{
    struct rank *leader = rank->leader;
    pthread_mutex_lock(&leader->lock);
    bool is_running = !leader->ending;
    rank_refuse(leader, "%s, in its child %s,", rank->unserved, last_part(rank->program));
    pthread_mutex_unlock(&leader->lock);
    return is_running;
}

static void report_end(struct task *supervisor)
{
    struct rank *rank = supervisor->rank;
    struct rank_usage usage = usage_of(rank);
    struct host_call call = {.number = CALL_EXIT,
                             .arg = {VALUE(rank->status), INPUT(&usage, sizeof usage)}};
    if (*rank->unserved && (rank->leader == rank || !refuse_as_leader(rank)))
        call = (struct host_call){.number = CALL_UNSERVED, .arg = {TEXT(rank->unserved)}};
    if (rank->leader == rank)
        rank->record->status = rank->status;
    else
        rank->leader->descendants_cpu_time += clock_of_rank(rank);
    /* A parent must find its child's files closed and its locks free. */
    if (rank->was_forked && call.number == CALL_EXIT && connection_has_proxy(rank->connection))
        connection_call(supervisor, &call);
    else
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
    if (rank->crash)
        core_write(supervisor);
    /* Mapped files reach the host before the status does; the rest can go afterwards. */
    filemap_unmap_all(supervisor);
    ipc_leave(rank);
    aio_forget(rank);
    report_end(supervisor);
    vfork_end(rank);
    rank->finished = true;
    space_destroy(supervisor);
    descriptors_forget(supervisor);
    signal_forget(&rank->signals);
    process_end(rank);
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
        signals_take_from_proxy(rank);
        if (connection_broken(rank->connection))
            rank_end(rank, SIGKILL);
        task_sleep(supervisor, timers_expire(rank));
    }
    rank->ending = true;
    timers_forget(rank);
    clean_up(supervisor);
    pthread_mutex_unlock(&rank->lock);
    rank_put(rank);
    return NULL;
}

void rank_prepare(struct rank *rank)
{
    static _Atomic uint64_t started;
    rank->serial = ++started;
    rank->started = clock_now();
    rank->references = 1; /* the supervisor's */
    pthread_mutex_init(&rank->lock, NULL);
    rank->supervisor = task_create(rank, 0);
}

void rank_abandon(struct rank *rank)
{
    rank->finished = true;
    descriptors_forget(rank->supervisor);
    free(rank->descriptors);
    task_free(rank->supervisor);
    rank_put(rank);
}

void rank_run(struct rank *rank, struct task *first)
{
    rank->first_task = first;
    rank->last_cpu = rank->home_cpu;
    start_thread(supervise, rank->supervisor, rank->home_cpu);
}

bool rank_start(struct rank *rank, unsigned port, uint64_t blocked)
{
    rank_prepare(rank);
    if (!(rank->connection = connection_open(rank, port)))
        return false;
    struct task *first = task_create(rank, rank->pid);
    first->blocked = rank->supervisor->blocked = blocked;
    first->affinity = rank->affinity;
    rank->leader = rank;
    rank->host_pid = port ? rank->pid : 0;
    if (!port) { /* an image's boot script keeps its own words */
        rank->argv = list_duplicate(rank->argv);
        rank->envp = list_duplicate(rank->envp);
        rank->redirects = list_duplicate(rank->redirects);
        rank->view->image_folders = list_duplicate(rank->view->image_folders);
        rank->view->host_folders = list_duplicate(rank->view->host_folders);
    }
    process_add(rank, NULL);
    rank_run(rank, first);
    return true;
}
