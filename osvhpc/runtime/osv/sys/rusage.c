/* OSv keeps no account of a process, so a rank's use is added up from its processes. */
#include <sys/times.h>

#include "mm/mm.h"
#include "routes.h"
#include "sys/process.h"
#include "sys/timer.h"

/* OSv knows only a thread's whole CPU time, and asking at each system call would be slow. So what
 * has been added since the last look is split as the TSC's ticks were. */
struct cpu_time cpu_time_of_thread(struct task *task)
{
    struct cpu_time *ticks = &task->ticks_since;
    int64_t added = clock_of_thread(task) - task->used.user - task->used.system;
    if (added <= 0)
        return task->used;
    if (!task->asleep)
        task_count_ticks(task, task->in_rank_code ? &ticks->user : &ticks->system);
    int64_t system = ticks->system ? added * ((double)ticks->system / (ticks->user + ticks->system)) : 0;
    cpu_time_add(&task->used, (struct cpu_time){added - system, system});
    *ticks = (struct cpu_time){0};
    return task->used;
}

struct cpu_time cpu_time_of_rank(struct rank *rank)
{
    struct cpu_time total = rank->ended_threads;
    for (struct task *task = rank->tasks; task; task = task->next)
        cpu_time_add(&total, cpu_time_of_thread(task));
    return total;
}

struct rusage rusage_from(struct cpu_time time, uint64_t most_resident)
{
    return (struct rusage){.ru_utime = to_timeval(time.user), .ru_stime = to_timeval(time.system),
                           .ru_maxrss = most_resident / 1024};
}

long syscall_times(struct task *task, const uint64_t *arg)
{
    struct cpu_time own = cpu_time_of_rank(task->rank), children = task->rank->children;
    struct tms used = {own.user / CLOCK_TICK, own.system / CLOCK_TICK, children.user / CLOCK_TICK, children.system / CLOCK_TICK};
    return arg[0] && copy_out(task, arg[0], &used, sizeof used) ? -EFAULT : clock_now() / CLOCK_TICK;
}

long syscall_getrusage(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    int who = arg[0];
    if (who != RUSAGE_SELF && who != RUSAGE_THREAD && who != RUSAGE_CHILDREN)
        return -EINVAL;
    struct rusage used = who == RUSAGE_CHILDREN
        ? rusage_from(rank->children, rank->children_most_resident)
        : rusage_from(who == RUSAGE_THREAD ? cpu_time_of_thread(task) : cpu_time_of_rank(rank), space_most_resident(rank));
    return copy_out(task, arg[1], &used, sizeof used);
}

struct rank_usage usage_of(struct rank *rank)
{
    struct rank_record *record = rank->record;
    return (struct rank_usage){clock_of_rank(rank) + rank->descendants_cpu_time,
                               rank->ending ? space_most_resident(rank) : space_resident(rank),
                               record->read_bytes, record->written_bytes, record->received_bytes, record->sent_bytes};
}

static bool descends(const struct rank *rank, const void *leader)
{
    return rank->leader == leader && rank != leader;
}

struct rank_usage rank_usage(struct rank_record *record)
{
    struct rank *rank = record->rank;
    pthread_mutex_lock(&rank->lock);
    struct rank_usage usage = usage_of(rank);
    pthread_mutex_unlock(&rank->lock);
    struct rank **others = processes_where(descends, rank);
    for (struct rank **each = others; *each; each++) {
        pthread_mutex_lock(&(*each)->lock);
        usage.cpu_nanoseconds += (*each)->finished ? 0 : clock_of_rank(*each);
        usage.memory_bytes += space_resident(*each);
        pthread_mutex_unlock(&(*each)->lock);
    }
    processes_put(others);
    return usage;
}

/* Lists a rank under /ranks that Open MPI's daemon in the guest started, and not the agent. */
void usage_list_child(struct rank *child)
{
    const char *number = NULL;
    for (char **entry = child->envp; !number && *entry; entry++)
        number = after(*entry, "PMIX_RANK=");
    rank_list(child->record, number ?: "child", last_part(child->program));
}
