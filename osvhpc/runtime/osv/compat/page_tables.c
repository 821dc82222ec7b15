/* OSv has no interface for putting a given page at a given address, which a mapped host file needs.
 * And v0.57.0 leaves shared memory in the page tables when it is unmapped, so that whatever is mapped
 * there next writes to freed pages. So the runtime edits the entries of such regions itself. They
 * have small pages only. */
#include "compat/osv_symbols.h"
#include "mm/mm.h"

#define PRESENT 1UL
#define WRITABLE 2UL
#define ACCESSED_AND_DIRTY 0x60UL /* set in advance, so that the CPU never writes an entry */
#define NO_EXECUTE (1UL << 63)
#define TABLE_BITS 0x27UL /* present, writable, user and accessed, as in OSv's own */
#define ADDRESS_BITS 0x000ffffffffff000UL

void *pages_allocate(void)
{
    return osv_allocate_page();
}

void pages_free(void *page)
{
    osv_free_page(page);
}

void pages_flush(void)
{
    osv_flush_all_cpus();
}

/* OSv may be adding the same table for a neighbouring mapping. It too uses compare-and-swap. */
static void add_table(volatile uint64_t *entry)
{
    void *table = memset(pages_allocate(), 0, PAGE);
    if (!__sync_bool_compare_and_swap(entry, 0, osv_physical_address(table) | TABLE_BITS))
        pages_free(table);
}

/* The last level's entry for an address. If a table on the way is missing, it is made, or else
 * the result is NULL. SPAN gets the size of the range that the last table, or the gap, covers. */
static volatile uint64_t *walk(uint64_t address, bool create, uint64_t *span)
{
    uint64_t above;
    __asm__ volatile("mov %%cr3, %0" : "=r"(above));
    for (int shift = 39;; shift -= 9) {
        volatile uint64_t *entry = (uint64_t *)osv_virtual_address(above & ADDRESS_BITS) + (address >> shift & 511);
        if (shift == 12)
            return entry;
        if (create && !*entry)
            add_table(entry);
        *span = 1UL << shift;
        if (!((above = *entry) & PRESENT))
            return NULL;
    }
}

static volatile uint64_t *entry_for(uint64_t address)
{
    return walk(address, false, &(uint64_t){0});
}

void pages_map(uint64_t address, void *page, int protection)
{
    *walk(address, true, &(uint64_t){0}) = osv_physical_address(page) | PRESENT | ACCESSED_AND_DIRTY |
                                           (protection & PROT_WRITE ? WRITABLE : 0) |
                                           (protection & PROT_EXEC ? 0 : NO_EXECUTE);
    __asm__ volatile("invlpg (%0)" : : "r"(address) : "memory");
}

bool pages_allow(uint64_t address, int access)
{
    volatile uint64_t *entry = entry_for(address);
    return entry && *entry & PRESENT && (*entry & WRITABLE || !(access & PROT_WRITE));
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

static void keep_bits(uint64_t start, uint64_t end, uint64_t bits)
{
    for (uint64_t until, span; start < end; start = until) {
        volatile uint64_t *entry = walk(start, false, &span);
        until = LESSER(ROUND_DOWN(start, span) + span, end);
        for (uint64_t page = 0; entry && page < (until - start) / PAGE; page++)
            entry[page] &= bits;
    }
}

void pages_write_protect(uint64_t start, uint64_t end)
{
    keep_bits(start, end, ~WRITABLE);
}

void pages_forget(uint64_t start, uint64_t end)
{
    keep_bits(start, end, 0);
}

bool pages_forget_shared(struct rank *rank, uint64_t start, uint64_t end)
{
    struct region *region = region_after(rank, start), *last = rank->regions + rank->region_count;
    bool found = false;
    for (; region < last && region->start < end; region++) {
        if (region->attachment && !region->borrowed && !region->past_end) {
            pages_forget(GREATER(start, region->start), LESSER(end, region->end));
            found = true;
        }
    }
    return found;
}
