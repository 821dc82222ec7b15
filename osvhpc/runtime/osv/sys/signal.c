/* OSv has one set of signal handlers for the guest. Here each rank has its own, and each task
 * its own mask and queue. */
#include <sys/wait.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"
#include "sys/debugging.h"
#include "sys/process.h"
#include "sys/timer.h"

#define FIRST_REALTIME 32
#define UNBLOCKABLE (SIGNAL_BIT(SIGKILL) | SIGNAL_BIT(SIGSTOP))
#define IGNORED_BY_DEFAULT \
    (SIGNAL_BIT(SIGCHLD) | SIGNAL_BIT(SIGURG) | SIGNAL_BIT(SIGWINCH) | SIGNAL_BIT(SIGCONT))
#define STOPPING \
    (SIGNAL_BIT(SIGSTOP) | SIGNAL_BIT(SIGTSTP) | SIGNAL_BIT(SIGTTIN) | SIGNAL_BIT(SIGTTOU))
#define SYNCHRONOUS \
    (SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS) | SIGNAL_BIT(SIGILL) | SIGNAL_BIT(SIGTRAP) | \
     SIGNAL_BIT(SIGFPE) | SIGNAL_BIT(SIGSYS))
#define SYSCALL_SIZE 2
#define CONTINUED 0xffff /* as a status */

/* A queue has its newest signal first, and that one describes the whole queue. */
struct queued_signal {
    struct queued_signal *next;
    uint64_t set, length;
    siginfo_t info;
    struct timer *timer; /* that waits for it to be taken, or NULL */
};

struct signal_action *signal_default_actions(void)
{
    return allocate(SIGNAL_COUNT * sizeof(struct signal_action));
}

static uint64_t queued(const struct queued_signal *queue)
{
    return queue ? queue->set : 0;
}

static uint64_t length_of(const struct queued_signal *queue)
{
    return queue ? queue->length : 0;
}

static void remove_from(struct queued_signal **queue, struct queued_signal **slot)
{
    struct queued_signal *removed = *slot;
    uint64_t set = 0, length = 0;
    *slot = removed->next;
    free(removed);
    for (const struct queued_signal *each = *queue; each; each = each->next, length++)
        set |= SIGNAL_BIT(each->info.si_signo);
    if (*queue)
        (*queue)->set = set, (*queue)->length = length;
}

static bool take_from(struct queued_signal **queue, uint64_t set, siginfo_t *info)
{
    if (!(set &= queued(*queue)))
        return false;
    if (set & SYNCHRONOUS) /* a fault goes first, so that its frame shows where it happened */
        set &= SYNCHRONOUS;
    struct queued_signal **oldest = queue;
    for (struct queued_signal **slot = queue; *slot; slot = &(*slot)->next)
        oldest = (*slot)->info.si_signo == __builtin_ffsl(set) ? slot : oldest;
    struct timer *timer = (*oldest)->timer;
    *info = (*oldest)->info;
    remove_from(queue, oldest);
    if (timer)
        timer_signal_taken(timer, info);
    return true;
}

bool signal_take(struct task *task, uint64_t set, siginfo_t *info)
{
    return take_from(&task->signals, set, info) || take_from(&task->rank->signals, set, info);
}

uint64_t signal_pending(struct task *task)
{
    return queued(task->signals) | queued(task->rank->signals);
}

static void discard(struct queued_signal **queue, uint64_t set)
{
    for (siginfo_t info; take_from(queue, set, &info);)
        continue;
}

void signal_forget(struct queued_signal **queue)
{
    for (struct queued_signal *each; (each = *queue); free(each)) {
        *queue = each->next;
        if (each->timer)
            timer_signal_taken(each->timer, &each->info);
    }
}

static void discard_everywhere(struct rank *rank, uint64_t set)
{
    discard(&rank->signals, set);
    for (struct task *task = rank->tasks; task; task = task->next)
        discard(&task->signals, set);
}

