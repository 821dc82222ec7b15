/* OSv has pthreads but no clone. Each thread of a rank is an OSv thread that runs the rank's
 * code and serves its calls, by turns. */
#include <sched.h>

#include "fs/file.h"
#include "compat/kernel.h"
#include "mm/page_table.h"
#include "sys/debugging.h"
#include "sys/process.h"
#include "sys/timer.h"

#define THREAD_FLAGS (CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD)

struct task *task_create(struct rank *rank, int tid)
{
    struct task *task = allocate(sizeof *task);
    *task = (struct task){.rank = rank, .tid = tid, .signal_stack.ss_flags = SS_DISABLE};
    task->cpu.regs.rflags = DEFAULT_RFLAGS;
    task->cpu.xstate = xstate_allocate();
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&task->wake_up, &attributes);
    pthread_mutex_init(&task->sleep_lock, NULL);
    return task;
}

void task_free(struct task *task)
{
    pthread_cond_destroy(&task->wake_up);
    pthread_mutex_destroy(&task->sleep_lock);
    free(task->cpu.xstate);
    free(task);
}

struct task *task_find(struct rank *rank, int tid)
{
    struct task *task = rank->tasks;
    while (task && task->tid != tid)
        task = task->next;
    return task;
}

void task_wake(struct task *task)
{
    pthread_mutex_lock(&task->sleep_lock);
    task->woken = true;
    pthread_cond_signal(&task->wake_up);
    pthread_mutex_unlock(&task->sleep_lock);
}

bool task_sleep(struct task *task, int64_t deadline)
{
    int64_t by_osv = deadline > CLOCK_HEAD_START ? deadline - CLOCK_HEAD_START : 0;
    struct timespec until = {by_osv / BILLION, by_osv % BILLION};
    int error = 0;
    task->asleep = true;
    task_count_ticks(task, &task->ticks_since.system);
    pthread_mutex_unlock(&task->rank->lock);
    pthread_mutex_lock(&task->sleep_lock);
    if (!task->woken && deadline == NEVER)
        pthread_cond_wait(&task->wake_up, &task->sleep_lock);
    else if (!task->woken)
        error = pthread_cond_timedwait(&task->wake_up, &task->sleep_lock, &until);
    task->woken = task->asleep = false;
    pthread_mutex_unlock(&task->sleep_lock);
    if (error) /* or the rank's clock might not show the deadline as passed */
        vdso_read_clock();
    pthread_mutex_lock(&task->rank->lock);
    task_count_ticks(task, NULL);
    if (error && deadline) /* a timer that was due earlier must not seem to come later */
        timers_expire(task->rank);
    return !error;
}

int64_t task_deadline(struct task *task, int64_t deadline)
{
    return task->deadline = task->restarted ? task->deadline : deadline;
}

void task_interrupt(struct task *task)
{
    task->cpu.attention = 1;
    task_wake(task);
    if (task->in_rank_code) /* OSv has no timer tick, so a busy CPU needs an interrupt */
        kernel_interrupt_other_cpus();
}

void task_release(struct task *task)
{
    while (task->held_count)
        file_drop(task, task->held_files[--task->held_count]);
    for (struct attachment *attachment; (attachment = task->detached);) {
        task->detached = attachment->next;
        attachment_release(task, attachment);
    }
}

/* OSv keeps a thread on one CPU or on all. A rank's first thread stays on its own vCPU while
 * it may; other threads and processes only start apart, and then move if they are allowed everywhere. */
static void place(struct task *task)
{
    uint64_t mask = task->applied_affinity = task->affinity;
    int here = sched_getcpu();
    if (task->tid != task->rank->leader->pid && __builtin_popcountl(mask) == cpu_count)
        cpu_pin(-1);
    else
        cpu_pin(mask >> here & 1 ? here : __builtin_ctzl(mask));
}

static void run_once(struct task *task)
{
    struct registers *regs = &task->cpu.regs;
    int reason;
    if (task->affinity != task->applied_affinity)
        place(task);
    struct page_table *table = task->cpu.page_table = (task->rank->lender ?: task->rank)->page_table;
    table->running++;
    task_count_ticks(task, &task->ticks_since.system);
    task->in_rank_code = true;
    pthread_mutex_unlock(&task->rank->lock);
    /* Waiting ranks yield in a tight loop, so that call takes no lock. */
    while ((reason = cpu_run(&task->cpu)) == LEFT_FOR_CALL && regs->rax == SYS_sched_yield && !task->debug.stepping)
        regs->rax = sched_yield();
    task->in_rank_code = false;
    table->running--;
    pthread_mutex_lock(&task->rank->lock);
    task_count_ticks(task, &task->ticks_since.user);

    long call = reason == LEFT_FOR_CALL ? (long)regs->rax : -1;
    if (task->rank->ending || task->exiting)
        return;
    if (reason == LEFT_FOR_FAULT)
        signal_from_fault(task);
    if (reason == LEFT_FOR_CALL) {
        const uint64_t arg[6] = {regs->rdi, regs->rsi, regs->rdx, regs->r10, regs->r8, regs->r9};
        struct file *opened = task->just_opened;
        regs->rax = (task->rank->lender ? vfork_serve : syscall_serve)(task, call, arg);
        task->restarted = false;
        if (task->just_opened == opened)
            task->just_opened = NULL;
        task_release(task);
        signals_take_from_proxy(task->rank); /* the call may have raised one on the host */
    }
    if (!task->exiting)
        signal_deliver(task, call == SYS_rt_sigreturn ? -1 : call);
    if (task->rank->debugged)
        debug_pause(task, reason == LEFT_FOR_CALL);
}

