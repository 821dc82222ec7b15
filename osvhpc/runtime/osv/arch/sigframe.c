/* OSv's signal frames are its own. These are Linux's, which glibc, backtraces and C++ unwinding
 * read, and they carry the signal that Linux would send for each fault. */
#include "mm/mm.h"
#include "sys/timer.h"

#define RED_ZONE 128
#define USER_RFLAGS 0xcd5 /* the arithmetic flags and the direction */
#define SMALLEST_STACK 2048
#define CONTEXT_HAS_XSTATE 1
#define XSTATE_END_MAGIC 0x46505845

enum { DIVIDE = 0, DEBUG = 1, BREAKPOINT = 3, BAD_OPCODE = 6, NO_SEGMENT = 11, STACK_FAULT = 12,
       PAGE_FAULT = 14, X87 = 16, ALIGNMENT = 17, SIMD = 19 };
enum { FAULT_WRITE = 2, FAULT_FETCH = 16 };

struct context {
    uint64_t flags, link;
    stack_t stack;
    struct registers regs;
    uint64_t segments, error, trap, old_mask, address, fpu, reserved[8];
    uint64_t mask;
};

struct frame {
    uint64_t return_address;
    struct context context;
    siginfo_t info;
};

static bool on_signal_stack(const struct task *task)
{
    return task->cpu.regs.rsp - (uint64_t)task->signal_stack.ss_sp - 1 < task->signal_stack.ss_size;
}

size_t signal_frame_size(void)
{
    return sizeof(struct frame) + xstate_size(xstate_enabled) + 2 * _Alignof(struct xstate);
}

bool signal_enter_handler(struct task *task, const struct signal_action *action, const siginfo_t *info)
{
    struct cpu *cpu = &task->cpu;
    uint64_t top = cpu->regs.rsp - RED_ZONE;
    uint64_t stack = (uint64_t)task->signal_stack.ss_sp;
    bool is_nested = on_signal_stack(task);
    bool enters = action->flags & SA_ONSTACK && task->signal_stack.ss_size && !is_nested;
    if (enters)
        top = stack + task->signal_stack.ss_size;
    size_t size = xstate_publish(cpu->xstate);
    uint64_t fpu = ROUND_DOWN(top - size - sizeof(uint32_t), 64UL);
    uint64_t bottom = ROUND_DOWN(fpu - sizeof(struct frame), 16UL) - 8;
    struct frame frame = {
        .return_address = action->restorer,
        .context = {.flags = CONTEXT_HAS_XSTATE, .stack = task->signal_stack, .regs = cpu->regs,
                    .error = cpu->error, .trap = cpu->trap, .address = cpu->address, .fpu = fpu,
                    .mask = task->restore_mask ? task->mask_to_restore : task->blocked},
        .info = *info,
    };
    if (((enters || is_nested) && bottom <= stack) || copy_out(task, fpu, cpu->xstate, size) ||
        copy_out(task, fpu + size, &(uint32_t){XSTATE_END_MAGIC}, sizeof(uint32_t)) ||
        copy_out(task, bottom, &frame, sizeof frame))
        return false;
    cpu->regs.rsp = bottom;
    cpu->regs.rip = action->handler;
    cpu->regs.rflags = DEFAULT_RFLAGS;
    cpu->regs.rax = 0;
    cpu->regs.rdi = info->si_signo;
    cpu->regs.rsi = bottom + offsetof(struct frame, info);
    cpu->regs.rdx = bottom + offsetof(struct frame, context);
    xstate_reset(cpu->xstate);
    return true;
}

/* The handler may have changed any of it. */
static long load_xstate(struct task *task, uint64_t from)
{
    struct xstate *state = task->cpu.xstate;
    long error = from ? copy_in(task, state, from, sizeof *state) : 0;
    xstate_sanitize(state);
    if (from && !error)
        error = copy_in(task, state + 1, from + sizeof *state, xstate_size(state->in_use) - sizeof *state);
    if (!from || error)
        xstate_reset(state);
    return error;
}