static void withdraw_from(struct queued_signal **queue, const struct timer *timer)
{
    struct queued_signal **slot = queue;
    while (*slot && (*slot)->timer != timer)
        slot = &(*slot)->next;
    if (*slot && (*slot)->info.si_code == SI_TIMER)
        remove_from(queue, slot);
    else if (*slot) /* the signal of alarm or setitimer stays pending, as on Linux */
        (*slot)->timer = NULL;
}

void signal_withdraw(struct rank *rank, const struct timer *timer)
{
    withdraw_from(&rank->signals, timer);
    for (struct task *task = rank->tasks; task; task = task->next)
        withdraw_from(&task->signals, timer);
}

static bool ignored(struct rank *rank, int number)
{
    uint64_t handler = rank->actions[number - 1].handler;
    return handler == (uint64_t)SIG_IGN || (!handler && SIGNAL_BIT(number) & IGNORED_BY_DEFAULT);
}

static bool accepts(struct task *task, uint64_t set)
{
    return set & (~task->blocked | task->awaited);
}

static struct task *find_taker(struct rank *rank, uint64_t set)
{
    struct task *task = rank->tasks;
    while (task && !accepts(task, set))
        task = task->next;
    return task;
}

static bool is_fatal(struct rank *rank, int number)
{
    return !rank->actions[number - 1].handler && !(SIGNAL_BIT(number) & (IGNORED_BY_DEFAULT | STOPPING));
}

static void set_stopped(struct rank *rank, bool stopped, int status)
{
    rank->stopped = stopped;
    for (struct task *task = rank->tasks; task; task = task->next)
        task_interrupt(task);
    process_report(rank, status);
}

/* A launcher's child stops with its proxy, so that the launcher can tell. */
static void stop(struct task *task, int number)
{
    struct rank *rank = task->rank;
    if (rank->was_forked) {
        set_stopped(rank, true, W_STOPCODE(number));
        return;
    }
    rank->stopped_on_host = true;
    HOST(task, SYS_kill, VALUE(rank->host_pid), VALUE(SIGSTOP)); /* answers once continued */
    rank->stopped_on_host = false;
}

bool signal_send_for_timer(struct rank *rank, struct task *target, struct task *favourite,
                           const siginfo_t *info, struct timer *timer)
{
    int number = info->si_signo;
    struct queued_signal **queue = target ? &target->signals : &rank->signals;
    struct task *first = target ?: rank->tasks ?: rank->supervisor; /* which has the mask to start with */
    if (number < 1 || number > SIGNAL_COUNT || rank->ending) /* the number may come from outside */
        return false;
    uint64_t bit = SIGNAL_BIT(number);
    if (number == SIGCONT || bit & STOPPING)
        discard_everywhere(rank, number == SIGCONT ? STOPPING : SIGNAL_BIT(SIGCONT));
    if (number == SIGCONT && rank->stopped)
        set_stopped(rank, false, CONTINUED);
    if (ignored(rank, number) && !(first->blocked & bit))
        return false;
    struct task *taker = target ? target : favourite && accepts(favourite, bit) ? favourite : find_taker(rank, bit);
    /* The rank ends now, since the taker may be in a call that no signal interrupts. */
    if (number == SIGKILL ||
        (!rank->stopped && taker && !(taker->blocked & bit) && is_fatal(rank, number) && !debug_wants(rank, number))) {
        core_end_by_signal(taker ?: first, info);
        return false;
    }
    if (number < FIRST_REALTIME && !(timer && info->si_code == SI_TIMER) && queued(*queue) & bit)
        return false;
    struct queued_signal *added = allocate(sizeof *added);
    *added = (struct queued_signal){*queue, queued(*queue) | bit, length_of(*queue) + 1, *info, timer};
    *queue = added;
    if (taker && accepts(taker, bit))
        task_interrupt(taker);
    else
        signalfd_wake(rank);
    return true;
}

