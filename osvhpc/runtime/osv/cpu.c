/* On Linux a fault ends one process; on OSv it ends the guest. This puts entry.S in front of
 * OSv's system call and interrupt handlers, so that a rank's faults become its signals. */
#include "cpu.h"

#include <cpuid.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "util.h"

#define MSR_LSTAR 0xc0000082
#define MSR_FMASK 0xc0000084
#define RFLAGS_TF_IF_DF 0x700

#define SAME_OFFSET(field, offset) _Static_assert(offsetof(struct cpu, field) == offset, #field)
SAME_OFFSET(regs.rsp, CPU_RSP);
SAME_OFFSET(regs.rip, CPU_RIP);
SAME_OFFSET(fs, CPU_FS);
SAME_OFFSET(kernel_gs, CPU_KERNEL_GS);
SAME_OFFSET(address, CPU_ADDRESS);
SAME_OFFSET(mxcsr, CPU_MXCSR);
SAME_OFFSET(fpu, CPU_FPU);

struct gate {
    uint16_t low, selector, flags, middle;
    uint64_t high;
};

struct __attribute__((packed)) table_register {
    uint16_t limit;
    struct gate *gates;
};

#pragma GCC visibility push(hidden)
extern const char cpu_trap_stubs[], cpu_syscall_entry[], cpu_trap_handled[], cpu_trap_failed[];
#pragma GCC visibility pop
uint64_t cpu_osv_traps[256], cpu_osv_syscall;
int cpu_count;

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
    greg_t *rip = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    if (*rip != (greg_t)cpu_trap_handled)
        die("signal %d outside a rank, at %#llx for address %p", number, *rip, info->si_addr);
    *rip = (greg_t)cpu_trap_failed;
}

void cpu_pin(int cpu)
{
    cpu_set_t set = {0};
    for (int i = 0; i < cpu_count; i++)
        if (cpu < 0 || cpu == i)
            CPU_SET(i, &set);
    if (pthread_setaffinity_np(pthread_self(), sizeof set, &set))
        die("cannot move to CPU %d", cpu);
}

void cpu_reset_fpu(struct cpu *cpu)
{
    memset(cpu->fpu, 0, FPU_SIZE);
    memcpy(cpu->fpu + 24, &(uint32_t){DEFAULT_MXCSR}, 4);
}

void cpu_install(void)
{
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE) ||
        !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_FSGSBASE))
        die("this CPU lacks XSAVE or FSGSBASE; give QEMU -cpu max or -cpu host, or use --guest linux");
    cpu_count = sysconf(_SC_NPROCESSORS_ONLN);

    struct sigaction action = {.sa_sigaction = on_bad_address, .sa_flags = SA_SIGINFO};
    if (sigaction(SIGSEGV, &action, NULL) || sigaction(SIGBUS, &action, NULL))
        die("cannot catch page faults");

    struct table_register theirs, ours = {256 * sizeof(struct gate) - 1, NULL};
    __asm__ volatile("sidt %0" : "=m"(theirs));
    ours.gates = allocate(ours.limit + 1);
    for (int vector = 0; vector < 256; vector++) {
        struct gate gate = theirs.gates[vector];
        uint64_t stub = (uint64_t)cpu_trap_stubs + vector * TRAP_STUB_SIZE;
        cpu_osv_traps[vector] = gate.high << 32 | (uint64_t)gate.middle << 16 | gate.low;
        ours.gates[vector] = (struct gate){stub, gate.selector, gate.flags, stub >> 16, stub >> 32};
    }
    cpu_osv_syscall = read_msr(MSR_LSTAR);
    for (int cpu = 0; cpu < cpu_count; cpu++) {
        cpu_pin(cpu);
        __asm__ volatile("lidt %0" : : "m"(ours) : "memory");
        write_msr(MSR_LSTAR, (uint64_t)cpu_syscall_entry);
        write_msr(MSR_FMASK, RFLAGS_TF_IF_DF);
    }
    cpu_pin(-1);
}
