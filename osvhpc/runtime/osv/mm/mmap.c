/* OSv has no brk or mremap, cannot map the host's files, and lets any program unmap any other's
 * memory. These calls give a rank Linux's behaviour within its own regions. */
#include "mm/mm.h"

#include <sys/sysinfo.h>

#include "fs/file.h"

#define RANK_SPACE_END 0x400000000000UL
#define LOW_SPACE 0x10000000UL /* for MAP_32BIT; OSv's kernel starts at 1 GiB */
#define LOW_SPACE_END 0x40000000UL
#define HEAP_SIZE (16UL << 30) /* beyond it, malloc turns to mmap */
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define KNOWN_PROTECTION (READ_WRITE | PROT_EXEC | PROT_GROWSDOWN | 8 /* PROT_SEM */)
#define LAST_ADVICE 21 /* MADV_PAGEOUT */
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

uint64_t memory_total(void)
{
    struct sysinfo info = {0};
    sysinfo(&info);
    return info.totalram * GREATER(info.mem_unit, 1);
}

uint64_t memory_free(void)
{
    struct sysinfo info = {0};
    sysinfo(&info);
    return info.freeram * GREATER(info.mem_unit, 1);
}

static int effective(int protection)
{
    protection &= READ_WRITE | PROT_EXEC;
    return protection ? protection | PROT_READ : 0;
}

static bool within_rank_space(uint64_t start, uint64_t size)
{
    return (start >= RANK_SPACE && start + size <= RANK_SPACE_END) ||
           (start >= LOW_SPACE && start + size <= LOW_SPACE_END);
}

/* Takes exactly this range if nobody has any of it. */
static bool claim(struct task *task, uint64_t start, uint64_t size)
{
    if (!within_rank_space(start, size))
        return false;
    void *got = mmap((void *)start, size, PROT_NONE, ANONYMOUS, -1, 0);
    if (got == (void *)start)
        region_add(task, (struct region){.start = start, .end = start + size, .anonymous = true});
    else if (got != MAP_FAILED)
        munmap(got, size);
    return got == (void *)start;
}

/* MAP_FIXED may replace the rank's own memory, but not another's. */
static bool claim_gaps(struct task *task, uint64_t start, uint64_t end)
{
    struct rank *rank = task->rank;
    while (start < end) {
        struct region *next = region_after(rank, start);
        uint64_t until = next == rank->regions + rank->region_count ? end : LESSER(next->start, end);
        if (until <= start)
            start = next->end;
        else if (!claim(task, start, until - start))
            return false;
    }
    return true;
}

/* A private mapping of a host file is read in whole. */
static long fill(struct task *task, struct region region, struct file *file)
{
    uint64_t size = region.end - region.start;
    region_protect(task->rank, region.start, region.end, READ_WRITE);
    long got = file_read_at(task, file, (void *)region.start, size, region.offset);
    if (got >= 0)
        return memory_protect(task, region.start, size, region.protection);
    region_remove(task, region.start, region.end, true);
    return got;
}

static long check_file(struct task *task, struct file *file, int protection, bool shared, uint64_t size)
{
    int access = file->flags & O_ACCMODE;
    if (file->kind == FILE_HOST && S_ISCHR(file->status.st_mode))
        return rank_refuse(task->rank, "mmap of a device");
    if (file->kind != FILE_HOST || !S_ISREG(file->status.st_mode))
        return -ENODEV;
    if (access == O_WRONLY || (shared && protection & PROT_WRITE && access != O_RDWR))
        return -EACCES;
    if (!file->image && !shared_exists(file) &&
        LESSER(size, shared ? size : (uint64_t)file->status.st_size) > memory_free())
        return rank_refuse(task->rank, "mmap of a file larger than the guest's free memory");
    return 0;
}

long memory_map(struct task *task, uint64_t address, uint64_t size, int protection, int flags,
                struct file *file, uint64_t offset)
{
    bool from_image = file && file->image, shared = file && !from_image && flags & MAP_SHARED;
    bool copied = file && !from_image && !shared, fixed = flags & (MAP_FIXED | MAP_FIXED_NOREPLACE);
    struct region region = {.protection = effective(protection), .anonymous = !file,
                            .offset = offset, .name = from_image ? file->image->path : NULL};
    long error = 0;
    if (!size || offset % PAGE || (fixed && address % PAGE) || !(flags & (MAP_SHARED | MAP_PRIVATE)))
        return -EINVAL;
    if (size >= RANK_SPACE_END - RANK_SPACE)
        return -ENOMEM;
    size = ROUND_UP(size, PAGE);
    if (!file && protection & PROT_WRITE && !(flags & MAP_NORESERVE) && size > memory_total())
        return -ENOMEM;
    if (file && (error = check_file(task, file, protection, flags & MAP_SHARED, size)))
        return error;
    if (shared && node_shm_wanted(task, file))
        return fixed ? rank_refuse(task->rank, "mmap at a fixed address of a file that guests share")
                     : node_shm_map(task, file, offset, size);
    if ((error = shared ? shared_attach(task, file, offset, size, &region.attachment)
                 : copied ? shared_save(task, file) : 0))
        return error;