void signal_send(struct rank *rank, struct task *task, const siginfo_t *info)
{
    signal_send_for_timer(rank, task, NULL, info, NULL);
}

bool signal_stops(int number)
{
    return number > 0 && number <= SIGNAL_COUNT && SIGNAL_BIT(number) & STOPPING;
}

bool signal_is_counted(const siginfo_t *info)
{
    return info->si_signo >= FIRST_REALTIME && info->si_signo <= SIGNAL_COUNT && info->si_code != SI_USER;
}

long signal_queue(struct rank *rank, int tid, const siginfo_t *info, rlim_t most)
{
    struct task *target = tid ? task_find(rank, tid) : NULL;
    if (tid && !target && tid != rank->pid) /* the first thread may not have started yet */
        return -ESRCH;
    if (info->si_signo < 0 || info->si_signo > SIGNAL_COUNT)
        return -EINVAL;
    if (signal_is_counted(info) && length_of(rank->signals) + (target ? length_of(target->signals) : 0) >= most)
        return -EAGAIN;
    if (!rank->ending)
        signal_send(rank, target, info);
    return 0;
}

/* A fault cannot be put off: if it is blocked or ignored, it ends the rank. */
void signal_force(struct task *task, int number, int code, uint64_t address)
{
    siginfo_t info = {.si_signo = number, .si_code = code};
    info.si_addr = (void *)address;
    if (debug_intercepts(task, &info))
        return;
    if (task->blocked & SIGNAL_BIT(number) || ignored(task->rank, number))
        core_end_by_signal(task, &info);
    else
        signal_send(task->rank, task, &info);
}

void signal_set_mask(struct task *task, uint64_t mask)
{
    uint64_t for_any = queued(task->rank->signals), newly_blocked = mask & ~task->blocked;
    task->blocked = mask & ~UNBLOCKABLE;
    if ((for_any | queued(task->signals)) & ~task->blocked)
        task->cpu.attention = 1;
    for (uint64_t rest = for_any & newly_blocked; rest; rest &= rest - 1) {
        struct task *taker = find_taker(task->rank, rest & -rest);
        if (taker)
            task_interrupt(taker);
    }
}

long signal_mask_for_call(struct task *task, uint64_t address)
{
    uint64_t mask;
    if (!address)
        return 0;
    if (copy_in(task, &mask, address, sizeof mask))
        return -EFAULT;
    task->mask_to_restore = task->blocked;
    task->restore_mask = true;
    signal_set_mask(task, mask);
    return 0;
}

static void restart_or_fail_call(struct task *task, long call, const struct signal_action *action)
{
    struct registers *regs = &task->cpu.regs;
    long error = -regs->rax;
    if (call < 0 || error < ERESTART_IF_ASKED || error > ERESTART_IF_UNHANDLED)
        return;
    if (action && error != ERESTART_ALWAYS && (error == ERESTART_IF_UNHANDLED || !(action->flags & SA_RESTART))) {
        regs->rax = -EINTR;
    } else {
        regs->rax = call;
        regs->rip -= SYSCALL_SIZE;
        task->restarted = error == ERESTART_IF_UNHANDLED;
    }
}

static void restore_mask(struct task *task)
{
    if (task->restore_mask)
        signal_set_mask(task, task->mask_to_restore);
    task->restore_mask = false;
}

