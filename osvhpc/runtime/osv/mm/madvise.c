/* OSv's madvise, msync and mincore know nothing of a rank's regions or of the host's files. These
 * give Linux's results for them. */
#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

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
    if (part->anonymous)
        return madvise((void *)part->start, size, MADV_DONTNEED) ? -errno : 0;
    if (!region_cache(part))
        return -EOPNOTSUPP;
    struct file *file = part->attachment->file;
    file->references++;
    long error = file_allocate(task, file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, part->offset, size);
    file_drop(task, file);
    return error;
}

static long advise(struct task *task, const struct region *part, int advice)
{
    if (advice != MADV_DONTNEED && advice != MADV_FREE && advice != MADV_REMOVE)
        return 0; /* the rest are hints, or concern fork and core dumps */
    if (part->locked)
        return -EINVAL;
    if (advice == MADV_REMOVE)
        return remove_pages(task, part);
    if (advice == MADV_FREE) /* it permits the kernel to drop the pages, and does not require it */
        return part->anonymous && !part->shared ? 0 : -EINVAL;
    if (part->shared || part->past_end) /* the content stays */
        return 0;
    if (part->anonymous)
        madvise((void *)part->start, part->end - part->start, MADV_DONTNEED);
    else if (part->protection & PROT_WRITE) /* Linux would read it anew */
        return rank_refuse(task->rank, "MADV_DONTNEED on a writable private file mapping");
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

long syscall_mincore(struct task *task, const uint64_t *arg)
{
    if (arg[0] % PAGE)
        return -EINVAL;
    if (!rank_owns(task->rank, arg[0], arg[1], PROT_NONE))
        return -ENOMEM;
    if (!rank_owns(task->rank, arg[2], ROUND_UP(arg[1], PAGE) / PAGE, PROT_WRITE))
        return -EFAULT;
    memset((void *)arg[2], 1, ROUND_UP(arg[1], PAGE) / PAGE);
    return 0;
}
