/* OSv has no ptrace. A debugger holds a task on its way back to the process's code, where all its
 * registers are in its struct cpu. */
#include "debug.h"

#include <elf.h>
#include <sys/user.h>

#include "mm/mm.h"
#include "sys/debugging.h"
#include "sys/process.h"

#define TRAP_FLAG 0x100UL
#define CHANGEABLE_FLAGS 0xcd5UL /* the arithmetic flags and the direction */
#define LINUX_CS 0x33            /* gdb tells a 64-bit process by it */
#define LINUX_SS 0x2b
#define X87_AND_SSE 3
#define EACH_REGISTER(X) X(r8) X(r9) X(r10) X(r11) X(r12) X(r13) X(r14) X(r15) \
    X(rdi) X(rsi) X(rbp) X(rbx) X(rdx) X(rax) X(rcx) X(rsp) X(rip)

/* Holds a process, so that its status can be had after its parent has waited for it. */
static struct session {
    struct session *next;
    struct rank *rank;
} *sessions;

struct debug_thread debug_describe(struct task *task)
{
    struct debug_thread thread = {.id = task->tid, .stopped = task->debug.parked, .signal = task->debug.cause.si_signo};
    struct user_regs_struct theirs = {.eflags = task->cpu.regs.rflags & ~TRAP_FLAG, .fs_base = task->cpu.fs,
                                      .cs = LINUX_CS, .ss = LINUX_SS, .orig_rax = -1};
    memcpy(thread.name, task->name, sizeof thread.name);
    if (task->in_rank_code)
        return thread;
#define GET(name) theirs.name = task->cpu.regs.name;
    EACH_REGISTER(GET)
    memcpy(thread.registers, &theirs, sizeof theirs);
    xstate_publish(task->cpu.xstate);
    memcpy(thread.fpu, task->cpu.xstate, offsetof(struct xstate, unused));
    return thread;
}

static long set_registers(struct rank *rank, const struct debug_thread *thread)
{
    struct task *task = task_find(rank, thread->id);
    struct user_regs_struct theirs;
    memcpy(&theirs, thread->registers, sizeof theirs);
    if (!task || !task->debug.parked)
        return task ? -EBUSY : -ESRCH;
    if ((theirs.rip | theirs.fs_base) >> 47)
        return -EINVAL;
    task->restarted &= theirs.rip == task->cpu.regs.rip;
#define SET(name) task->cpu.regs.name = theirs.name;
    EACH_REGISTER(SET)
    task->cpu.regs.rflags = (theirs.eflags & CHANGEABLE_FLAGS) | DEFAULT_RFLAGS;
    task->cpu.fs = theirs.fs_base;
    memcpy(task->cpu.xstate, thread->fpu, offsetof(struct xstate, unused));
    task->cpu.xstate->in_use |= X87_AND_SSE;
    xstate_sanitize(task->cpu.xstate);
    return 0;
}

bool debug_wants(struct rank *rank, int number)
{
    return rank->debugged && debug_stops_for(number);
}

bool debug_intercepts(struct task *task, const siginfo_t *info)
{
    if (!debug_wants(task->rank, info->si_signo) || task->debug.to_deliver == info->si_signo)
        return false;
    task->debug.cause = *info;
    return task->debug.held = true;
}

static void deliver(struct task *task, siginfo_t cause)
{
    int number = task->debug.to_deliver;
    if (number == cause.si_signo && cause.si_code > 0)
        signal_force(task, number, cause.si_code, (uint64_t)cause.si_addr);
    else if (number == cause.si_signo)
        signal_send(task->rank, task, &cause);
    else
        signal_raise(task, number);
    signal_deliver(task, -1);
}

void debug_pause(struct task *task, bool after_call)
{
    struct task_debug *debug = &task->debug;
    if (debug->stepping && after_call && !debug->held) /* the call's instruction clears the trap flag */
        debug_intercepts(task, &(siginfo_t){.si_signo = SIGTRAP, .si_code = TRAP_TRACE});
    while (debug->held && !task->rank->ending && !task->exiting) {
        for (debug->parked = true; debug->held && !task->rank->ending && !task->exiting;)
            task_sleep(task, NEVER);
        siginfo_t cause = debug->cause;
        debug->parked = false;
        debug->cause.si_signo = 0;
        if (debug->to_deliver)
            deliver(task, cause);
        debug->to_deliver = 0;
        task->cpu.attention = 1; /* other signals may have come */
    }
    task->cpu.regs.rflags = (task->cpu.regs.rflags & ~TRAP_FLAG) | (debug->stepping ? TRAP_FLAG : 0);
}