/* CALL is the system call that the task returns from, or negative. */
void signal_deliver(struct task *task, long call)
{
    struct rank *rank = task->rank;
    siginfo_t info;
    if ((long)task->cpu.regs.rax > 0) /* a wait that found something ready lets no signal in */
        restore_mask(task);
    while (!rank->ending && !task->exiting) {
        task->cpu.attention = 0;
        if (rank->stopped && !task->debug.held) {
            task_sleep(task, NEVER);
            continue;
        }
        if (task->debug.held || !signal_take(task, ~task->blocked, &info) || debug_intercepts(task, &info))
            break;
        int number = info.si_signo;
        struct signal_action *action = &rank->actions[number - 1];
        if (ignored(rank, number))
            continue;
        if (!action->handler && SIGNAL_BIT(number) & STOPPING) {
            stop(task, number);
        } else if (!action->handler) {
            core_end_by_signal(task, &info);
        } else {
            restart_or_fail_call(task, call, action);
            call = -1;
            task->restarted = false; /* the next call is the handler's */
            if (!signal_enter_handler(task, action, &info))
                core_end_by_signal(task, &(siginfo_t){.si_signo = SIGSEGV, .si_code = SI_KERNEL});
            task->restore_mask = false;
            signal_set_mask(task, task->blocked | action->mask |
                                      (action->flags & SA_NODEFER ? 0 : SIGNAL_BIT(number)));
            if (action->flags & SA_RESETHAND)
                action->handler = 0;
        }
    }
    restart_or_fail_call(task, call, NULL);
    restore_mask(task);
}

long syscall_rt_sigaction(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    int number = arg[0];
    if (number < 1 || number > 64 || arg[3] != sizeof(uint64_t) || (arg[1] && SIGNAL_BIT(number) & UNBLOCKABLE))
        return -EINVAL;
    struct signal_action *action = &rank->actions[number - 1], old = *action;
    if (arg[1] && copy_in(task, action, arg[1], sizeof *action))
        return -EFAULT;
    action->mask &= ~UNBLOCKABLE;
    if (arg[1] && ignored(rank, number))
        discard_everywhere(rank, SIGNAL_BIT(number));
    return arg[2] ? copy_out(task, arg[2], &old, sizeof old) : 0;
}

long syscall_rt_sigprocmask(struct task *task, const uint64_t *arg)
{
    uint64_t old = task->blocked, set;
    int how = arg[0];
    if (arg[3] != sizeof set)
        return -EINVAL;
    if (arg[1]) {
        if (copy_in(task, &set, arg[1], sizeof set))
            return -EFAULT;
        if (how != SIG_BLOCK && how != SIG_UNBLOCK && how != SIG_SETMASK)
            return -EINVAL;
        signal_set_mask(task, how == SIG_BLOCK ? old | set : how == SIG_UNBLOCK ? old & ~set : set);
    }
    return arg[2] ? copy_out(task, arg[2], &old, sizeof old) : 0;
}

long syscall_rt_sigpending(struct task *task, const uint64_t *arg)
{
    uint64_t set = signal_pending(task) & task->blocked;
    return arg[1] > sizeof set ? -EINVAL : copy_out(task, arg[0], &set, arg[1]);
}

long syscall_pause(struct task *task, const uint64_t *arg)
{
    (void)arg;
    while (!task_interrupted(task))
        task_sleep(task, NEVER);
    return -ERESTART_IF_UNHANDLED;
}

long syscall_rt_sigsuspend(struct task *task, const uint64_t *arg)
{
    if (arg[1] != sizeof task->blocked)
        return -EINVAL;
    return arg[0] ? signal_mask_for_call(task, arg[0]) ?: syscall_pause(task, arg) : -EFAULT;
}

long syscall_rt_sigtimedwait(struct task *task, const uint64_t *arg)
{
    uint64_t set;
    int64_t deadline;
    siginfo_t info;
    if (arg[3] != sizeof set)
        return -EINVAL;
    long result = copy_in(task, &set, arg[0], sizeof set)
                      ?: clock_deadline(task, arg[2], CLOCK_MONOTONIC, false, &deadline);
    if (result)
        return result;
    task->awaited = set & ~UNBLOCKABLE;
    for (bool in_time = true; !result && !signal_take(task, task->awaited, &info);) {
        result = !in_time ? -EAGAIN : task_interrupted(task) ? -EINTR : 0;
        in_time = result || task_sleep(task, deadline);
    }
    task->awaited = 0;
    if (!result && arg[1])
        result = copy_out(task, arg[1], &info, sizeof info);
    return result ?: info.si_signo;
}
