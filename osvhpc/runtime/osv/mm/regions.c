/* OSv does not know a process's memory. This list says what it has mapped. */
#include <sched.h>

#include "fs/file.h"
#include "mm/page_table.h"

#define REGION_STEP 256 /* the list grows by this many */

struct region *region_after(struct rank *rank, uint64_t address)
{
    size_t low = 0, high = rank->region_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (rank->regions[middle].end <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return rank->regions + low;
}

static struct region *last(struct rank *rank)
{
    return rank->regions + rank->region_count;
}

struct region *region_at(struct rank *rank, uint64_t address)
{
    struct region *region = region_after(rank, address);
    return region < last(rank) && region->start <= address ? region : NULL;
}

static void make_room_below(struct rank *rank)
{
    size_t count = rank->region_count, room = count / 2;
    struct region *all = resize(rank->regions, ROUND_UP(room + count, (size_t)REGION_STEP) * sizeof *all);
    rank->regions = memmove(all + room, all, count * sizeof *all);
    rank->regions_skipped = room;
}

/* The array has room at both ends, and a change moves its shorter side. So mapping or unmapping in
 * order, up or down, takes constant time. */
void region_insert(struct rank *rank, struct region region)
{
    size_t below = region_after(rank, region.start) - rank->regions, above = rank->region_count - below;
    if (!rank->regions_skipped && below < above && above > REGION_STEP)
        make_room_below(rank);
    size_t skipped = rank->regions_skipped, used = skipped + rank->region_count;
    if (skipped && below < above) {
        rank->regions = memmove(rank->regions - 1, rank->regions, below * sizeof region);
        rank->regions_skipped--;
    } else {
        if (used % REGION_STEP == 0)
            rank->regions = (struct region *)resize(rank->regions - skipped, (used + REGION_STEP) * sizeof region) + skipped;
        memmove(rank->regions + below + 1, rank->regions + below, above * sizeof region);
    }
    rank->regions[below] = region;
    rank->region_count++;
    object_hold(region.object);
    if (region.attachment)
        region.attachment->regions++;
}

static void erase(struct rank *rank, struct region *first, size_t count)
{
    size_t below = first - rank->regions, above = rank->region_count - below - count;
    if (below < above) {
        rank->regions = memmove(rank->regions + count, rank->regions, below * sizeof *first);
        rank->regions_skipped += count;
    } else {
        memmove(first, first + count, above * sizeof *first);
    }
    rank->region_count -= count;
    if (rank->regions_skipped > rank->region_count) { /* so an empty array can be freed as it is */
        rank->regions = memmove(rank->regions - rank->regions_skipped, rank->regions, rank->region_count * sizeof *first);
        rank->regions_skipped = 0;
    }
}

static void split(struct rank *rank, uint64_t address)
{
    struct region *region = region_at(rank, address);
    if (!region || region->start == address)
        return;
    struct region upper = *region;
    upper.offset += address - region->start;
    upper.start = region->end = address;
    region_insert(rank, upper);
}

struct region *region_isolate(struct rank *rank, uint64_t start, uint64_t end)
{
    split(rank, start);
    split(rank, end);
    return region_after(rank, start);
}

void regions_await_unpinned(struct rank *rank)
{
    while (rank->memory_pins)
        sched_yield();
}

void attachment_release(struct task *task, struct attachment *attachment)
{
    if (attachment->sysv)
        sysv_detach(task, attachment->sysv);
    else if (attachment->cache)
        filemap_detach(task->rank, attachment);
    file_drop(task, attachment->file);
    free(attachment);
}

void region_remove(struct task *task, uint64_t start, uint64_t end)
{
    struct rank *rank = task->rank;
    if (!rank->region_count || space_is_free(rank, start, end - start))
        return;
    struct region *first = region_isolate(rank, start, end), *region;
    regions_await_unpinned(rank);
    page_table_unmap(rank->page_table, start, end);
    for (region = first; region < last(rank) && region->start < end; region++) {
        object_put(region->object);
        if (region->attachment && !--region->attachment->regions) {
            region->attachment->next = task->detached;
            task->detached = region->attachment;
        }
    }
    if (region[-1].end > rank->search.below && region[-1].end <= MAPPINGS_END)
        rank->search.below = region[-1].end;
    erase(rank, first, region - first);
}

/* Only plain memory is joined: a heap that grows would otherwise be thousands of regions. */
static bool can_join(const struct region *low, const struct region *high)
{
    return low->end == high->start && low->anonymous && high->anonymous && !low->object && !high->object &&
           low->protection == high->protection && low->name == high->name && low->locked == high->locked &&
           low->grows_down == high->grows_down && low->read_unasked == high->read_unasked &&
           low->small_pages == high->small_pages && low->not_forked == high->not_forked &&
           low->not_dumped == high->not_dumped && low->was_code == high->was_code &&
           low->wiped_by_fork == high->wiped_by_fork;
}

void regions_join(struct rank *rank, uint64_t start, uint64_t end)
{
    for (size_t i = region_after(rank, start - 1) - rank->regions; i + 1 < rank->region_count && rank->regions[i].end <= end;) {
        struct region *low = &rank->regions[i];
        if (!can_join(low, low + 1)) {
            i++;
            continue;
        }
        low->end = low[1].end;
        erase(rank, low + 1, 1);
    }
}

void region_add(struct task *task, struct region region)
{
    if (region.attachment)
        region.attachment->regions++; /* it may be replacing its own last region */
    region_remove(task, region.start, region.end);
    if (region.start < KERNEL_END && region.end > KERNEL_START)
        page_table_hide_kernel(task->rank->page_table);
    region_insert(task->rank, region);
    if (region.attachment)
        region.attachment->regions--;
    regions_join(task->rank, region.start, region.end);
}

uint64_t region_total(struct rank *rank)
{
    uint64_t total = 0;
    for (struct region *region = rank->regions; region < last(rank); region++)
        total += region->protection ? region->end - region->start : 0;
    return total;
}

bool region_allows(struct rank *rank, uint64_t address, uint64_t size, int protection)
{
    WITH_OWNER_OF_MEMORY(rank);
    uint64_t end = address + size;
    if (end < address)
        return false;
    for (struct region *region = region_after(rank, address); address < end; region++) {
        if (region == last(rank) || region->start > address ||
            (region->protection & protection) != protection)
            return false;
        address = region->end;
    }
    return true;
}
