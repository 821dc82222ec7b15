/* OSv has one set of signal handlers for the guest. Here each rank has its own, and each task
 * its own mask and queue. */
#include "host/connection.h"
#include "mm/mm.h"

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

struct queued_signal {
    struct queued_signal *next;
    siginfo_t info;
};

static uint64_t queued(const struct queued_signal *queue)
{
    uint64_t set = 0;
    for (; queue; queue = queue->next)
        set |= SIGNAL_BIT(queue->info.si_signo);
    return set;
}

static bool take_from(struct queued_signal **queue, uint64_t set, siginfo_t *info)
{
    if (!(set &= queued(*queue)))
        return false;
    if (set & SYNCHRONOUS) /* a fault goes first, so that its frame shows where it happened */
        set &= SYNCHRONOUS;
    while ((*queue)->info.si_signo != __builtin_ffsl(set))
        queue = &(*queue)->next;
    struct queued_signal *found = *queue;
    *info = found->info;
    *queue = found->next;
    free(found);
    return true;
}

static bool take(struct task *task, uint64_t set, siginfo_t *info)
{
    return take_from(&task->signals, set, info) || take_from(&task->rank->signals, set, info);
}

static void discard(struct queued_signal **queue, uint64_t set)
{
    for (siginfo_t info; take_from(queue, set, &info);)
        continue;
}

void signal_forget(struct queued_signal **queue)
{
    discard(queue, ~0UL);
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

static void interrupt_one_taker(struct rank *rank, uint64_t set)
{
    struct task *task = rank->tasks;
    while (task && !accepts(task, set))
        task = task->next;
    if (task)
        task_interrupt(task);
}

void signal_send(struct rank *rank, struct task *task, const siginfo_t *info)
{
    int number = info->si_signo;
    struct queued_signal **queue = task ? &task->signals : &rank->signals;
    struct task *receiver = task ? task : rank->tasks;
    if (number < 1 || number > 64) /* it may have come from outside the guest */
        return;
    if (number == SIGKILL)
        rank_end(rank, SIGKILL);
    if (!receiver || (ignored(rank, number) && !(receiver->blocked & SIGNAL_BIT(number))))
        return;
    if (number < FIRST_REALTIME && queued(*queue) & SIGNAL_BIT(number))
        return;
    while (*queue)
        queue = &(*queue)->next;
    *queue = allocate(sizeof **queue);
    (*queue)->info = *info;
    if (!task)
        interrupt_one_taker(rank, SIGNAL_BIT(number));
    else if (accepts(task, SIGNAL_BIT(number)))
        task_interrupt(task);
}

static long send_from(struct task *sender, struct task *target, int number, int code)
{
    if (number < 0 || number > 64)
        return -EINVAL;
    siginfo_t info = {.si_signo = number, .si_code = code};
    info.si_pid = sender->rank->pid;
    info.si_uid = sender->rank->uid;
    if (number)
        signal_send(sender->rank, target, &info);
    return 0;
}

void signal_raise(struct task *task, int number)
{
    send_from(task, task, number, SI_USER);
}

/* A fault cannot be put off: if it is blocked or ignored, it ends the rank. */
void signal_force(struct task *task, int number, int code, uint64_t address)
{
    siginfo_t info = {.si_signo = number, .si_code = code};
    info.si_addr = (void *)address;
    if (task->blocked & SIGNAL_BIT(number) || ignored(task->rank, number))
        rank_end(task->rank, number);
    else
        signal_send(task->rank, task, &info);
}

void signal_set_mask(struct task *task, uint64_t mask)
{
    uint64_t for_any = queued(task->rank->signals), newly_blocked = mask & ~task->blocked;
    task->blocked = mask & ~UNBLOCKABLE;
    if ((for_any | queued(task->signals)) & ~task->blocked)
        task->cpu.attention = 1;
    if (for_any & newly_blocked)
        interrupt_one_taker(task->rank, for_any & newly_blocked);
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
    if (call < 0 || (error != ERESTART_IF_ASKED && error != ERESTART_IF_UNHANDLED))
        return;
    if (action && (error == ERESTART_IF_UNHANDLED || !(action->flags & SA_RESTART))) {
        regs->rax = -EINTR;
    } else {
        regs->rax = call;
        regs->rip -= SYSCALL_SIZE;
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
    while (!rank->ending) {
        task->cpu.attention = 0;
        if (!take(task, ~task->blocked, &info))
            break;
        int number = info.si_signo;
        struct signal_action *action = &rank->actions[number - 1];
        if (ignored(rank, number))
            continue;
        if (!action->handler && SIGNAL_BIT(number) & STOPPING) {
            HOST(task, SYS_kill, VALUE(rank->pid), VALUE(SIGSTOP)); /* answers once continued */
        } else if (!action->handler) {
            rank_end(rank, number);
        } else {
            restart_or_fail_call(task, call, action);
            call = -1;
            if (!signal_enter_handler(task, action, &info))
                rank_end(rank, SIGSEGV);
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
    if (arg[1] && ignored(rank, number)) {
        discard(&rank->signals, SIGNAL_BIT(number));
        for (struct task *other = rank->tasks; other; other = other->next)
            discard(&other->signals, SIGNAL_BIT(number));
    }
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
    uint64_t set = (queued(task->signals) | queued(task->rank->signals)) & task->blocked;
    return copy_out(task, arg[0], &set, sizeof set);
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
    return arg[0] ? signal_mask_for_call(task, arg[0]) ?: syscall_pause(task, arg) : -EFAULT;
}

long syscall_rt_sigtimedwait(struct task *task, const uint64_t *arg)
{
    uint64_t set;
    int64_t deadline;
    siginfo_t info;
    long result = copy_in(task, &set, arg[0], sizeof set)
                      ?: clock_deadline(task, arg[2], CLOCK_MONOTONIC, false, &deadline);
    if (result)
        return result;
    task->awaited = set & ~UNBLOCKABLE;
    while (!result && !take(task, task->awaited, &info))
        result = task_interrupted(task) ? -EINTR : task_sleep(task, deadline) ? 0 : -EAGAIN;
    task->awaited = 0;
    if (!result && arg[1])
        result = copy_out(task, arg[1], &info, sizeof info);
    return result ?: info.si_signo;
}

/* Another rank's pid is its proxy's, which passes the signal on. */
long syscall_kill(struct task *task, const uint64_t *arg)
{
    if ((int)arg[0] == task->rank->pid)
        return send_from(task, NULL, arg[1], SI_USER);
    return HOST(task, SYS_kill, VALUE(arg[0]), VALUE(arg[1]));
}

long syscall_tkill(struct task *task, const uint64_t *arg)
{
    struct task *target = task_find(task->rank, arg[0]);
    return target ? send_from(task, target, arg[1], SI_TKILL) : -ESRCH;
}

long syscall_tgkill(struct task *task, const uint64_t *arg)
{
    return (int)arg[0] == task->rank->pid ? syscall_tkill(task, arg + 1) : -ESRCH;
}

long syscall_rt_sigqueueinfo(struct task *task, const uint64_t *arg)
{
    siginfo_t info;
    if (copy_in(task, &info, arg[2], sizeof info))
        return -EFAULT;
    if ((int)arg[0] != task->rank->pid)
        return HOST(task, SYS_rt_sigqueueinfo, VALUE(arg[0]), VALUE(arg[1]), INPUT(&info, sizeof info));
    if ((info.si_signo = arg[1]) < 0 || info.si_signo > 64)
        return -EINVAL;
    if (info.si_signo)
        signal_send(task->rank, NULL, &info);
    return 0;
}
