/* OSv's mmap works on the guest's one address space. These calls work on a process's own. */
#include <sys/sysinfo.h>

#include "fs/file.h"
#include "mm/page_table.h"

#define SMALL_HEAP (1UL << 20)
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define KNOWN_PROTECTION (READ_WRITE | PROT_EXEC | PROT_GROWSDOWN | 8 /* PROT_SEM */)
#define ZERO_DEVICE 0x105 /* /dev/zero */
#define LEAVES_MAPPED 4   /* MREMAP_DONTUNMAP, which older headers lack */
#define MAP_KIND 0xf
#define VALIDATED 3 /* MAP_SHARED_VALIDATE */
#define VALID_FLAGS 0xfc17f9f3 /* those that it accepts on a file system without DAX */
#define USUAL_MOST_REGIONS 65530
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

static long check_file(struct task *task, struct file *file, struct region *region, int protection, int flags)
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
    region->read_only = shared && (access != O_RDWR || seals_forbid_writing(task, file));
    return region->read_only && protection & PROT_WRITE ? -EPERM : 0;
}

static bool is_data(const struct region *region)
{
    return region->protection & PROT_WRITE && !region->shared;
}

/* Checks the limits on a process's memory as if ADDED replaced what is in its range. The first
 * thread's stack is mapped in whole, where Linux maps only what is used, so it does not count. */
static long check_limits(struct rank *rank, const struct region *added)
{
    uint64_t size = added->end - added->start, all = size, data = size, locked = size;
    rlim_t most = limit_if_known(rank, RLIMIT_AS);
    rlim_t most_data = is_data(added) ? limit_if_known(rank, RLIMIT_DATA) : RLIM_INFINITY;
    rlim_t most_locked = added->locked ? rank->lock_limit : RLIM_INFINITY;
    if ((most & most_data & most_locked) == RLIM_INFINITY)
        return 0;
    for (struct region *each = rank->regions; each < rank->regions + rank->region_count && each->start < MAPPINGS_END; each++) {
        uint64_t from = GREATER(added->start, each->start), to = LESSER(added->end, each->end);
        size = each->end - each->start - (from < to ? to - from : 0);
        all += size;
        data += is_data(each) ? size : 0;
        locked += each->locked ? size : 0;
    }
    return locked > most_locked ? -EAGAIN : all > most || data > most_data ? -ENOMEM : 0;
}

/* Without Linux's limit on their number, a program that leaks mappings would use up the guest's memory. */
static bool has_too_many_regions(struct task *task)
{
    static _Atomic uint64_t most;
    if (task->rank->region_count <= USUAL_MOST_REGIONS)
        return false;
    if (!most) {
        char text[24];
        uint64_t setting;
        file_read_line(task, "/proc/sys/vm/max_map_count", text, sizeof text);
        most = parse_number(text, &setting) ? setting : USUAL_MOST_REGIONS;
    }
    return task->rank->region_count > most;
}

static long choose_address(struct rank *rank, uint64_t address, uint64_t size, int flags)
{
    if (!(flags & (MAP_FIXED | MAP_FIXED_NOREPLACE))) {
        address = ROUND_DOWN(address, PAGE);
        bool is_good = space_may_have(address, size) && space_is_free(rank, address, size) &&
                       (address >= KERNEL_END || address + size <= KERNEL_START) && address + size <= MAPPINGS_END;
        return is_good ? (long)address : (long)space_find(rank, size, flags & MAP_32BIT) ?: -ENOMEM;
    }
    if (address > SPACE_END - size)
        return -ENOMEM;
    if (address < LOWEST_ADDRESS)
        return -EPERM;
    if (!space_may_have(address, size))
        return flags & MAP_FIXED_NOREPLACE ? -EEXIST : rank_refuse(rank, "mmap at the fixed address %#lx", address);
    return flags & MAP_FIXED_NOREPLACE && !space_is_free(rank, address, size) ? -EEXIST : (long)address;
}

long memory_map_region(struct task *task, struct region region, uint64_t size, int flags)
{
    long start = choose_address(task->rank, region.start, size, flags);
    region.start = start;
    region.end = start + size;
    region.name = region.name ?: region.object ? region.object->name : NULL;
    long error = start < 0 ? start : check_limits(task->rank, &region);
    if (error && region.attachment && !region.attachment->regions)
        attachment_release(task, region.attachment);
    if (error)
        return error;
    if (region_cache(&region))
        region.attachment->address = start;
    region_add(task, region);
    return start;
}

static struct attachment *keep_open(struct file *file)
{
    struct attachment *attachment = allocate(sizeof *attachment);
    attachment->file = file;
    file->references++;
    return attachment;
}

/* The pages of a private mapping that are past its file's end are read if the file grows. */
static void watch_for_growth(struct task *task, struct region region, uint64_t size, struct file *file)
{
    uint64_t end = ROUND_UP(region.object->size, PAGE), filled = end - LESSER(end, region.offset);
    if (filled >= size)
        return;
    region.end = region.start + size;
    region.start += filled;
    region.offset += filled;
    region.past_end = true;
    region.name = region.object->name;
    region.attachment = keep_open(file);
    region_add(task, region);
}

