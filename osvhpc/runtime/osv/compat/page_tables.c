/* OSv has no interface for physical pages, or for its own page tables. Every process's tables
 * (mm/page_table.c) are made of the first, and must include the second. */
#include "compat/osv_symbols.h"
#include "mm/page_table.h"

#define OSV_MAPPINGS 0x200000000000UL /* where its mmap starts */

static uint64_t kernel_root;
static char *all_memory; /* OSv's mapping of physical memory */
static _Atomic uint64_t lowest_dimm = UINT64_MAX;

void *pages_allocate(void)
{
    return osv_allocate_page();
}

void pages_free(void *page)
{
    osv_free_page(page);
}

void *pages_allocate_huge(void)
{
    return osv_allocate_huge_page(HUGE_PAGE);
}

void pages_free_huge(void *page)
{
    osv_free_huge_page(page, HUGE_PAGE);
}

void *pages_virtual(uint64_t physical)
{
    return (physical < lowest_dimm ? all_memory : (char *)DIMM_SPACE) + physical;
}

uint64_t pages_physical(const void *page)
{
    return (const char *)page - all_memory;
}

uint64_t pages_kernel_root(void)
{
    return kernel_root;
}

uint64_t pages_resolve(const void *mapped)
{
    uint64_t address = (uint64_t)mapped, entry = kernel_root;
    (void)*(const volatile char *)mapped;
    for (int shift = ROOT_SHIFT;; shift -= LEVEL_BITS) {
        entry = ((volatile uint64_t *)pages_virtual(entry & ENTRY_ADDRESS))[address >> shift & (ENTRIES - 1)];
        if (!(entry & ENTRY_PRESENT))
            return 0;
        if (1UL << shift == PAGE || entry & ENTRY_HUGE)
            return ROUND_DOWN(entry & ENTRY_ADDRESS, 1UL << shift) + ROUND_DOWN(address % (1UL << shift), PAGE);
    }
}

void *pages_map_dimm(uint64_t physical, uint64_t size)
{
    void *at = (void *)(DIMM_SPACE + physical);
    osv_map_physical(at, physical, size, "dimm", HUGE_PAGE, 0);
    for (uint64_t old = lowest_dimm; physical < old && !atomic_compare_exchange_weak(&lowest_dimm, &old, physical);)
        continue;
    return at;
}

/* A process's root table has copies of OSv's entries, so those that OSv may come to need must exist
 * beforehand. OSv adds tables with compare-and-swap too. */
static void add_root_entries(uint64_t start, uint64_t end)
{
    uint64_t *root = pages_virtual(kernel_root);
    for (uint64_t slot = start >> ROOT_SHIFT; slot < end >> ROOT_SHIFT; slot++) {
        void *table = memset(pages_allocate(), 0, PAGE);
        if (!__sync_bool_compare_and_swap(&root[slot], 0, pages_physical(table) | ENTRY_TABLE))
            pages_free(table);
    }
}

void pages_start(void)
{
    __asm__ volatile("mov %%cr3, %0" : "=r"(kernel_root));
    kernel_root &= ENTRY_ADDRESS;
    void *page = pages_allocate();
    all_memory = (char *)page - osv_physical_address(page);
    require_of_osv(!is_rank_address(page) && osv_virtual_address(pages_physical(page)) == page,
                   "it maps physical memory otherwise");
    pages_free(page);
    const uint64_t *root = pages_virtual(kernel_root);
    for (uint64_t slot = 1; slot < ENTRIES; slot++)
        require_of_osv(!root[slot] || !is_rank_address((void *)(slot << ROOT_SHIFT)), "it maps memory where ranks go");
    require_of_osv((uint64_t)osv_kernel_start >= KERNEL_START && (uint64_t)osv_kernel_start < KERNEL_END,
                   "it is linked at another address");
    add_root_entries(OSV_MAPPINGS, OSV_MAPPINGS + (2UL << ROOT_SHIFT));
    add_root_entries(DIMM_SPACE, DIMM_SPACE_END);
}