static void resume(struct task *task, const struct debug_action *action)
{
    task->debug.held = false;
    task->debug.stepping = action->step;
    task->debug.to_deliver = task->debug.parked && action->signal <= SIGNAL_COUNT ? action->signal : 0;
    task_wake(task);
}

static long resume_all(struct rank *rank, const struct debug_action *actions, size_t count, bool detach)
{
    for (struct task *task = rank->tasks; detach && task; task = task->next)
        resume(task, &(struct debug_action){0});
    for (struct task *task; count--; actions++)
        if ((task = task_find(rank, actions->thread)))
            resume(task, actions);
    rank->debugged = !detach;
    return 0;
}

static long describe_threads(struct rank *rank, bool stop, struct buffer *output)
{
    for (struct task *task = rank->tasks; task; task = task->next) {
        if (stop && !task->debug.held) {
            task->debug.held = true;
            task_interrupt(task);
        }
        struct debug_thread thread = debug_describe(task);
        thread.signal = thread.stopped && task->debug.held ? thread.signal : 0;
        thread.stopped &= task->debug.held;
        buffer_add(output, &thread, sizeof thread);
    }
    return 0;
}

static long access_memory(struct rank *rank, const struct debug_command *command, const char *data, struct buffer *output)
{
    for (size_t done = 0, part; done < command->size; done += part) {
        part = command->size - done;
        char *memory = rank->ending ? NULL : data ? memory_span_forced(rank, command->address + done, &part)
                                                  : memory_span(rank, command->address + done, &part, PROT_READ);
        if (!memory)
            return -EFAULT;
        if (data)
            memcpy(memory, data + done, part);
        else
            buffer_add(output, memory, part);
    }
    return 0;
}

size_t auxiliary_size(const struct rank *rank)
{
    size_t words = 2;
    while (rank->auxiliary[words - 2] != AT_NULL)
        words += 2;
    return words * sizeof *rank->auxiliary;
}

static long perform(struct rank *rank, const struct debug_command *command, const void *data, struct buffer *output)
{
    bool asks_for_threads = command->operation == DEBUG_THREADS || command->operation == DEBUG_STOP;
    if (rank->ending || !rank->tasks)
        return asks_for_threads && rank->ending ? rank->status : -ESRCH;
    switch (command->operation) {
    case DEBUG_ATTACH:
        rank->debugged = true;
        buffer_add(output, rank->program, strlen(rank->program) + 1);
        buffer_add(output, rank->auxiliary, auxiliary_size(rank));
        return 0;
    case DEBUG_THREADS:
    case DEBUG_STOP:
        return describe_threads(rank, command->operation == DEBUG_STOP, output);
    case DEBUG_READ:
    case DEBUG_WRITE:
        return access_memory(rank, command, command->operation == DEBUG_WRITE ? data : NULL, output);
    case DEBUG_SET_REGISTERS:
        return set_registers(rank, data);
    case DEBUG_RESUME:
    case DEBUG_DETACH:
        return resume_all(rank, data, command->size / sizeof(struct debug_action), command->operation == DEBUG_DETACH);
    case DEBUG_KILL:
        rank_end(rank, SIGKILL);
        return 0;
    default:
        return -EINVAL;
    }
}

long debug_perform(const struct debug_command *command, const void *data, struct buffer *output)
{
    struct session **slot = &sessions, *session;
    while (*slot && (*slot)->rank->pid != (int)command->process)
        slot = &(*slot)->next;
    struct rank *rank = *slot ? (*slot)->rank : command->operation == DEBUG_ATTACH ? rank_find(command->process) : NULL;
    if (!rank)
        return -ESRCH;
    if (!*slot)
        (*slot = allocate(sizeof **slot))->rank = rank;
    pthread_mutex_lock(&rank->lock);
    long result = perform(rank, command, data, output);
    bool is_over = !rank->debugged || (rank->ending && command->operation != DEBUG_THREADS);
    pthread_mutex_unlock(&rank->lock);
    if (is_over) {
        *slot = (session = *slot)->next;
        free(session);
        rank_put(rank);
    }
    return result;
}

static bool is_led_by(const struct rank *rank, const void *leader)
{
    return rank->leader == leader;
}

long debug_list(struct rank_record *record, struct buffer *output)
{
    struct rank **family = processes_where(is_led_by, record->rank), **each = family;
    while (*each)
        each++;
    while (each-- > family) { /* the oldest first */
        struct debug_thread found = {.id = (*each)->pid};
        pthread_mutex_lock(&(*each)->lock);
        if ((*each)->tasks) {
            memcpy(found.name, (*each)->tasks->name, sizeof found.name);
            buffer_add(output, &found, sizeof found);
        }
        pthread_mutex_unlock(&(*each)->lock);
    }
    processes_put(family);
    return 0;
}
