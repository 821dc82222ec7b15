/* OSv's madvise, msync and mincore know nothing of a rank's regions or of the host's files. These
 * give Linux's results for them. */
#include "fs/file.h"
#include "host/connection.h"
#include "mm/page_table.h"

#define LAST_ADVICE 21 /* MADV_PAGEOUT */

/* Later advice, such as MADV_GUARD_INSTALL, has effects. Its users fall back when it is unknown. */
static bool is_known_advice(unsigned advice)
{
    return advice <= MADV_DONTNEED || (advice >= MADV_FREE && advice <= LAST_ADVICE);
}

/* A copy of the part of a region that starts at START, since the calls below may sleep. */
static struct region part_at(struct rank *rank, uint64_t start, uint64_t end)
{
    struct region *whole = region_at(rank, start), part = whole ? *whole : (struct region){0};
    part.offset += start - part.start;
    part.start = start;
    part.end = LESSER(part.end, end);
    return part;
}

static long remove_pages(struct task *task, const struct region *part)
{
    uint64_t size = part->end - part->start;
    if (!part->shared)
        return part->anonymous ? -EINVAL : -EACCES;
    if (part->read_only)
        return -EACCES;
    if (!region_cache(part)) { /* other processes have the pages too, so they stay, and are cleared */
        for (uint64_t at = part->offset, physical; at < part->offset + size; at += PAGE)
            if ((physical = object_find_page(part->object, at)))
                memset(pages_virtual(physical), 0, PAGE);
        return 0;
    }
    struct file *file = part->attachment->file;
    file->references++;
    long error = file_allocate(task, file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, part->offset, size);
    file_drop(task, file);
    return error;
}

static long mark(struct rank *rank, const struct region *part, int advice)
{
    if (advice == MADV_WIPEONFORK && (!part->anonymous || part->shared))
        return -EINVAL;
    struct region *region = region_isolate(rank, part->start, part->end);
    if (advice == MADV_DONTFORK || advice == MADV_DOFORK)
        region->not_forked = advice == MADV_DONTFORK;
    else if (advice == MADV_WIPEONFORK || advice == MADV_KEEPONFORK)
        region->wiped_by_fork = advice == MADV_WIPEONFORK;
    else if (advice == MADV_DONTDUMP || advice == MADV_DODUMP)
        region->not_dumped = advice == MADV_DONTDUMP;
    else
        region->small_pages = advice == MADV_NOHUGEPAGE;
    regions_join(rank, part->start, part->end);
    return 0;
}

static long advise(struct task *task, const struct region *part, int advice)
{
    switch (advice) {
    case MADV_DONTFORK: case MADV_DOFORK: case MADV_WIPEONFORK: case MADV_KEEPONFORK:
    case MADV_HUGEPAGE: case MADV_NOHUGEPAGE: case MADV_DONTDUMP: case MADV_DODUMP:
        return mark(task->rank, part, advice);
    case MADV_DONTNEED: case MADV_FREE: case MADV_REMOVE:
        break;
    default:
        return 0; /* the rest are hints */
    }
    if (part->locked)
        return -EINVAL;
    if (advice == MADV_REMOVE)
        return remove_pages(task, part);
    if (advice == MADV_FREE) /* it permits the kernel to drop the pages, and does not require it */
        return part->anonymous && !part->shared ? 0 : -EINVAL;
    regions_await_unpinned(task->rank);
    page_table_unmap(task->rank->page_table, part->start, part->end);
    return 0;
}

static long sync_part(struct task *task, const struct region *part, int flags)
{
    uint64_t size = part->end - part->start;
    if (flags & MS_INVALIDATE && part->locked)
        return -EBUSY;
    if (!region_cache(part))
        return 0;
    struct file *file = part->attachment->file;
    file->references++;
    filemap_flush(task->rank, &file->status, part->offset, size, false);
    long error = flags & MS_INVALIDATE ? filemap_reload(task->rank, &file->status, part->offset, size) : 0;
    if (!error && flags & MS_SYNC && !part->read_only)
        error = HOST(task, SYS_fsync, VALUE(file->host));
    file_drop(task, file);
    return error;
}

/* As on Linux, a hole in the range is an error, but the regions around it are still served. */
static long for_each_part(struct task *task, const uint64_t *arg,
                          long (*serve)(struct task *, const struct region *, int))
{
    struct rank *rank = task->rank;
    long result = 0;
    for (uint64_t at = arg[0], end = at + ROUND_UP(arg[1], PAGE); at < end;) {
        struct region *next = region_after(rank, at);
        if (next == rank->regions + rank->region_count || next->start >= end)
            return -ENOMEM;
        if (next->start > at)
            result = -ENOMEM;
        struct region part = part_at(rank, GREATER(at, next->start), end);
        long error = serve(task, &part, arg[2]);
        if (error)
            return error;
        at = part.end;
    }
    return result;
}

static bool wraps(uint64_t start, uint64_t size)
{
    return ROUND_UP(size, PAGE) < size || start + ROUND_UP(size, PAGE) < start;
}

long syscall_madvise(struct task *task, const uint64_t *arg)
{
    if (arg[0] % PAGE || wraps(arg[0], arg[1]) || !is_known_advice(arg[2]))
        return -EINVAL;
    return for_each_part(task, arg, advise);
}

long syscall_msync(struct task *task, const uint64_t *arg)
{
    int flags = arg[2];
    if (arg[0] % PAGE || flags & ~(MS_ASYNC | MS_SYNC | MS_INVALIDATE) || (flags & MS_ASYNC && flags & MS_SYNC))
        return -EINVAL;
    return wraps(arg[0], arg[1]) ? -ENOMEM : for_each_part(task, arg, sync_part);
}

static bool is_resident(struct rank *rank, uint64_t address)
{
    struct region *region = region_at(rank, address);
    if (page_table_entry(rank->page_table, address))
        return true;
    return region && region->object && object_find_page(region->object, region->offset + address - region->start);
}

long syscall_mincore(struct task *task, const uint64_t *arg)
{
    if (arg[0] % PAGE)
        return -EINVAL;
    if (!region_allows(task->rank, arg[0], arg[1], PROT_NONE))
        return -ENOMEM;
    for (uint64_t page = 0; page < ROUND_UP(arg[1], PAGE) / PAGE; page++)
        if (copy_out(task, arg[2] + page, &(char){is_resident(task->rank, arg[0] + page * PAGE)}, 1))
            return -EFAULT;
    return 0;
}
