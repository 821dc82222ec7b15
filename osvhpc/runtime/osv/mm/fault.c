/* OSv knows nothing of a process's memory, so every page fault in it comes here. */
#include "fs/file.h"
#include "mm/page_table.h"

#define FAULT_AROUND (16 * PAGE) /* a read maps this much of an object, where its pages are at hand */
#define GROWTH_GAP (1UL << 20)   /* which a region that grows down leaves below itself, as on Linux */
#define TRIM_EVERY 256           /* small pages */

static void *new_page(void)
{
    static unsigned made; /* need not be exact */
    if (++made % TRIM_EVERY == 0)
        file_content_trim();
    return pages_allocate();
}

static void map_private(struct rank *rank, const struct region *region, uint64_t address, void *page)
{
    page_table_set(rank->page_table, address, entry_for(pages_physical(page), region->protection, ENTRY_OWNED));
}

static bool wants_huge_page(struct rank *rank, const struct region *region, uint64_t start)
{
    return region && region->anonymous && !region->object && !region->small_pages && region->start <= start &&
           start + HUGE_PAGE <= region->end && page_table_fits_huge(rank->page_table, start);
}

/* With MAY_UNLOCK, the threads of a process can clear their huge pages at the same time. */
static bool map_huge_zeros(struct rank *rank, struct region *region, uint64_t start, bool may_unlock)
{
    if (!wants_huge_page(rank, region, start))
        return false;
    file_content_trim();
    void *page = pages_allocate_huge();
    if (!page)
        return false;
    if (may_unlock)
        pthread_mutex_unlock(&rank->lock);
    memset(page, 0, HUGE_PAGE);
    if (may_unlock)
        pthread_mutex_lock(&rank->lock);
    if (wants_huge_page(rank, region = region_at(rank, start), start))
        page_table_set(rank->page_table, start,
                       entry_for(pages_physical(page), region->protection, ENTRY_OWNED | ENTRY_HUGE));
    else
        pages_free_huge(page);
    return true;
}

/* Gives the process a page of its own in the place of ENTRY's. */
static void make_private(struct rank *rank, const struct region *region, uint64_t address, uint64_t entry)
{
    uint64_t first = entry & ENTRY_ADDRESS, physical = first + address % entry_size(entry);
    if (entry & ENTRY_OWNED && !frames_are_shared(first, entry_size(entry))) {
        page_table_set(rank->page_table, address,
                       entry_for(first, region->protection, entry & (ENTRY_OWNED | ENTRY_HUGE)));
        return;
    }
    regions_await_unpinned(rank);
    map_private(rank, region, address, memcpy(new_page(), pages_virtual(physical), PAGE));
    page_table_flush(rank->page_table);
    if (entry & ENTRY_OWNED)
        frames_put(physical, PAGE);
}

static bool map_object(struct rank *rank, const struct region *region, uint64_t address, int access)
{
    uint64_t to_offset = region->offset - region->start, physical = object_page(region->object, address + to_offset);
    int protection = region->shared ? region->protection : region->protection & ~PROT_WRITE;
    if (!physical)
        return false;
    if (access & PROT_WRITE && !region->shared) {
        map_private(rank, region, address, memcpy(new_page(), pages_virtual(physical), PAGE));
        return true;
    }
    page_table_set(rank->page_table, address, entry_for(physical, protection, 0));
    uint64_t start = ROUND_DOWN(address, FAULT_AROUND), end = LESSER(start + FAULT_AROUND, region->end);
    for (uint64_t at = GREATER(start, region->start); at < end; at += PAGE)
        if ((physical = object_find_page(region->object, at + to_offset)) && !page_table_entry(rank->page_table, at))
            page_table_set(rank->page_table, at, entry_for(physical, protection, 0));
    return true;
}

/* A private mapping was read up to its file's end when it was made. The file may have grown since. */
static bool read_past_end(struct rank *rank, struct region *region, uint64_t address)
{
    char content[PAGE] = {0};
    struct attachment *attachment = region->attachment;
    struct file *file = attachment->file;
    uint64_t offset = region->offset + address - region->start;
    WITH_HELPER_TASK(helper, rank);
    file->references++;
    filemap_flush(rank, &file->status, offset, PAGE, false);
    long got = file_read_at(&helper, file, content, PAGE, offset);
    region = region_at(rank, address);
    if (got > 0 && region && region->attachment == attachment && !page_table_entry(rank->page_table, address))
        map_private(rank, region, address, memcpy(new_page(), content, PAGE));
    file_drop(&helper, file);
    return got > 0;
}

