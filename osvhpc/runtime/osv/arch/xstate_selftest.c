/* OSv enables no registers beyond AVX's, although CPUID offers them, and libraries trust CPUID.
 * This enables each further unit that works on this very CPU, and tells the host of the others. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "arch/cpu.h"
#include "sys/rank.h"
#include "routes.h"

#define TILES 8
#define TILE_ROWS 16
#define TILE_ROW_BYTES 64

#pragma GCC visibility push(hidden)
extern const char probe_start[], probe_no_instruction[], probe_avx512[], probe_amx[];
#pragma GCC visibility pop

static const struct unit {
    const char *name; /* guests/osv/vector_support.py knows these */
    uint64_t components, patterned;
    const char *instruction;
} units[] = {
    {"mpx", XSTATE_MPX, 1 << 3, probe_no_instruction},
    {"pkru", XSTATE_PKRU, XSTATE_PKRU, probe_no_instruction},
    {"avx512", XSTATE_AVX512, XSTATE_AVX512, probe_avx512},
    {"amx", XSTATE_AMX, XSTATE_AMX, probe_amx},
};

static uint8_t *component_of(struct xstate *state, unsigned component, size_t *size)
{
    size_t offset = xstate_offset(component);
    *size = 1UL << component == XSTATE_PKRU ? sizeof(uint32_t) : xstate_size(1UL << component) - offset;
    return (uint8_t *)state + offset;
}

static void fill(struct xstate *state, uint64_t components)
{
    state->in_use = components;
    for (size_t size; components; components &= components - 1) {
        unsigned component = __builtin_ctzl(components);
        uint8_t *bytes = component_of(state, component, &size);
        if (1UL << component != XSTATE_TILE_CONFIG) {
            for (size_t i = 0; i < size; i++)
                bytes[i] = component + 7 * i + i / 251;
            continue;
        }
        bytes[0] = 1; /* the palette; then each tile gets its full size */
        for (int tile = 0; tile < TILES; tile++)
            bytes[16 + 2 * tile] = TILE_ROW_BYTES, bytes[48 + tile] = TILE_ROWS;
    }
}

static bool are_equal(struct xstate *one, struct xstate *other, uint64_t components)
{
    for (size_t size; components; components &= components - 1) {
        unsigned component = __builtin_ctzl(components);
        uint8_t *bytes = component_of(one, component, &size);
        if (memcmp(bytes, component_of(other, component, &size), size))
            return false;
    }
    return true;
}

/* The probe uses OSv's own page tables, whose pages are open to ring 3. */
static int run(struct cpu *cpu)
{
    int reason = cpu_run(cpu);
    if (reason != LEFT_FOR_FAULT || !cpu->address || cpu->address != cpu->regs.r8)
        return reason;
    *(volatile char *)cpu->address = 0;
    return cpu_run(cpu);
}

static void start_probe(struct cpu *cpu, const struct unit *unit, struct xstate *load, struct xstate *store,
                        void *page)
{
    cpu->regs = (struct registers){
        .rip = (uint64_t)probe_start, .rflags = DEFAULT_RFLAGS, .rbx = unit->components,
        .rdi = (uint64_t)load, .rsi = (uint64_t)store, .r8 = (uint64_t)page,
        .r9 = (uint64_t)unit->instruction};
}

/* Runs arch/xstate_probe.S as a rank's thread. It loads a pattern, takes a page fault, executes one of the
 * unit's instructions and makes a system call. Another thread then has the CPU, and after that
 * the pattern must still be there. */
static bool works(const struct unit *unit)
{
    struct cpu probe = {.xstate = xstate_allocate()}, other = {.xstate = xstate_allocate()};
    struct xstate *pattern = xstate_allocate(), *found = xstate_allocate(), *empty = xstate_allocate();
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    fill(pattern, unit->patterned);
    start_probe(&probe, unit, pattern, found, page);
    start_probe(&other, &(struct unit){.components = unit->components, .instruction = probe_no_instruction},
                empty, empty, page);
    bool good = run(&probe) == LEFT_FOR_CALL && run(&other) == LEFT_FOR_CALL &&
                run(&probe) == LEFT_FOR_CALL && are_equal(pattern, found, unit->patterned);
    munmap(page, PAGE);
    free(probe.xstate), free(other.xstate), free(pattern), free(found), free(empty);
    return good;
}

/* A bad address must come back as the thread's own fault. */
static bool faults_return(void)
{
    struct cpu probe = {.xstate = xstate_allocate()};
    start_probe(&probe, &(struct unit){.instruction = probe_no_instruction}, probe.xstate, probe.xstate, NULL);
    bool returns = run(&probe) == LEFT_FOR_FAULT && !probe.address;
    free(probe.xstate);
    return returns;
}

static bool is_offered(const struct unit *unit)
{
    return (xstate_offered() & unit->components) == unit->components;
}

void selftest_run(void)
{
    require_of_osv(faults_return(), "it does not hand a bad address back as a signal");
    for (const struct unit *unit = units; unit < units + COUNT(units); unit++) {
        if (!is_offered(unit))
            continue;
        cpu_enable_here(xstate_enabled | unit->components);
        if (!works(unit))
            cpu_enable_here(xstate_enabled & ~unit->components);
    }
}

void selftest_describe(const struct request *request, struct response *response)
{
    const char *comma = "";
    (void)request;
    buffer_print(&response->body, "{");
    for (const struct unit *unit = units; unit < units + COUNT(units); unit++) {
        if (!is_offered(unit))
            continue;
        buffer_print(&response->body, "%s\"%s\": %s", comma, unit->name,
                     xstate_enabled & unit->components ? "true" : "false");
        comma = ", ";
    }
    buffer_print(&response->body, "}");
}
