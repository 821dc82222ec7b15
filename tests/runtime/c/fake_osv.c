/* What the runtime needs of OSv where Linux's libc does not already act alike, and a bare rank. */
#include <sys/shm.h>

#include "runtime.h"

void *__real_mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset);
int __real_munmap(void *address, size_t size);

/* OSv takes the first room at or above a hint, where Linux would take any. Above the hint, it
 * aligns a large mapping to a huge page. */
void *__wrap_mmap(void *hint, size_t size, int protection, int flags, int fd, off_t offset)
{
    for (size_t step = size < HUGE_PAGE ? PAGE : HUGE_PAGE;; step *= 2) {
        void *got = __real_mmap(hint, size, protection, flags, fd, offset);
        if (!hint || got == hint || got == MAP_FAILED)
            return got;
        __real_munmap(got, size);
        hint = (void *)ROUND_UP((uint64_t)hint + 1, step);
    }
}

/* OSv refuses a range that has a hole. */
int __wrap_munmap(void *address, size_t size)
{
    return msync(address, size, MS_ASYNC) ?: __real_munmap(address, size);
}

/* OSv's id of a segment is a descriptor that can be mapped. */
int shmget(key_t key, size_t size, int flags)
{
    int fd = memfd_create("segment", 0);
    (void)key, (void)flags;
    CHECK(!ftruncate(fd, size));
    return fd;
}

/* These work on the page tables and the other CPUs. */
void pages_forget(uint64_t start, uint64_t end)
{
    (void)start, (void)end;
}

void pages_forget_shared(struct rank *rank, uint64_t start, uint64_t end)
{
    (void)rank, (void)start, (void)end;
}

void osv_flush_all_cpus(void)
{
}

int64_t vdso_read_clock(void)
{
    return clock_now();
}

__attribute__((constructor)) static void boot(void)
{
    xstate_measure();
}

struct task *fake_rank_start(void)
{
    static struct rank_record record;
    struct rank *rank = allocate(sizeof *rank);
    *rank = (struct rank){.record = &record, .pid = getpid(), .uid = getuid(), .lock = PTHREAD_MUTEX_INITIALIZER};
    rank->actions = signal_default_actions();
    rank->limits[RLIMIT_SIGPENDING].rlim_cur = RLIM_INFINITY;
    rank->limits_known = 1 << RLIMIT_SIGPENDING;
    rank->supervisor = task_create(rank, 0);
    rank->tasks = task_create(rank, rank->pid);
    rank->connection = connection_open(rank, 2);
    pthread_mutex_lock(&rank->lock);
    return rank->tasks;
}

void fake_rank_end(struct task *task)
{
    struct rank *rank = task->rank;
    region_remove(task, 0, UINT64_MAX, true);
    task_release(task);
    descriptors_forget(task);
    signal_forget(&rank->signals);
    connection_close(rank->connection);
    pthread_mutex_unlock(&rank->lock);
    free(rank->regions);
    free(rank->descriptors);
    rank->supervisor->next = rank->tasks;
    for (struct task *each = rank->supervisor, *next; each; each = next) {
        next = each->next;
        signal_forget(&each->signals);
        free(each->cpu.xstate);
        free(each);
    }
    free(rank->actions);
    free(rank);
}
