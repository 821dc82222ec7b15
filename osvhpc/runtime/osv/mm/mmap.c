/* OSv has no brk or mremap, cannot map the host's files, and lets any program unmap any other's
 * memory. These calls give a rank Linux's behaviour within its own regions. */
#include "mm/mm.h"

#include <sys/sysinfo.h>

#include "fs/file.h"

#define LOW_SPACE 0x10000000UL /* for MAP_32BIT; OSv's kernel starts at 1 GiB */
#define LOW_SPACE_END 0x40000000UL
#define HEAP_SIZE (16UL << 30) /* beyond it, malloc turns to mmap */
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define KNOWN_PROTECTION (READ_WRITE | PROT_EXEC | PROT_GROWSDOWN | 8 /* PROT_SEM */)
#define MAP_KIND 0xf
#define VALIDATED 3 /* MAP_SHARED_VALIDATE */
#define VALID_FLAGS 0xfc17f9f3 /* those that it accepts on a file system without DAX */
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
    return start + size >= start && ((start >= RANK_SPACE && start + size <= RANK_SPACE_END) ||
                                     (start >= LOW_SPACE && start + size <= LOW_SPACE_END));
}

/* Maps the first free range at or above WANTED, and gives its address or 0. */
static uint64_t map_free_range(uint64_t wanted, uint64_t size, bool exactly, int protection, int fd, uint64_t offset)
{
    bool is_low = wanted < RANK_SPACE; /* OSv's own programs may be there, so OSv chooses */
    uint64_t start = is_low ? wanted : space_take(wanted, size, exactly);
    int how = (fd < 0 ? ANONYMOUS : MAP_PRIVATE) | (is_low ? 0 : MAP_FIXED);
    void *got = start ? mmap((void *)start, size, protection, how, fd, offset) : MAP_FAILED;
    if (got != MAP_FAILED && (!exactly || got == (void *)wanted))
        return (uint64_t)got;
    if (got != MAP_FAILED)
        munmap(got, size);
    space_release(start, start + size);
    return 0;
}

