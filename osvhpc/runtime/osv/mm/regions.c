/* OSv does not know whose memory is whose. This list says what a rank has mapped, so that its
 * pointers can be checked and its memory freed when it ends. */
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

static void insert(struct rank *rank, struct region region)
{
    if (rank->region_count % REGION_STEP == 0)
        rank->regions = resize(rank->regions, (rank->region_count + REGION_STEP) * sizeof region);
    struct region *slot = region_after(rank, region.start);
    memmove(slot + 1, slot, (last(rank) - slot) * sizeof region);
    *slot = region;
    rank->region_count++;
    if (region.attachment)
        region.attachment->regions++;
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

void region_remove(struct task *task, uint64_t start, uint64_t end, bool unmap)
{
    struct rank *rank = task->rank;
    if (unmap)
        pages_forget_shared(rank, start, end);
    split(rank, start);
    split(rank, end);
    struct region *first = region_after(rank, start), *region, *run = first;
    for (region = first; region < last(rank) && region->start < end; region++) {
        if (region->attachment && !--region->attachment->regions) {
            region->attachment->next = task->detached;
            task->detached = region->attachment;
        }
        if (region + 1 < last(rank) && region[1].start == region->end && region->end < end &&
            region[1].borrowed == region->borrowed)
            continue; /* neighbours go in one call, which interrupts the other CPUs once */
        if (unmap && !region->borrowed && munmap((void *)run->start, region->end - run->start))
            die("cannot unmap %#lx-%#lx", run->start, region->end);
        run = region + 1;
    }
    if (region != first)
        memmove(first, region, (last(rank) - region) * sizeof *region);
    rank->region_count -= region - first;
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
    split(rank, start);
    split(rank, end);
    for (struct region *each = region_after(rank, start); each < last(rank) && each->start < end; each++)
        each->protection = protection;
}

uint64_t region_total(struct rank *rank)
{
    uint64_t total = 0;
    for (struct region *region = rank->regions; region < last(rank); region++)
        total += region->protection ? region->end - region->start : 0;
    return total;
}

bool rank_owns(struct rank *rank, uint64_t address, uint64_t size, int protection)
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
