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

/* Page tables, for mapped files. Pages come from one memfd, so that each can be mapped again. */
#define POOL_PAGES 1024
static int pool_fd;
static char *pool;
static bool taken[POOL_PAGES];
static struct entry { uint64_t address; int protection; } entries[POOL_PAGES];

void *pages_allocate(void)
{
    if (!pool) {
        pool_fd = shmget(IPC_PRIVATE, POOL_PAGES * PAGE, 0);
        pool = __real_mmap(NULL, POOL_PAGES * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, pool_fd, 0);
    }
    bool *unused = memchr(taken, false, sizeof taken);
    CHECK(unused);
    *unused = true;
    return memset(pool + (unused - taken) * PAGE, 0xa5, PAGE);
}

void pages_free(void *page)
{
    CHECK(taken[((char *)page - pool) / PAGE]);
    taken[((char *)page - pool) / PAGE] = false;
    memset(page, 0x5a, PAGE);
}

static struct entry *entry_for(uint64_t address)
{
    for (struct entry *each = entries; each < entries + POOL_PAGES; each++)
        if (each->address == address)
            return each;
    return NULL;
}

void pages_map(uint64_t address, void *page, int protection)
{
    *(entry_for(address) ?: entry_for(0)) = (struct entry){address, protection};
    __real_mmap((void *)address, PAGE, protection, MAP_SHARED | MAP_FIXED, pool_fd, (char *)page - pool);
}

bool pages_allow(uint64_t address, int access)
{
    return entry_for(address) && (entry_for(address)->protection & access) == access;
}

void pages_write_protect(uint64_t start, uint64_t end)
{
    for (struct entry *each = entries; each < entries + POOL_PAGES; each++)
        if (each->address >= start && each->address < end)
            mprotect((void *)each->address, PAGE, each->protection &= ~PROT_WRITE);
}

void pages_forget(uint64_t start, uint64_t end)
{
    for (struct entry *each = entries; each < entries + POOL_PAGES; each++) {
        if (each->address >= start && each->address < end) {
            __real_mmap((void *)each->address, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
            each->address = 0;
        }
    }
}

bool pages_forget_shared(struct rank *rank, uint64_t start, uint64_t end)
{
    (void)rank;
    pages_forget(start, end);
    return true;
}

void pages_flush(void)
{
}

/* There is no thread for it: on_runtime.c calls writeback_run between calls. */
void writeback_start(void)
{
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
    CHECK(!memchr(taken, true, sizeof taken));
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