    if (flags & MAP_FIXED_NOREPLACE && !claim(task, address, size))
        error = -EEXIST;
    else if (fixed && !claim_gaps(task, address, address + size))
        error = rank_refuse(task->rank, "mmap at the fixed address %#lx", address);
    if (!fixed && !within_rank_space(address, size))
        address = flags & MAP_32BIT ? LOW_SPACE : RANK_SPACE + task->rank->part * RANK_PART;
    if (!error && fixed)
        pages_forget_shared(task->rank, address, address + size);
    if (!error) {
        int how = (from_image ? MAP_PRIVATE : ANONYMOUS) | (fixed ? MAP_FIXED : 0);
        address = (uint64_t)mmap((void *)ROUND_DOWN(address, PAGE), size,
                                 copied ? READ_WRITE : region.protection, how,
                                 from_image ? file->image->fd : -1, from_image ? offset : 0);
        error = address == (uint64_t)MAP_FAILED ? -ENOMEM : 0;
    }
    if (error) {
        if (shared)
            shared_detach(task, region.attachment);
        return error;
    }
    if (shared)
        shared_place(region.attachment, address, size, region.protection, offset);
    if (flags & MAP_STACK) /* a stack is mostly unused, so huge pages would waste memory */
        madvise((void *)address, size, MADV_NOHUGEPAGE);
    region.start = address;
    region.end = address + size;
    region_add(task, region);
    return copied && (error = fill(task, region, file)) ? error : (long)address;
}

long memory_protect(struct task *task, uint64_t address, uint64_t size, int protection)
{
    size = ROUND_UP(size, PAGE);
    if (address % PAGE)
        return -EINVAL;
    if (!size)
        return 0;
    if (!rank_owns(task->rank, address, size, PROT_NONE))
        return -ENOMEM;
    if (protection & PROT_GROWSDOWN) { /* the loader makes a whole stack executable so */
        size += address - region_at(task->rank, address)->start;
        address = region_at(task->rank, address)->start;
    }
    if (!region_at(task->rank, address)->borrowed && mprotect((void *)address, size, effective(protection)))
        return -errno;
    region_protect(task->rank, address, address + size, effective(protection));
    return 0;
}

long syscall_mmap(struct task *task, const uint64_t *arg)
{
    struct file *file = arg[3] & MAP_ANONYMOUS ? NULL : file_get(task, arg[4]);
    if (!(arg[3] & MAP_ANONYMOUS) && !file)
        return -EBADF;
    if (file && S_ISCHR(file->status.st_mode) && file->status.st_rdev == 0x105) /* /dev/zero */
        file = NULL;
    return memory_map(task, arg[0], arg[1], arg[2], arg[3], file, arg[5]);
}

long syscall_munmap(struct task *task, const uint64_t *arg)
{
    if (arg[0] % PAGE || !arg[1] || (arg[0] | arg[1]) >> 47)
        return -EINVAL;
    region_remove(task, arg[0], arg[0] + ROUND_UP(arg[1], PAGE), true);
    return 0;
}

long syscall_mprotect(struct task *task, const uint64_t *arg)
{
    return arg[2] & ~KNOWN_PROTECTION ? -EINVAL : memory_protect(task, arg[0], arg[1], arg[2]);
}