static long find_pages(struct task *task, struct region *region, struct file *file, uint64_t size, int flags)
{
    if (!file) {
        region->offset = 0;
        region->object = region->shared ? object_anonymous(size) : NULL;
        return 0;
    }
    if (!region->shared || file->image) /* only loaders give MAP_DENYWRITE, just after they open */
        return file_content(task, file, region->offset, size, flags & MAP_DENYWRITE, &region->object);
    if (!node_shm_wanted(task, file))
        return filemap_attach(task, file, region->offset, size, !region->read_only, &region->attachment);
    long error = node_shm_attach(task, file, region->offset + size, &region->object);
    region->attachment = error ? NULL : keep_open(file); /* or the host might give its inode to another file */
    return error;
}

void memory_populate(struct rank *rank, uint64_t start, uint64_t end)
{
    if (end - start > memory_free() / 2)
        return;
    for (size_t size; start < end; start += size) {
        size = end - start;
        if (!memory_span(rank, start, &size, PROT_READ))
            return;
    }
}

long memory_map(struct task *task, uint64_t address, uint64_t size, int protection, int flags,
                struct file *file, uint64_t offset)
{
    struct rank *rank = task->rank;
    int kind = flags & MAP_KIND;
    struct region region = {
        .start = address, .protection = effective(protection), .anonymous = !file, .shared = flags & MAP_SHARED,
        .read_unasked = protection && !(protection & PROT_READ),
        .locked = flags & MAP_LOCKED || rank->locks_new_memory, .offset = offset,
        .grows_down = flags & MAP_GROWSDOWN,
        .small_pages = flags & (MAP_STACK | MAP_GROWSDOWN)}; /* a stack is mostly unused, so huge pages would waste memory */
    if (!size || offset % PAGE || (flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) && address % PAGE) || !kind ||
        kind > (file ? VALIDATED : MAP_PRIVATE))
        return -EINVAL;
    if (region.grows_down && (file || region.shared))
        return -EINVAL;
    if (size >> AREA_SHIFT || has_too_many_regions(task))
        return -ENOMEM;
    size = ROUND_UP(size, PAGE);
    if (!file && protection & PROT_WRITE && !(flags & MAP_NORESERVE) && size > memory_total())
        return -ENOMEM;
    if (file && offset > INT64_MAX - size)
        return -EOVERFLOW;
    if (region.locked && !(rank->lock_limit = memlock_limit(task)))
        return -EPERM;
    long start = (file ? check_file(task, file, &region, protection, flags) : 0)
                 ?: find_pages(task, &region, file, size, flags) ?: memory_map_region(task, region, size, flags);
    region.start = start;
    if (start > 0 && file && !region.shared && !file->image && !(flags & MAP_DENYWRITE))
        watch_for_growth(task, region, size, file);
    object_put(region.object);
    if (start > 0 && flags & (MAP_POPULATE | MAP_LOCKED))
        memory_populate(rank, start, start + size);
    return start;
}

long memory_protect(struct task *task, uint64_t address, uint64_t size, int protection)
{
    struct rank *rank = task->rank;
    uint64_t end = address + ROUND_UP(size, PAGE), done;
    if (address % PAGE)
        return -EINVAL;
    if (!size)
        return 0;
    if (end <= address || !region_allows(rank, address, end - address, PROT_NONE))
        return -ENOMEM;
    if (protection & PROT_GROWSDOWN) /* the loader makes a whole stack executable so */
        address = region_at(rank, address)->start;
    bool read_unasked = effective(protection) && !(protection & PROT_READ);
    protection = effective(protection);
    struct region *each = region_isolate(rank, done = address, end);
    for (; done < end && !(protection & PROT_WRITE && each->read_only); done = each++->end) {
        each->was_code |= each->protection & PROT_EXEC;
        each->protection = protection;
        each->read_unasked = read_unasked;
    }
    regions_await_unpinned(rank);
    page_table_protect(rank->page_table, address, done, protection);
    regions_join(rank, address, end);
    return done < end ? -EACCES : 0;
}

long syscall_mmap(struct task *task, const uint64_t *arg)
{
    struct file *file = arg[3] & MAP_ANONYMOUS ? NULL : file_get(task, arg[4]);
    if (!(arg[3] & MAP_ANONYMOUS) && (!file || file->flags & O_PATH))
        return -EBADF;
    if (!file || !S_ISCHR(file->status.st_mode) || file->status.st_rdev != ZERO_DEVICE)
        return memory_map(task, arg[0], arg[1], arg[2], arg[3], file, arg[5]);
    bool read_only = arg[3] & MAP_SHARED && (file->flags & O_ACCMODE) != O_RDWR;
    if ((file->flags & O_ACCMODE) == O_WRONLY || (read_only && arg[2] & PROT_WRITE))
        return -EACCES;
    long start = memory_map(task, arg[0], arg[1], arg[2], arg[3], NULL, arg[5]);
    struct region *region = start > 0 && read_only ? region_at(task->rank, start) : NULL;
    if (region)
        region->read_only = true;
    return start;
}