/* Takes exactly this range if nobody has any of it. */
static bool claim(struct task *task, uint64_t start, uint64_t size)
{
    if (!within_rank_space(start, size) || !map_free_range(start, size, true, PROT_NONE, -1, 0))
        return false;
    region_add(task, (struct region){.start = start, .end = start + size, .anonymous = true});
    return true;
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

/* A private mapping of a host file is read in whole. Pages past the file's end stay absent. */
static long fill(struct task *task, struct region region, struct file *file)
{
    uint64_t size = region.end - region.start;
    region_protect(task->rank, region.start, region.end, READ_WRITE);
    long got = file_read_at(task, file, (void *)region.start, size, region.offset);
    if (got < 0) {
        region_remove(task, region.start, region.end, true);
        return got;
    }
    uint64_t filled = ROUND_UP((uint64_t)got, PAGE);
    long error = memory_protect(task, region.start, filled, region.protection)
                     ?: memory_protect(task, region.start + filled, size - filled, PROT_NONE);
    if (error || filled == size)
        return error;
    region.start += filled;
    region.offset += filled;
    region.past_end = true;
    region.attachment = allocate(sizeof *region.attachment);
    region.attachment->file = file;
    file->references++;
    region_add(task, region);
    return 0;
}

static long check_file(struct task *task, struct file *file, int protection, int flags, uint64_t size)
{
    int access = file->flags & O_ACCMODE;
    bool shared = flags & MAP_SHARED;
    if (file->kind == FILE_HOST && S_ISCHR(file->status.st_mode))
        return rank_refuse(task->rank, "mmap of a device");
    if (file->kind != FILE_HOST || !S_ISREG(file->status.st_mode))
        return -ENODEV;
    if (flags & MAP_HUGETLB)
        return -EINVAL;
    if ((flags & MAP_KIND) == VALIDATED && flags & ~VALID_FLAGS)
        return -EOPNOTSUPP;
    if (access == O_WRONLY || (shared && protection & PROT_WRITE && access != O_RDWR))
        return -EACCES;
    if (!file->image && !shared && LESSER(size, (uint64_t)file->status.st_size) > memory_free())
        return rank_refuse(task->rank, "private mmap of a file larger than the guest's free memory");
    return 0;
}

/* Has OSv map a range, as the flags of mmap say, and gives its address. */
static long place(struct task *task, uint64_t address, uint64_t size, int protection, int flags, int fd,
                  uint64_t offset)
{
    struct rank *rank = task->rank;
    if (!(flags & (MAP_FIXED | MAP_FIXED_NOREPLACE))) {
        if (!within_rank_space(address, size))
            address = flags & MAP_32BIT ? LOW_SPACE : RANK_SPACE + rank->part * RANK_PART;
        return (long)map_free_range(ROUND_DOWN(address, PAGE), size, false, protection, fd, offset) ?: -ENOMEM;
    }
    if (flags & MAP_FIXED_NOREPLACE && !claim(task, address, size))
        return -EEXIST;
    if (!claim_gaps(task, address, address + size))
        return rank_refuse(rank, "mmap at the fixed address %#lx", address);
    regions_await_unpinned(rank);
    bool had_shared = pages_forget_shared(rank, address, address + size);
    void *got = mmap((void *)address, size, protection, (fd < 0 ? ANONYMOUS : MAP_PRIVATE) | MAP_FIXED, fd, offset);
    if (had_shared)
        pages_flush();
    return got == MAP_FAILED ? -ENOMEM : (long)address;
}

long memory_map(struct task *task, uint64_t address, uint64_t size, int protection, int flags,
                struct file *file, uint64_t offset)
{
    bool from_image = file && file->image, cached = file && !from_image && flags & MAP_SHARED;
    bool copied = file && !from_image && !cached, fixed = flags & (MAP_FIXED | MAP_FIXED_NOREPLACE);
    int kind = flags & MAP_KIND;
    struct region region = {
        .protection = effective(protection), .anonymous = !file, .shared = flags & MAP_SHARED,
        .read_only = file && flags & MAP_SHARED && (file->flags & O_ACCMODE) != O_RDWR,
        .locked = flags & MAP_LOCKED || task->rank->locks_new_memory,
        .offset = offset, .name = from_image ? file->image->path : NULL};
    long error = 0;
    if (!size || offset % PAGE || (fixed && address % PAGE) || !kind || kind > (file ? VALIDATED : MAP_PRIVATE))
        return -EINVAL;
    if (size >= RANK_SPACE_END - RANK_SPACE)
        return -ENOMEM;
    size = ROUND_UP(size, PAGE);
    if (!file && protection & PROT_WRITE && !(flags & MAP_NORESERVE) && size > memory_total())
        return -ENOMEM;
    if (file && (error = check_file(task, file, protection, flags, size)))
        return error;
    if (cached && node_shm_wanted(task, file))
        return fixed ? rank_refuse(task->rank, "mmap at a fixed address of a file that guests share")
                     : node_shm_map(task, file, offset, size);
    if (cached && (error = filemap_attach(task, file, offset, size, &region.attachment)))
        return error;
    if (copied)
        filemap_flush(task->rank, &file->status, offset, size, false);

    long start = place(task, address, size, cached ? PROT_NONE : copied ? READ_WRITE : region.protection,
                       flags, from_image ? file->image->fd : -1, from_image ? offset : 0);
    if (start < 0) {
        if (cached)
            attachment_release(task, region.attachment);
        return start;
    }
    if (cached)
        region.attachment->address = start;
    if (flags & MAP_STACK) /* a stack is mostly unused, so huge pages would waste memory */
        madvise((void *)start, size, MADV_NOHUGEPAGE);
    region.start = start;
    region.end = start + size;
    region_add(task, region);
    return copied && (error = fill(task, region, file)) ? error : start;
}

static long protect_region(struct region *region, int protection)
{
    if (protection & PROT_WRITE && region->read_only)
        return -EACCES;
    if (region_cache(region) && protection != region->protection) { /* its pages will fault in again */
        pages_forget(region->start, region->end);
        pages_flush();
    }
    if (!region_is_paged(region) && !region->borrowed &&
        mprotect((void *)region->start, region->end - region->start, protection))
        return -errno;
    region->protection = protection;
    return 0;
}

long memory_protect(struct task *task, uint64_t address, uint64_t size, int protection)
{
    struct rank *rank = task->rank;
    uint64_t end = address + ROUND_UP(size, PAGE);
    if (address % PAGE)
        return -EINVAL;
    if (!size)
        return 0;
    if (end <= address || !region_allows(rank, address, end - address, PROT_NONE))
        return -ENOMEM;
    if (protection & PROT_GROWSDOWN) /* the loader makes a whole stack executable so */
        address = region_at(rank, address)->start;
    regions_await_unpinned(rank);
    long error = 0;
    for (struct region *each = region_isolate(rank, address, end); !error && address < end; address = each++->end)
        error = protect_region(each, effective(protection));
    return error;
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
    if (!fixed && old.anonymous && size < memory_total() && claim(task, from + old_size, size - old_size)) {
        region_at(task->rank, from + old_size)->shared = old.shared;
        return memory_protect(task, from + old_size, size - old_size, old.protection) ?: (long)from;
    }
    if (!(arg[3] & MREMAP_MAYMOVE))
        return -ENOMEM;
    if (!old.anonymous && (!old.attachment || old.past_end))
        return rank_refuse(task->rank, "mremap of a private file mapping");
    if (old.attachment && old.attachment->sysv)
        return rank_refuse(task->rank, "mremap of a System V segment");

    int how = (fixed ? MAP_FIXED : 0) | (old.shared ? MAP_SHARED : MAP_PRIVATE) | (old.locked ? MAP_LOCKED : 0);
    long to = old.attachment
                  ? memory_map(task, fixed ? arg[4] : 0, size, old.protection, how,
                               old.attachment->file, old.offset + from - old.start)
                  : memory_map(task, fixed ? arg[4] : 0, size, READ_WRITE, how | MAP_ANONYMOUS, NULL, 0);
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