/* Makes a page of a region accessible. If it gave up the rank's lock, that may not have lasted. */
static bool bring_in(struct rank *rank, struct region *region, uint64_t address, int access, bool may_unlock)
{
    uint64_t entry = page_table_entry(rank->page_table, address);
    if (entry_allows(entry, access)) /* another thread was quicker */
        return true;
    if (region_cache(region))
        return !filemap_fault(rank, address, access);
    if (entry && !region->shared)
        make_private(rank, region, address, entry);
    else if (region->past_end)
        return read_past_end(rank, region, address);
    else if (region->object)
        return map_object(rank, region, address, access);
    else if (!map_huge_zeros(rank, region, ROUND_DOWN(address, HUGE_PAGE), may_unlock))
        map_private(rank, region, address, memset(new_page(), 0, PAGE));
    return true;
}

static struct region *grow_down_to(struct rank *rank, uint64_t address)
{
    struct region *above = region_after(rank, address), *below = above > rank->regions ? above - 1 : NULL;
    if (above == rank->regions + rank->region_count || !above->grows_down || above->end - address > rank->stack_size ||
        !space_may_have(address, above->end - address) || (address < KERNEL_END && above->start >= KERNEL_START) ||
        (below && below->protection && address - below->end < GROWTH_GAP))
        return NULL;
    above->start = address;
    return above;
}

enum fault memory_fault(struct rank *rank, uint64_t address, int access)
{
    WITH_OWNER_OF_MEMORY(rank);
    struct region *region = region_at(rank, address) ?: grow_down_to(rank, ROUND_DOWN(address, PAGE));
    if (!region || (region->protection & access) != access)
        return region ? FAULT_DENIED : FAULT_UNMAPPED;
    return bring_in(rank, region, ROUND_DOWN(address, PAGE), access, true) ? FAULT_HANDLED : FAULT_PAST_END;
}

void *memory_present(struct rank *rank, uint64_t address, size_t *size, int access)
{
    uint64_t entry = page_table_entry(rank->page_table, address), within = address % entry_size(entry);
    if (!entry_allows(entry, access))
        return NULL;
    *size = LESSER(*size, entry_size(entry) - within);
    return (char *)pages_virtual(entry & ENTRY_ADDRESS) + within;
}

void *memory_span(struct rank *rank, uint64_t address, size_t *size, int access)
{
    WITH_OWNER_OF_MEMORY(rank);
    void *memory;
    while (!(memory = memory_present(rank, address, size, access))) {
        struct region *region = region_at(rank, address);
        if (!region || (region->protection & access) != access ||
            !bring_in(rank, region, ROUND_DOWN(address, PAGE), access, false))
            return NULL;
    }
    return memory;
}

void *memory_span_forced(struct rank *rank, uint64_t address, size_t *size)
{
    WITH_OWNER_OF_MEMORY(rank);
    struct region *region = region_at(rank, address);
    if (region && (region->shared || region->protection & PROT_WRITE))
        return memory_span(rank, address, size, PROT_WRITE);
    if (!memory_span(rank, address, size, PROT_READ))
        return NULL;
    make_private(rank, region_at(rank, address), ROUND_DOWN(address, PAGE), page_table_entry(rank->page_table, address));
    return memory_present(rank, address, size, PROT_READ);
}

/* The first page of a host file in a range that is not yet accessible, or END. Only for those must
 * a fault sleep. */
static uint64_t first_absent(struct rank *rank, uint64_t start, uint64_t end, int access)
{
    struct region *region = region_after(rank, start), *last = rank->regions + rank->region_count;
    for (; start < end && region < last && region->start < end; region++) {
        for (uint64_t at = GREATER(ROUND_DOWN(start, PAGE), region->start);
             (region_cache(region) || region->past_end) && at < LESSER(end, region->end); at += PAGE)
            if (!entry_allows(page_table_entry(rank->page_table, at), access))
                return at;
    }
    return end;
}

bool rank_owns(struct rank *rank, uint64_t address, uint64_t size, int protection)
{
    WITH_OWNER_OF_MEMORY(rank);
    uint64_t end = address + size;
    /* A fault may sleep, so the whole range is checked again until it needs none. */
    while (region_allows(rank, address, size, protection)) {
        uint64_t at = protection ? first_absent(rank, address, end, protection) : end;
        if (at == end)
            return true;
        for (; at < end; at = first_absent(rank, at + PAGE, end, protection))
            if (memory_fault(rank, at, protection))
                return false;
    }
    return false;
}
