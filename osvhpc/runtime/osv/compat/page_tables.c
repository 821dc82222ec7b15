/* OSv v0.57.0 leaves shared memory in the page tables when it is unmapped. Whatever is mapped
 * there next then writes to pages that the kernel has handed on, and the page pool breaks. */
#include "compat/osv_symbols.h"
#include "mm/mm.h"

#define PRESENT 1
#define ADDRESS_BITS 0x000ffffffffff000UL

/* The last level's entry for an address, if there is one. */
static volatile uint64_t *entry_for(uint64_t address)
{
    uint64_t entry;
    __asm__ volatile("mov %%cr3, %0" : "=r"(entry));
    for (int shift = 39;; shift -= 9) {
        volatile uint64_t *table = osv_virtual_address(entry & ADDRESS_BITS);
        if (shift == 12)
            return &table[address >> shift & 511];
        if (!((entry = table[address >> shift & 511]) & PRESENT))
            return NULL;
    }
}

uint64_t pages_physical(uint64_t address)
{
    volatile uint64_t *entry = entry_for(address);
    return entry && *entry & PRESENT ? *entry & ADDRESS_BITS : 0;
}

void *pages_map_dimm(uint64_t physical, uint64_t size)
{
    void *at = (void *)(DIMM_SPACE + physical);
    osv_map_physical(at, physical, size, "dimm", HUGE_PAGE, 0);
    return at;
}

void pages_forget(uint64_t start, uint64_t end)
{
    for (uint64_t until; start < end; start = until) {
        until = LESSER(ROUND_DOWN(start, HUGE_PAGE) + HUGE_PAGE, end);
        volatile uint64_t *entry = entry_for(start);
        for (uint64_t page = 0; entry && page < (until - start) / PAGE; page++)
            entry[page] = 0;
    }
    osv_flush_all_cpus();
}

void pages_forget_shared(struct rank *rank, uint64_t start, uint64_t end)
{
    struct region *region = region_after(rank, start), *last = rank->regions + rank->region_count;
    for (; region < last && region->start < end; region++)
        if (region->attachment && !region->borrowed)
            pages_forget(GREATER(start, region->start), LESSER(end, region->end));
}
