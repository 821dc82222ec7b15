/* Linux turns a program's fault into a signal, and OSv has no hook for doing so. This copies OSv's
 * interrupt table, with a stub of arch/entry.S in front of each handler. */
#include "arch/cpu.h"
#include "compat/kernel.h"
#include "util.h"

#define VECTORS 256
#define GATE_KIND 0xff00
#define INTERRUPT_GATE 0x8e00 /* present, and entered with interrupts off */
#define GATE_STACK 7
#define FIRST_INTERRUPT 32
#define BREAKPOINT 3
#define OPEN_TO_RING_3 0x6000

struct gate {
    uint16_t low, selector, flags, middle;
    uint64_t high;
};

struct __attribute__((packed)) table_register {
    uint16_t limit;
    struct gate *gates;
};

extern const char cpu_trap_stubs[] __attribute__((visibility("hidden")));
uint64_t cpu_osv_traps[VECTORS]; /* OSv's handlers, to which the stubs jump */

static struct table_register wrap_handlers(void)
{
    struct table_register theirs, ours = {VECTORS * sizeof(struct gate) - 1, NULL};
    __asm__ volatile("sidt %0" : "=m"(theirs));
    require_of_osv(theirs.limit == ours.limit, "its interrupt table has another size");
    ours.gates = allocate(ours.limit + 1);
    for (int vector = 0; vector < VECTORS; vector++) {
        struct gate gate = theirs.gates[vector];
        uint64_t stub = (uint64_t)cpu_trap_stubs + vector * TRAP_STUB_SIZE;
        /* OSv gives the CPU no stack for a change of rings, so each handler needs its own. */
        if (gate.flags || vector >= FIRST_INTERRUPT)
            require_of_osv((gate.flags & GATE_KIND) == INTERRUPT_GATE && gate.flags & GATE_STACK,
                           "its interrupt gates have another form");
        gate.flags |= vector == BREAKPOINT ? OPEN_TO_RING_3 : 0;
        cpu_osv_traps[vector] = gate.high << 32 | (uint64_t)gate.middle << 16 | gate.low;
        ours.gates[vector] = (struct gate){stub, gate.selector, gate.flags, stub >> 16, stub >> 32};
    }
    return ours;
}

void interrupt_table_install_here(void)
{
    static struct table_register wrapped; /* all CPUs share one table */
    uint64_t gs;
    if (!wrapped.gates)
        wrapped = wrap_handlers();
    /* The stubs take an odd GS to mean that a rank's code was running. */
    __asm__ volatile("rdgsbase %0" : "=r"(gs));
    require_of_osv(!(gs & 1), "it has an odd address in GS");
    __asm__ volatile("lidt %0" : : "m"(wrapped) : "memory");
}
