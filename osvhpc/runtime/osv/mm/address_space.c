/* OSv has one address space. This gives each process its own: it makes, copies and ends them, and
 * finds free addresses in one. */
#include "fs/file.h"
#include "mm/page_table.h"

void space_create(struct rank *rank)
{
    rank->page_table = page_table_create();
    rank->search = (struct search){.below = MAPPINGS_END};
    rank->heap_end = HEAP_START;
    rank->locks_new_memory = false;
}

void space_destroy(struct task *task)
{
    struct rank *rank = task->rank;
    if (!rank->page_table)
        return;
    region_remove(task, 0, UINT64_MAX);
    page_table_unmap(rank->page_table, 0, UINT64_MAX);
    rank->most_resident = GREATER(rank->most_resident, rank->page_table->most_resident);
    page_table_release(rank->page_table);
    rank->page_table = NULL;
    task_release(task);
}

uint64_t space_resident(struct rank *rank)
{
    return rank->page_table ? rank->page_table->resident : 0;
}

uint64_t space_most_resident(struct rank *rank)
{
    return GREATER(rank->most_resident, rank->page_table ? rank->page_table->most_resident : 0);
}

bool space_may_have(uint64_t start, uint64_t size)
{
    uint64_t last = start + size - 1;
    return start >= LOWEST_ADDRESS && last >= start && last < SPACE_END && is_rank_address((void *)start) &&
           start >> AREA_SHIFT == last >> AREA_SHIFT;
}

bool space_is_free(struct rank *rank, uint64_t start, uint64_t size)
{
    struct region *next = region_after(rank, start);
    return next == rank->regions + rank->region_count || next->start >= start + size;
}

/* The highest free range in [LOWEST, search->below), or 0. */
static uint64_t search_down(struct rank *rank, struct search *search, uint64_t lowest, uint64_t size)
{
    uint64_t alignment = size < HUGE_PAGE ? PAGE : HUGE_PAGE, end = search->below;
    size_t next = region_after(rank, end) - rank->regions;
    if (next < rank->region_count)
        end = LESSER(end, rank->regions[next].start);
    for (; end >= lowest + size; end = rank->regions[--next].start) {
        uint64_t floor = GREATER(next ? rank->regions[next - 1].end : 0, lowest);
        uint64_t start = ROUND_DOWN(end - size, alignment);
        if (start >= floor)
            return search->below = start;
        search->largest_passed = GREATER(search->largest_passed, end - floor);
        if (!next)
            break;
    }
    return 0;
}

/* A search goes on from where the last one ended, unless that has passed a gap that would do. So
 * many mappings in a row do not each walk the whole list. */
uint64_t space_find(struct rank *rank, uint64_t size, bool low)
{
    if (low)
        return search_down(rank, &(struct search){.below = KERNEL_START}, LOW_MAPPINGS, size);
    uint64_t start = size > rank->search.largest_passed ? search_down(rank, &rank->search, MAPPINGS_START, size) : 0;
    if (!start)
        rank->search = (struct search){.below = MAPPINGS_END};
    return start ?: search_down(rank, &rank->search, MAPPINGS_START, size);
}

static struct attachment *copy_attachment(struct attachment *from, struct inheritance *files)
{
    struct rank *child = files->child;
    if (!from->forked) {
        struct attachment *copy = from->forked = allocate(sizeof *copy);
        *copy = (struct attachment){.cache = from->cache, .sysv = from->sysv, .file = file_inherit(files, from->file),
                                    .rank = child, .address = from->address, .offset = from->offset,
                                    .size = from->size, .may_write = from->may_write};
        if (copy->sysv)
            sysv_attach(child, copy->sysv);
        if (copy->cache)
            filemap_hold(copy);
    }
    return from->forked;
}

void space_fork(struct rank *parent, struct inheritance *files)
{
    struct rank *child = files->child;
    WITH_OWNER_OF_MEMORY(parent);
    struct region *end = parent->regions + parent->region_count;
    space_create(child);
    child->search = parent->search;
    child->heap_end = parent->heap_end;
    child->stack = parent->stack;
    if (parent->page_table->cr3 & HIDES_KERNEL)
        page_table_hide_kernel(child->page_table);
    regions_await_unpinned(parent);
    for (struct region *region = parent->regions; region < end; region++) {
        struct region copy = *region;
        if (region->not_forked)
            continue;
        copy.locked = false;
        copy.attachment = region->attachment ? copy_attachment(region->attachment, files) : NULL;
        region_insert(child, copy);
        if (!region_cache(region) && !region->wiped_by_fork)
            page_table_share(parent->page_table, child->page_table, region->start, region->end);
    }
    page_table_flush(parent->page_table);
    for (struct region *region = parent->regions; region < end; region++)
        if (region->attachment)
            region->attachment->forked = NULL;
}
