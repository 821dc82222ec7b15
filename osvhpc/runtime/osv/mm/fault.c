/* OSv handles faults in anonymous memory and in the files of the guest's disk. Those in the host's
 * files, which Linux's kernel would handle too, come here. */
#include "fs/file.h"
#include "mm/mm.h"

/* A private mapping was read up to its file's end when it was made. The file may have grown since. */
static long read_past_end(struct rank *rank, uint64_t address)
{
    char content[PAGE] = {0};
    struct region *region = region_at(rank, address);
    struct attachment *attachment = region->attachment;
    struct file *file = attachment->file;
    uint64_t offset = region->offset + address - region->start;
    WITH_HELPER_TASK(helper, rank);
    file->references++;
    filemap_flush(rank, &file->status, offset, PAGE, false);
    long got = file_read_at(&helper, file, content, PAGE, offset);
    region = region_at(rank, address);
    if (got > 0 && region && region->past_end && region->attachment == attachment) {
        mprotect((void *)address, PAGE, PROT_READ | PROT_WRITE);
        memcpy((void *)address, content, PAGE);
        mprotect((void *)address, PAGE, region->protection);
        region_add(&helper, (struct region){.start = address, .end = address + PAGE, .offset = offset,
                                            .protection = region->protection});
    }
    file_drop(&helper, file);
    task_release(&helper);
    return got > 0 ? 0 : -EFAULT;
}

bool memory_fault(struct rank *rank, uint64_t address, int access)
{
    struct region *region = region_at(rank, address);
    if (!region || !region_is_paged(region) || (region->protection & access) != access)
        return false;
    return !(region->past_end ? read_past_end(rank, ROUND_DOWN(address, PAGE)) : filemap_fault(rank, address, access));
}

uint64_t memory_first_absent(struct rank *rank, uint64_t start, uint64_t end, int access)
{
    struct region *region = region_after(rank, start), *last = rank->regions + rank->region_count;
    for (; start < end && region < last && region->start < end; region++) {
        for (uint64_t at = GREATER(ROUND_DOWN(start, PAGE), region->start);
             region_is_paged(region) && at < LESSER(end, region->end); at += PAGE)
            if (region->past_end || !pages_allow(at, access))
                return at;
    }
    return end;
}

bool rank_owns(struct rank *rank, uint64_t address, uint64_t size, int protection)
{
    uint64_t end = address + size;
    /* A fault may sleep, so the whole range is checked again until it needs none. */
    while (region_allows(rank, address, size, protection)) {
        uint64_t at = protection ? memory_first_absent(rank, address, end, protection) : end;
        if (at == end)
            return true;
        for (; at < end; at = memory_first_absent(rank, at + PAGE, end, protection))
            if (!memory_fault(rank, at, protection))
                return false;
    }
    return false;
}
