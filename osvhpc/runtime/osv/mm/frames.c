/* After a fork, several processes have the same private pages. This counts each page's further
 * owners. Counts exist only where something was shared, so a guest that never forks has none. */
#include "mm/page_table.h"

#define GIB_SHIFT 30
#define MOST_GIB ((DIMM_SPACE_END - DIMM_SPACE) >> GIB_SHIFT)

static void *_Atomic by_gib[MOST_GIB];

static void *find(void *_Atomic *slot, size_t size, bool create)
{
    void *found = *slot;
    if (found || !create)
        return found;
    void *fresh = allocate(size);
    if (atomic_compare_exchange_strong(slot, &found, fresh))
        return fresh;
    free(fresh);
    return found;
}

/* The counts from a page to the end of its huge page. */
static atomic_uint *counts_at(uint64_t physical, bool create)
{
    void *_Atomic *by_huge_page = find(&by_gib[physical >> GIB_SHIFT], ENTRIES * sizeof(void *), create);
    atomic_uint *counts =
        by_huge_page ? find(&by_huge_page[physical / HUGE_PAGE % ENTRIES], ENTRIES * sizeof *counts, create) : NULL;
    return counts ? counts + physical / PAGE % ENTRIES : NULL;
}

void frames_share(uint64_t physical, uint64_t size)
{
    for (atomic_uint *count = counts_at(physical, true); size; size -= PAGE)
        ++*count++;
}

bool frames_are_shared(uint64_t physical, uint64_t size)
{
    for (atomic_uint *count = counts_at(physical, false); count && size; size -= PAGE)
        if (*count++)
            return true;
    return false;
}

void frames_put(uint64_t physical, uint64_t size)
{
    if (!frames_are_shared(physical, size)) {
        (size == PAGE ? pages_free : pages_free_huge)(pages_virtual(physical));
        return;
    }
    for (atomic_uint *count = counts_at(physical, false); size; size -= PAGE, physical += PAGE, count++) {
        unsigned others = *count;
        while (others && !atomic_compare_exchange_weak(count, &others, others - 1))
            continue;
        if (!others)
            pages_free(pages_virtual(physical));
    }
}