long syscall_mremap(struct task *task, const uint64_t *arg)
{
    uint64_t from = arg[0], old_size = ROUND_UP(arg[1], PAGE), size = ROUND_UP(arg[2], PAGE);
    bool fixed = arg[3] & MREMAP_FIXED;
    if (from % PAGE || !size || size >> 47 || arg[3] & ~(MREMAP_MAYMOVE | MREMAP_FIXED))
        return -EINVAL;
    if (fixed && (!(arg[3] & MREMAP_MAYMOVE) || (arg[4] < from + old_size && from < arg[4] + size)))
        return -EINVAL;
    if (!old_size || !rank_owns(task->rank, from, old_size, PROT_NONE))
        return -EFAULT;
    if (size <= old_size && !fixed) {
        region_remove(task, from + size, from + old_size, true);
        return from;
    }
    struct region old = *region_at(task->rank, from);
    if (!fixed && old.anonymous && size < memory_total() && claim(task, from + old_size, size - old_size))
        return memory_protect(task, from + old_size, size - old_size, old.protection) ?: (long)from;
    if (!(arg[3] & MREMAP_MAYMOVE))
        return -ENOMEM;
    if (!old.anonymous && !old.attachment)
        return rank_refuse(task->rank, "mremap of a private file mapping");
    if (old.attachment && old.attachment->sysv)
        return rank_refuse(task->rank, "mremap of a System V segment");

    int how = fixed ? MAP_FIXED : 0;
    long to = old.attachment
                  ? memory_map(task, arg[4], size, old.protection, how | MAP_SHARED,
                               old.attachment->file, old.offset + from - old.start)
                  : memory_map(task, fixed ? arg[4] : 0, size, READ_WRITE, how | ANONYMOUS, NULL, 0);
    if (to < 0)
        return to;
    if (old.anonymous) {
        memory_protect(task, from, old_size, old.protection | PROT_READ);
        memcpy((void *)to, (void *)from, LESSER(size, old_size));
        memory_protect(task, to, size, old.protection);
    }
    region_remove(task, from, from + old_size, true);
    return to;
}

/* The heap grows by huge pages: one fault then does the work of 512. */
long syscall_brk(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    if (!rank->heap_start) {
        long start = memory_map(task, 0, HEAP_SIZE, PROT_NONE, ANONYMOUS, NULL, 0);
        rank->heap_start = rank->heap_end = start < 0 ? 0 : start;
    }
    uint64_t end = arg[0], old_end = rank->heap_end;
    uint64_t top = ROUND_UP(end, HUGE_PAGE), old_top = ROUND_UP(old_end, HUGE_PAGE);
    if (end < rank->heap_start || end - rank->heap_start > LESSER(HEAP_SIZE - HUGE_PAGE, memory_total()))
        return old_end;
    if (top > old_top && memory_protect(task, old_top, top - old_top, READ_WRITE))
        return old_end;
    if (top < old_top)
        memory_map(task, top, old_top - top, PROT_NONE, ANONYMOUS | MAP_FIXED, NULL, 0);
    uint64_t fresh = ROUND_UP(end, PAGE), used = LESSER(ROUND_UP(old_end, PAGE), top);
    if (fresh < used && rank_owns(rank, fresh, used - fresh, PROT_WRITE))
        memset((void *)fresh, 0, used - fresh);
    return rank->heap_end = end;
}

/* Later advice, such as MADV_GUARD_INSTALL, has effects. Its users fall back when it is unknown. */
static bool is_known_advice(unsigned advice)
{
    return advice <= MADV_DONTNEED || (advice >= MADV_FREE && advice <= LAST_ADVICE);
}

long syscall_madvise(struct task *task, const uint64_t *arg)
{
    uint64_t start = arg[0], end = start + ROUND_UP(arg[1], PAGE);
    int advice = arg[2];
    if (start % PAGE || !is_known_advice(advice))
        return -EINVAL;
    if (!rank_owns(task->rank, start, end - start, PROT_NONE))
        return -ENOMEM;
    if (advice == MADV_REMOVE) /* as on a file system that cannot punch holes */
        return -EOPNOTSUPP;
    for (struct region *region; advice == MADV_DONTNEED && start < end; start = region->end) {
        if ((region = region_at(task->rank, start))->anonymous)
            madvise((void *)start, LESSER(region->end, end) - start, MADV_DONTNEED);
        else if (!region->attachment && region->protection & PROT_WRITE) /* Linux would read it anew */
            return rank_refuse(task->rank, "MADV_DONTNEED on a writable private file mapping");
    }
    return 0;
}

long syscall_msync(struct task *task, const uint64_t *arg)
{
    long error = arg[0] % PAGE ? -EINVAL : 0;
    for (uint64_t at = arg[0]; !error && at < arg[0] + arg[1];) {
        struct region *region = region_at(task->rank, at);
        if (!region)
            return -ENOMEM;
        at = region->end;
        if (region->attachment && region->attachment->file)
            error = shared_save(task, region->attachment->file);
    }
    return error;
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
