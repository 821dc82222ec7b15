/* OSv does not know whose memory is whose. This list says what a rank has mapped, so that its
 * pointers can be checked and its memory freed when it ends. */
#include <sched.h>

#include "fs/file.h"
#include "mm/mm.h"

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

/* The array has room at both ends, and a change moves its shorter side. So mapping or unmapping in
 * order, up or down, takes constant time. */
static void insert(struct rank *rank, struct region region)
{
    size_t below = region_after(rank, region.start) - rank->regions, above = rank->region_count - below;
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
    insert(rank, upper);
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
    else if (attachment->segment)
        node_shm_detach(attachment->segment);
    else if (attachment->cache)
        filemap_detach(task->rank, attachment);
    file_drop(task, attachment->file);
    free(attachment);
}

static void unmap_range(struct rank *rank, uint64_t start, uint64_t end)
{
    regions_await_unpinned(rank);
    bool had_shared = pages_forget_shared(rank, start, end);
    if (munmap((void *)start, end - start))
        die("cannot unmap %#lx-%#lx", start, end);
    if (had_shared)
        pages_flush();
    space_release(start, end);
}

void region_remove(struct task *task, uint64_t start, uint64_t end, bool unmap)
{
    struct rank *rank = task->rank;
    struct region *first = region_isolate(rank, start, end), *region, *run = first;
    for (region = first; region < last(rank) && region->start < end; region++) {
        if (region->attachment && !--region->attachment->regions) {
            region->attachment->next = task->detached;
            task->detached = region->attachment;
        }
        if (region + 1 < last(rank) && region[1].start == region->end && region->end < end &&
            region[1].borrowed == region->borrowed)
            continue; /* neighbours go in one call, which interrupts the other CPUs once */
        if (unmap && !region->borrowed)
            unmap_range(rank, run->start, region->end);
        run = region + 1;
    }
    if (region != first)
        erase(rank, first, region - first);
}

void region_add(struct task *task, struct region region)
{
    if (region.attachment)
        region.attachment->regions++; /* it may be replacing its own last region */
    region_remove(task, region.start, region.end, false);
    insert(task->rank, region);
    if (region.attachment)
        region.attachment->regions--;
}

void region_protect(struct rank *rank, uint64_t start, uint64_t end, int protection)
{
    for (struct region *each = region_isolate(rank, start, end); each < last(rank) && each->start < end; each++)
        each->protection = protection;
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
