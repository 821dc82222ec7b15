/* OSv never changes page tables when it changes threads. So a CPU gets a process's tables just as it
 * enters that process's code, and keeps them until it enters another's. The runtime reaches a
 * process's memory only by its physical addresses, so stale entries do no harm in between. */
#include <sched.h>

#include "mm/page_table.h"

#define MOST_CPUS 64 /* OSv's own limit */

static struct loaded {
    const struct page_table *table;
    uint64_t changes;
} __attribute__((aligned(64))) on_cpu[MOST_CPUS];

static void load_root(uint64_t physical)
{
    __asm__ volatile("mov %0, %%cr3" : : "r"(physical) : "memory");
}

static bool catch_up(const struct page_table *table, uint64_t from, uint64_t to)
{
    if (to - from >= CHANGES_LISTED)
        return false;
    for (uint64_t each = from; each < to; each++)
        __asm__ volatile("invlpg (%0)" : : "r"(table->changed[each % CHANGES_LISTED]) : "memory");
    return table->changes - from < CHANGES_LISTED; /* or the list was overwritten meanwhile */
}

/* arch/entry.S calls this with interrupts off. After it, OSv's own code may be out of reach. */
void paging_enter(struct cpu *cpu)
{
    struct loaded *here = &on_cpu[sched_getcpu()];
    const struct page_table *table = cpu->page_table;
    uint64_t kernel = pages_kernel_root();
    uint64_t changes = table ? table->changes : 0, cr3 = table ? table->cr3 : kernel;
    /* A native program may have the lowest addresses, as a process does. */
    cpu->kernel_cr3 = cr3 & HIDES_KERNEL || cpu_has_native_programs ? kernel : 0;
    if (!table || here->table != table || (changes != here->changes && !catch_up(table, here->changes, changes)) ||
        cpu->kernel_cr3)
        load_root(cr3 & ENTRY_ADDRESS);
    *here = (struct loaded){cpu->kernel_cr3 ? NULL : table, changes};
}

void paging_leave_here(void)
{
    load_root(pages_kernel_root());
}
