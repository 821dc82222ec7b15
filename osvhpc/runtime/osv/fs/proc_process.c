/* The host's /proc/PID would describe a process's proxy. These files describe the process, or one of
 * its threads, as Linux's would. */
#include <stdio.h>

#include "fs/proc.h"
#include "mm/mm.h"
#include "sys/debugging.h"
#include "sys/process.h"

static void join(struct buffer *out, char **list)
{
    for (; list && *list; list++)
        buffer_add(out, *list, strlen(*list) + 1);
}

/* What stat and status both show. */
struct summary {
    const char *name, *state;
    int parent, group, session;
    unsigned threads;
    uint64_t size, resident, locked, ignored, caught;
};

static const char *state_of(struct rank *rank, const struct task *task)
{
    if (!task)
        return rank->zombie ? "Z (zombie)" : "R (running)";
    if (task->debug.parked || rank->stopped || rank->stopped_on_host)
        return task->debug.parked ? "t (tracing stop)" : "T (stopped)";
    return !task->asleep || task->woken ? "R (running)" : task->awaits_host ? "D (disk sleep)" : "S (sleeping)";
}

static struct summary summarize(struct rank *rank, const struct task *task)
{
    struct summary summary = {.name = task ? task->name : rank->program ? basename(rank->program) : ""};
    pthread_mutex_lock(&process_lock);
    summary.state = state_of(rank, task);
    summary.parent = rank->parent ? rank->parent->pid : 0;
    summary.group = rank->group;
    summary.session = rank->session;
    pthread_mutex_unlock(&process_lock);
    for (struct task *each = rank->tasks; each; each = each->next)
        summary.threads++;
    for (int number = 1; rank->actions && number <= SIGNAL_COUNT; number++)
        if (rank->actions[number - 1].handler)
            *(rank->actions[number - 1].handler == (uint64_t)SIG_IGN ? &summary.ignored : &summary.caught) |= SIGNAL_BIT(number);
    if (rank->finished || !rank->page_table)
        return summary;
    summary.size = region_total(rank);
    summary.resident = space_resident(rank);
    for (struct region *region = rank->regions; region < rank->regions + rank->region_count; region++)
        summary.locked += region->locked ? region->end - region->start : 0;
    return summary;
}

static void describe_status(struct rank *rank, struct task *task, struct buffer *out)
{
    struct summary is = summarize(rank, task);
    uint64_t affinity = task ? task->affinity : rank->affinity;
    buffer_print(out, "Name:\t%.15s\nState:\t%s\nTgid:\t%d\nPid:\t%d\nPPid:\t%d\nTracerPid:\t0\n", is.name, is.state,
                 rank->pid, task ? task->tid : rank->pid, is.parent);
    buffer_print(out, "Uid:\t%u\t%u\t%u\t%u\nGid:\t%u\t%u\t%u\t%u\n", rank->uid, rank->uid, rank->uid, rank->uid,
                 rank->gid, rank->gid, rank->gid, rank->gid);
    if (is.size)
        buffer_print(out, "VmPeak:\t%8lu kB\nVmSize:\t%8lu kB\nVmLck:\t%8lu kB\nVmHWM:\t%8lu kB\nVmRSS:\t%8lu kB\nVmSwap:\t%8u kB\n",
                     is.size / 1024, is.size / 1024, is.locked / 1024, space_most_resident(rank) / 1024, is.resident / 1024, 0);
    buffer_print(out, "Threads:\t%u\nSigBlk:\t%016lx\nSigIgn:\t%016lx\nSigCgt:\t%016lx\nCpus_allowed:\t%lx\nCpus_allowed_list:\t",
                 is.threads, task ? task->blocked : 0, is.ignored, is.caught, affinity);
    for (int cpu = 0, last; cpu < 64; cpu = last + 1) {
        for (last = cpu; last < 63 && (affinity >> last & 3) == 3;)
            last++;
        if (affinity >> cpu & 1)
            buffer_print(out, last > cpu ? "%s%d-%d" : "%s%d", affinity & ((1UL << cpu) - 1) ? "," : "", cpu, last);
    }
    buffer_print(out, "\nMems_allowed:\t1\nMems_allowed_list:\t0\n");
}

/* proc(5) numbers the fields. Those that the runtime does not count are 0. */
static void describe_stat(struct rank *rank, struct task *task, bool of_thread, struct buffer *out)
{
    struct summary is = summarize(rank, task);
    struct cpu_time used = of_thread ? cpu_time_of_thread(task) : cpu_time_of_rank(rank);
    long field[53] = {[4] = is.parent, is.group, is.session, [8] = -1,
                      [14] = used.user / CLOCK_TICK, used.system / CLOCK_TICK, rank->children.user / CLOCK_TICK,
                      rank->children.system / CLOCK_TICK, [18] = PRIO_MAX, [20] = is.threads,
                      [22] = rank->started / CLOCK_TICK, is.size, is.resident / PAGE, INT64_MAX, [28] = rank->stack.base,
                      [32] = task ? task->blocked & INT32_MAX : 0, is.ignored & INT32_MAX, is.caught & INT32_MAX,
                      [38] = SIGCHLD, rank->home_cpu, [41] = task ? task->policy & ~SCHED_RESET_ON_FORK : 0};
    buffer_print(out, "%d (%.15s) %c", of_thread ? task->tid : rank->pid, is.name, *is.state);
    for (size_t i = 4; i < COUNT(field); i++)
        buffer_print(out, " %ld", field[i]);
    buffer_print(out, "\n");
}

bool proc_describe(const struct proc_place *place, struct buffer *out)
{
    struct rank *rank = place->rank;
    struct task *task = place->tid ? task_find(rank, place->tid) : rank->tasks;
    const char *name = place->rest;
    if (place->tid && !task)
        return false;
    if (!strcmp(name, "/maps") || !strcmp(name, "/smaps"))
        maps_list(rank, name[1] == 's', out);
    else if (!strcmp(name, "/smaps_rollup"))
        maps_sum(rank, out);
    else if (!strcmp(name, "/cmdline"))
        join(out, rank->argv);
    else if (!strcmp(name, "/environ"))
        join(out, rank->envp);
    else if (!strcmp(name, "/auxv"))
        buffer_add(out, rank->auxiliary, auxiliary_size(rank));
    else if (!strcmp(name, "/comm"))
        buffer_print(out, "%.15s\n", summarize(rank, task).name);
    else if (!strcmp(name, "/timerslack_ns") && task)
        buffer_print(out, "%lu\n", task->timer_slack ?: DEFAULT_TIMER_SLACK);
    else if (!strcmp(name, "/status"))
        describe_status(rank, task, out);
    else if (!strcmp(name, "/stat"))
        describe_stat(rank, task, place->tid, out);
    else if (!strcmp(name, "/statm"))
        buffer_print(out, "%lu %lu 0 0 0 0 0\n", summarize(rank, task).size / PAGE, summarize(rank, task).resident / PAGE);
    else
        return false;
    return true;
}