long syscall_rt_sigreturn(struct task *task, const uint64_t *arg)
{
    struct cpu *cpu = &task->cpu;
    struct context context;
    (void)arg;
    if (copy_in(task, &context, cpu->regs.rsp, sizeof context) || context.regs.rip >> 47 ||
        load_xstate(task, context.fpu)) {
        rank_end(task->rank, SIGSEGV);
        return 0;
    }
    cpu->regs = context.regs;
    cpu->regs.rflags = (context.regs.rflags & USER_RFLAGS) | DEFAULT_RFLAGS;
    signal_set_mask(task, context.mask);
    timers_handler_returned(task);
    return cpu->regs.rax;
}

long syscall_sigaltstack(struct task *task, const uint64_t *arg)
{
    stack_t old = task->signal_stack, wanted;
    old.ss_flags |= on_signal_stack(task) ? SS_ONSTACK : 0;
    if (arg[0]) {
        if (copy_in(task, &wanted, arg[0], sizeof wanted))
            return -EFAULT;
        if (on_signal_stack(task))
            return -EPERM;
        if (wanted.ss_flags && wanted.ss_flags != SS_DISABLE && wanted.ss_flags != SS_ONSTACK)
            return -EINVAL;
        wanted.ss_flags &= SS_DISABLE;
        if (wanted.ss_flags & SS_DISABLE)
            wanted = (stack_t){.ss_flags = SS_DISABLE};
        else if (wanted.ss_size < SMALLEST_STACK)
            return -ENOMEM;
        task->signal_stack = wanted;
    }
    return arg[1] ? copy_out(task, arg[1], &old, sizeof old) : 0;
}

static int float_code(unsigned raised)
{
    return raised & 1 ? FPE_FLTINV : raised & 4 ? FPE_FLTDIV : raised & 8 ? FPE_FLTOVF
           : raised & 0x12 ? FPE_FLTUND : FPE_FLTRES;
}

static void from_page_fault(struct task *task)
{
    struct cpu *cpu = &task->cpu;
    int needed = cpu->error & FAULT_FETCH ? PROT_EXEC : cpu->error & FAULT_WRITE ? PROT_WRITE : PROT_READ;
    enum fault fault = memory_fault(task->rank, cpu->address, needed);
    if (fault == FAULT_PAST_END)
        signal_force(task, SIGBUS, BUS_ADRERR, cpu->address);
    else if (fault != FAULT_HANDLED)
        signal_force(task, SIGSEGV, fault == FAULT_DENIED ? SEGV_ACCERR : SEGV_MAPERR, cpu->address);
}

void signal_from_fault(struct task *task)
{
    struct cpu *cpu = &task->cpu;
    uint64_t rip = cpu->regs.rip;
    switch (cpu->trap) {
    case PAGE_FAULT:
        from_page_fault(task);
        break;
    case DIVIDE:
        signal_force(task, SIGFPE, FPE_INTDIV, rip);
        break;
    case X87:
        signal_force(task, SIGFPE, float_code(cpu->xstate->x87_status & ~cpu->xstate->x87_control), rip);
        break;
    case SIMD:
        signal_force(task, SIGFPE, float_code(cpu->xstate->mxcsr & ~(cpu->xstate->mxcsr >> 7)), rip);
        break;
    case BAD_OPCODE:
        signal_force(task, SIGILL, ILL_ILLOPN, rip);
        break;
    case DEBUG:
    case BREAKPOINT:
        signal_force(task, SIGTRAP, SI_KERNEL, 0);
        break;
    case NO_SEGMENT:
    case STACK_FAULT:
    case ALIGNMENT:
        signal_force(task, SIGBUS, SI_KERNEL, 0);
        break;
    default:
        signal_force(task, SIGSEGV, SI_KERNEL, 0);
    }
}
