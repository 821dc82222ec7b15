/* On Linux a fault ends one process; on OSv it ends the guest. This puts arch/entry.S in front of
 * OSv's system call and interrupt handlers, so that a rank's faults become its signals. */
#include "arch/cpu.h"

#include <cpuid.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "compat/kernel.h"
#include "util.h"

#define MSR_LSTAR 0xc0000082
#define MSR_FMASK 0xc0000084
#define CLEARED_BY_SYSCALL 0x44700 /* the flags AC, NT, DF, IF and TF */

#define SAME_OFFSET(field, offset) _Static_assert(offsetof(struct cpu, field) == offset, #field)
SAME_OFFSET(regs.rsp, CPU_RSP);
SAME_OFFSET(regs.rip, CPU_RIP);
SAME_OFFSET(fs, CPU_FS);
SAME_OFFSET(kernel_gs, CPU_KERNEL_GS);
SAME_OFFSET(address, CPU_ADDRESS);
SAME_OFFSET(attention, CPU_ATTENTION);
SAME_OFFSET(xstate, CPU_XSTATE);
SAME_OFFSET(kernel_cr3, CPU_KERNEL_CR3);

#pragma GCC visibility push(hidden)
extern const char cpu_syscall_entry[];
#pragma GCC visibility pop
uint64_t cpu_osv_syscall;
int cpu_count;
/* If set, arch/entry.S enables the registers beyond AVX's only while a rank's code runs. That costs
 * two VM exits each time, but a native program cannot use registers that OSv would not save. */
bool cpu_has_native_programs;

static uint64_t read_msr(uint32_t number)
{
    uint32_t low, high;
    __asm__ volatile("rdmsr" : "=a"(low), "=d"(high) : "c"(number));
    return (uint64_t)high << 32 | low;
}

static void write_msr(uint32_t number, uint64_t value)
{
    __asm__ volatile("wrmsr" : : "c"(number), "a"((uint32_t)value), "d"(value >> 32));
}

/* OSv found no page for an address. */
static void on_bad_address(int number, siginfo_t *info, void *context)
{
    greg_t rip = ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    die("signal %d outside a rank, at %#llx for address %p", number, rip, info->si_addr);
}

static void set_affinity(pthread_t thread, int cpu)
{
    cpu_set_t set = {0};
    for (int i = 0; i < cpu_count; i++)
        if (cpu < 0 || cpu == i)
            CPU_SET(i, &set);
    if (pthread_setaffinity_np(thread, sizeof set, &set))
        die("cannot move to CPU %d", cpu);
}

struct move {
    pthread_t thread;
    int cpu;
    atomic_bool is_ready, is_done;
};

static void *make_move(void *argument)
{
    struct move *move = argument;
    while (!move->is_ready)
        sched_yield();
    set_affinity(move->thread, move->cpu);
    move->is_done = true;
    return NULL;
}

/* A thread of OSv's that moves itself changes the new CPU's list of timers while that CPU may be using
 * it. So another thread moves this one, which stays runnable, as if OSv's load balancer had taken it. */
void cpu_pin(int cpu)
{
    int here = sched_getcpu();
    set_affinity(pthread_self(), cpu < 0 ? cpu : here);
    if (cpu < 0 || cpu == here)
        return;
    struct move move = {.thread = pthread_self(), .cpu = cpu};
    start_thread(make_move, &move, here);
    move.is_ready = true;
    while (!move.is_done)
        sched_yield();
}

static void write_xcr0(uint64_t components)
{
    __asm__ volatile("xsetbv" : : "c"(0), "a"((uint32_t)components), "d"(0) : "memory");
}

static void set_kernel_xcr0(void)
{
    write_xcr0(xstate_enabled & (cpu_has_native_programs ? XSTATE_OF_OSV : ~0UL));
}

void cpu_enable_here(uint64_t components)
{
    xstate_enabled = components;
    set_kernel_xcr0();
}

static void narrow_all_cpus(void)
{
    cpu_has_native_programs = true;
    for (int cpu = 0; cpu < cpu_count; cpu++) {
        cpu_pin(cpu);
        set_kernel_xcr0();
        paging_leave_here();
    }
    if (cpu_count)
        cpu_pin(-1);
}

void cpu_admit_native_programs(void)
{
    static struct once once = ONCE_INITIALIZER;
    run_once_only(&once, narrow_all_cpus);
}

static void require_features(void)
{
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE) ||
        !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_FSGSBASE) ||
        !__get_cpuid_count(0xd, 1, &a, &b, &c, &d) || !(a & bit_XSAVEOPT))
        die("this CPU lacks XSAVEOPT or FSGSBASE; give QEMU -cpu max or -cpu host, or use --guest linux");
}

void cpu_install(void)
{
    require_features();
    xstate_measure();
    fpu_hooks_install();
    cpu_count = sysconf(_SC_NPROCESSORS_ONLN);

    struct sigaction action = {.sa_sigaction = on_bad_address, .sa_flags = SA_SIGINFO};
    if (sigaction(SIGSEGV, &action, NULL) || sigaction(SIGBUS, &action, NULL))
        die("cannot catch page faults");

    sched_getcpu(); /* paging_enter cannot wait for OSv to look that function up */
    cpu_osv_syscall = read_msr(MSR_LSTAR);
    for (int cpu = 0; cpu < cpu_count; cpu++) {
        cpu_pin(cpu);
        interrupt_table_install_here();
        user_mode_install_here();
        write_msr(MSR_LSTAR, (uint64_t)cpu_syscall_entry);
        write_msr(MSR_FMASK, CLEARED_BY_SYSCALL);
        if (!cpu)
            selftest_run();
        set_kernel_xcr0();
    }
    cpu_pin(-1);
}
