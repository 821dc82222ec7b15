/* What the runtime needs of OSv where Linux's libc does not already act alike, and a bare rank. */
#include "runtime.h"

/* Physical memory is one array. The test's own memory, which it lends to the rank, lies above it. */
#define POOL_PAGES 8192
#define LENT (1UL << 50)
static char pool[POOL_PAGES * PAGE] __attribute__((aligned(4096)));
static bool taken[POOL_PAGES], taken_at_boot[POOL_PAGES];
static uint64_t kernel_root;

void *pages_allocate(void)
{
    bool *unused = memchr(taken + 1, false, sizeof taken - 1);
    CHECK(unused);
    *unused = true;
    return memset(pool + (unused - taken) * PAGE, 0xa5, PAGE);
}

void pages_free(void *page)
{
    CHECK(taken[pages_physical(page) / PAGE]);
    taken[pages_physical(page) / PAGE] = false;
    memset(page, 0x5a, PAGE);
}

void *pages_allocate_huge(void)
{
    for (size_t first = POOL_PAGES / 2; first < POOL_PAGES; first += ENTRIES) {
        if (!memchr(taken + first, true, ENTRIES)) {
            memset(taken + first, true, ENTRIES);
            return pool + first * PAGE;
        }
    }
    return NULL;
}

void pages_free_huge(void *page)
{
    for (size_t at = 0; at < HUGE_PAGE; at += PAGE)
        pages_free((char *)page + at);
}

uint64_t pages_physical(const void *page)
{
    return (const char *)page - pool;
}

void *pages_virtual(uint64_t physical)
{
    return physical & LENT ? (void *)(physical - LENT) : pool + physical;
}

uint64_t pages_resolve(const void *mapped)
{
    return (uint64_t)mapped | LENT;
}

uint64_t pages_kernel_root(void)
{
    return kernel_root;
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
    uint64_t *root = memset(pages_allocate(), 0, PAGE);
    root[0] = pages_physical(memset(pages_allocate(), 0, PAGE));
    kernel_root = pages_physical(root);
    page_table_release(page_table_create()); /* the runtime never frees one */
    memcpy(taken_at_boot, taken, sizeof taken);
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
    rank->leader = rank;
    rank->references = 1;
    space_create(rank);
    rank->supervisor = task_create(rank, 0);
    rank->tasks = task_create(rank, rank->pid);
    rank->connection = connection_open(rank, 2);
    pthread_mutex_lock(&rank->lock);
    return rank->tasks;
}

void fake_rank_end(struct task *task)
{
    struct rank *rank = task->rank;
    space_destroy(task);
    CHECK(!memcmp(taken, taken_at_boot, sizeof taken));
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
    free(rank->crash);
    free(rank->actions);
    free(rank);
}