static void finish(struct task *task)
{
    struct rank *rank = task->rank;
    if (rank->crash)
        core_note_thread(task);
    robust_list_abandon(task);
    if (task->tid_to_clear && !rank->crash && !copy_out(task, task->tid_to_clear, &(int){0}, sizeof(int)))
        futex_wake(task, task->tid_to_clear, 1, ~0U);
    signal_set_mask(task, ~0UL); /* hands the rank's pending signals to another task */
    signal_forget(&task->signals);
    cpu_time_add(&rank->ended_threads, cpu_time_of_thread(task));
    struct task **slot = &rank->tasks;
    while (*slot != task)
        slot = &(*slot)->next;
    *slot = task->next;
    if (!rank->tasks || rank->executing)
        task_wake(rank->executing ?: rank->supervisor);
    task_free(task);
}

static void *run(void *argument)
{
    struct task *task = argument;
    struct rank *rank = task->rank;
    pthread_mutex_lock(&rank->lock);
    task->thread = kernel_current_thread();
    task_count_ticks(task, NULL);
    if (task->tid_to_set)
        copy_out(task, task->tid_to_set, &task->tid, sizeof task->tid);
    while (!task->exiting && !rank->ending)
        run_once(task);
    finish(task);
    pthread_mutex_unlock(&rank->lock);
    return NULL;
}

void task_start(struct task *task, int cpu)
{
    struct task **slot = &task->rank->tasks;
    while (*slot)
        slot = &(*slot)->next;
    *slot = task;
    task->cpu.attention = task->rank->signals || task->rank->stopped;
    if (task->rank->timers) /* its CPU clock may now run faster */
        task_wake(task->rank->supervisor);
    start_thread(run, task, cpu);
}

int task_next_cpu(struct rank *rank, uint64_t affinity)
{
    uint64_t others = affinity & ~(1UL << rank->home_cpu);
    if (!others)
        return rank->home_cpu;
    do
        rank->last_cpu = (rank->last_cpu + 1) % cpu_count;
    while (!(others >> rank->last_cpu & 1));
    return rank->last_cpu;
}

struct task *task_copy(struct task *task, struct rank *rank, int tid, const uint64_t *arg)
{
    uint64_t flags = arg[0];
    struct task *child = task_create(rank, tid);
    child->cpu.regs = task->cpu.regs;
    child->cpu.regs.rax = 0;
    if (arg[1])
        child->cpu.regs.rsp = arg[1];
    child->cpu.fs = flags & CLONE_SETTLS ? arg[4] : task->cpu.fs;
    xstate_copy(child->cpu.xstate, task->cpu.xstate);
    memcpy(child->name, task->name, sizeof task->name);
    child->tid_to_clear = flags & CLONE_CHILD_CLEARTID ? arg[3] : 0;
    child->blocked = task->blocked;
    child->affinity = task->affinity;
    child->policy = task->policy & ~SCHED_RESET_ON_FORK;
    child->timer_slack = child->first_timer_slack = task->timer_slack;
    return child;
}

long syscall_clone(struct task *task, const uint64_t *arg)
{
    uint64_t flags = arg[0];
    if (flags & CLONE_SETTLS && arg[4] >> 47)
        return -EPERM;
    if ((flags & THREAD_FLAGS) != THREAD_FLAGS)
        return process_fork(task, arg);
    int tid = pid_unused();
    if ((flags & CLONE_PARENT_SETTID && copy_out(task, arg[2], &tid, sizeof tid)) ||
        (flags & CLONE_CHILD_SETTID && copy_out(task, arg[3], &tid, sizeof tid)))
        return -EFAULT;
    struct task *child = task_copy(task, task->rank, tid, arg);
    child->exiting = task->exiting; /* another thread may have called execve meanwhile */
    task_start(child, task_next_cpu(task->rank, child->affinity));
    return tid;
}

long syscall_exit(struct task *task, const uint64_t *arg)
{
    if (task->tid == task->rank->pid)
        task->rank->status = (arg[0] & 0xff) << 8;
    task->exiting = true;
    return 0;
}

long syscall_exit_group(struct task *task, const uint64_t *arg)
{
    rank_end(task->rank, (arg[0] & 0xff) << 8);
    return 0;
}

/* A rank's own yields never get here; see run_once. */
long syscall_sched_yield(struct task *task, const uint64_t *arg)
{
    (void)task, (void)arg;
    return sched_yield();
}

long syscall_gettid(struct task *task, const uint64_t *arg)
{
    (void)arg;
    return task->tid;
}

long syscall_set_tid_address(struct task *task, const uint64_t *arg)
{
    task->tid_to_clear = arg[0];
    return task->tid;
}
