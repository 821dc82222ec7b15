/* OSv never swaps, so locking memory only brings it in. But programs test the limit with it, and
 * Linux treats locked memory differently in madvise and msync. So its checks are made here. */
#include <sys/resource.h>

#include "host/connection.h"
#include "mm/mm.h"

#define LOCK_ON_FAULT 1     /* MLOCK_ONFAULT */
#define LOCK_ALL_ON_FAULT 4 /* MCL_ONFAULT */

uint64_t memlock_limit(struct task *task)
{
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    if (task->rank->uid)
        HOST(task, SYS_prlimit64, VALUE(0), VALUE(RLIMIT_MEMLOCK), VALUE(0), OUTPUT(&limit, sizeof limit));
    return limit.rlim_cur;
}

/* The size of the regions outside a range: of all, or of the locked ones. The first thread's stack
 * does not count, since all of it is mapped here, and on Linux only the part in use. */
static uint64_t size_outside(struct rank *rank, uint64_t start, uint64_t end, bool all)
{
    uint64_t total = 0;
    for (struct region *each = rank->regions; each < rank->regions + rank->region_count && each->start < MAPPINGS_END; each++) {
        uint64_t from = GREATER(start, each->start), to = LESSER(end, each->end);
        total += all || each->locked ? each->end - each->start - (from < to ? to - from : 0) : 0;
    }
    return total;
}

static void set_locked(struct rank *rank, uint64_t start, uint64_t end, bool locked)
{
    for (struct region *each = region_isolate(rank, start, end);
         each < rank->regions + rank->region_count && each->start < end; each++)
        each->locked = locked;
}

static long change(struct task *task, const uint64_t *arg, bool locked, bool populates)
{
    struct rank *rank = task->rank;
    uint64_t start = ROUND_DOWN(arg[0], PAGE), size = ROUND_UP(arg[1] + arg[0] % PAGE, PAGE);
    uint64_t limit = locked ? memlock_limit(task) : RLIM_INFINITY;
    if (!limit)
        return -EPERM;
    if (limit != RLIM_INFINITY && (size > limit || size + size_outside(rank, start, start + size, false) > limit))
        return -ENOMEM;
    if (start + size < start)
        return -EINVAL;
    if (!region_allows(rank, start, size, PROT_NONE))
        return -ENOMEM;
    set_locked(rank, start, start + size, locked);
    if (populates)
        memory_populate(rank, start, start + size);
    return populates && !region_allows(rank, start, size, PROT_READ) ? -ENOMEM : 0;
}

long syscall_mlock(struct task *task, const uint64_t *arg)
{
    return change(task, arg, true, true);
}

long syscall_mlock2(struct task *task, const uint64_t *arg)
{
    return (unsigned)arg[2] & ~LOCK_ON_FAULT ? -EINVAL : change(task, arg, true, !(unsigned)arg[2]);
}

long syscall_munlock(struct task *task, const uint64_t *arg)
{
    return change(task, arg, false, false);
}

long syscall_mlockall(struct task *task, const uint64_t *arg)
{
    int flags = arg[0];
    if (!(flags & (MCL_CURRENT | MCL_FUTURE)) || flags & ~(MCL_CURRENT | MCL_FUTURE | LOCK_ALL_ON_FAULT))
        return -EINVAL;
    uint64_t limit = memlock_limit(task);
    if (!limit)
        return -EPERM;
    if (flags & MCL_CURRENT && size_outside(task->rank, 0, 0, true) > limit)
        return -ENOMEM;
    if (flags & MCL_CURRENT)
        set_locked(task->rank, 0, UINT64_MAX, true);
    task->rank->lock_limit = limit;
    task->rank->locks_new_memory = flags & MCL_FUTURE;
    return 0;
}

long syscall_munlockall(struct task *task, const uint64_t *arg)
{
    (void)arg;
    set_locked(task->rank, 0, UINT64_MAX, false);
    task->rank->locks_new_memory = false;
    return 0;
}