long syscall_munmap(struct task *task, const uint64_t *arg)
{
    if (arg[0] % PAGE || !arg[1] || (arg[0] | arg[1]) >> 47)
        return -EINVAL;
    region_remove(task, arg[0], arg[0] + ROUND_UP(arg[1], PAGE));
    return 0;
}

long syscall_mprotect(struct task *task, const uint64_t *arg)
{
    return arg[2] & ~KNOWN_PROTECTION ? -EINVAL : memory_protect(task, arg[0], arg[1], arg[2]);
}

/* A shared mapping of a file is made anew, since its pages stay in the file's cache. */
static long move_region(struct task *task, struct region old, uint64_t to, uint64_t size, bool fixed)
{
    struct rank *rank = task->rank;
    struct region moved = old;
    if (region_cache(&old)) {
        int flags = MAP_SHARED | (fixed ? MAP_FIXED : 0) | (old.locked ? MAP_LOCKED : 0);
        return memory_map(task, to, size, region_protection_asked(&old), flags, old.attachment->file, old.offset);
    }
    moved.start = to;
    long start = memory_map_region(task, moved, size, fixed ? MAP_FIXED : 0);
    regions_await_unpinned(rank);
    if (start > 0 && !old.shared)
        page_table_move(rank->page_table, old.start, old.start + LESSER(size, old.end - old.start), start);
    return start;
}

long syscall_mremap(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    uint64_t from = arg[0], old_size = ROUND_UP(arg[1], PAGE), size = ROUND_UP(arg[2], PAGE);
    bool fixed = arg[3] & MREMAP_FIXED, leaves = arg[3] & LEAVES_MAPPED, must_move = fixed || leaves;
    if (from % PAGE || !size || size >> 47 || arg[3] & ~(MREMAP_MAYMOVE | MREMAP_FIXED | LEAVES_MAPPED) ||
        (leaves && (!(arg[3] & MREMAP_MAYMOVE) || size != old_size)))
        return -EINVAL;
    if (fixed && (!(arg[3] & MREMAP_MAYMOVE) || arg[4] % PAGE || (arg[4] < from + old_size && from < arg[4] + size)))
        return -EINVAL;
    if (!region_at(rank, from) || !region_allows(rank, from, old_size, PROT_NONE))
        return -EFAULT;
    if (size <= old_size && !must_move) {
        region_remove(task, from + size, from + old_size);
        return from;
    }
    struct region old = *region_at(rank, from);
    if (old.end < from + LESSER(old_size, size))
        return -EFAULT;
    if (!old_size && !old.shared)
        return -EINVAL;
    old.offset += from - old.start;
    old.start = from;
    old.end = from + old_size;
    if (size >> AREA_SHIFT || (is_data(&old) && size > old_size && size - old_size > memory_total()))
        return -ENOMEM;
    bool has_room = !must_move && space_may_have(from, size) && space_is_free(rank, old.end, size - old_size) &&
                    (from > MAPPINGS_END || from + size <= MAPPINGS_END);
    if (!has_room && !(arg[3] & MREMAP_MAYMOVE))
        return -ENOMEM;
    if (size > old_size && !old.anonymous && !old.shared)
        return rank_refuse(rank, "mremap of a private file mapping to a larger size");
    if (has_room) {
        old.offset += old_size;
        old.start = old.end;
        long start = move_region(task, old, old.end, size - old_size, true);
        return start < 0 ? start : (long)from;
    }
    long to = move_region(task, old, fixed ? arg[4] : 0, size, fixed);
    if (to > 0 && old_size && !leaves)
        region_remove(task, from, from + old_size);
    return to;
}

/* A large heap grows by huge pages: one fault then does the work of 512. */
static uint64_t heap_top(uint64_t end)
{
    return end - HEAP_START > SMALL_HEAP ? ROUND_UP(end, HUGE_PAGE) : ROUND_UP(end, PAGE);
}

long syscall_brk(struct task *task, const uint64_t *arg)
{
    static const char name[] = "[heap]", zeros[PAGE];
    struct rank *rank = task->rank;
    uint64_t end = arg[0], old_end = rank->heap_end, top = heap_top(end), old_top = heap_top(old_end);
    struct region more = {.start = old_top, .protection = READ_WRITE, .anonymous = true, .name = name,
                          .locked = rank->locks_new_memory};
    if (end < HEAP_START || end - HEAP_START > memory_total())
        return old_end;
    if (top > old_top && memory_map_region(task, more, top - old_top, MAP_FIXED_NOREPLACE) < 0)
        return old_end;
    if (top < old_top)
        region_remove(task, top, old_top);
    for (uint64_t at = ROUND_UP(end, PAGE); at < LESSER(ROUND_UP(old_end, PAGE), top); at += PAGE)
        copy_out(task, at, zeros, PAGE);
    return rank->heap_end = end;
}
