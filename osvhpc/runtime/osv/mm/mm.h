/* Which part of the guest's one address space belongs to a rank. */
#pragma once

#include <sys/mman.h>
#include <sys/stat.h>

#include "sys/rank.h"

/* Far from where OSv puts thread stacks. It leaves stale TLB entries on a CPU that runs kernel
 * threads, and those write to stacks, so a stack must never reuse a rank's addresses. */
#define RANK_SPACE 0x300000000000UL
#define RANK_SPACE_END 0x400000000000UL
/* Memory that other processes of the host map too lies here, at its physical address. */
#define DIMM_SPACE (RANK_SPACE - (8UL << 40))

/* RANK_SPACE is cut into parts, and each rank's mappings start in a part of its own. A later rank
 * that reuses the part gets the same addresses, so an emulator keeps its translated libraries. */
#define RANK_PART ((24UL << 30) + 37 * PAGE) /* uneven, to spread ranks over the TLB's sets */
#define RANK_PARTS 512
#define REGION_STEP 256 /* a list of regions grows by this many */

struct file;

/* One mmap of a host file or one shmat, held by every region that is left of it. */
struct attachment {
    struct page_cache *cache; /* of a shared mapping */
    struct segment *segment;  /* instead, if other guests share it */
    struct sysv *sysv;        /* instead, and with no file, for a System V segment */
    struct file *file;        /* alone, for the part of a private mapping that is past its end */
    int regions;
    struct attachment *next;

    /* With a cache. The last four are under the cache's lock. */
    struct rank *rank;
    uint64_t address, offset, size;
    bool may_write;
    bool has_stored, has_writable_pages;
    struct attachment *next_in_cache, *previous_in_cache;
};

struct region {
    uint64_t start, end;
    uint8_t protection;
    bool anonymous, shared, locked;
    bool read_only; /* mprotect cannot make it writable */
    bool past_end;  /* of a privately mapped file */
    bool borrowed;  /* not the rank's to unmap or protect */
    struct attachment *attachment;
    uint64_t offset;
    const char *name;
};

static inline struct page_cache *region_cache(const struct region *region)
{
    return region && region->attachment ? region->attachment->cache : NULL;
}

/* Whether the runtime handles its page faults. To OSv, such a region is always PROT_NONE. */
static inline bool region_is_paged(const struct region *region)
{
    return region->attachment && (region->past_end || region->attachment->cache);
}

/* Declares a task with which any thread can call the host for a rank, under that rank's lock. Like
 * the supervisor, it waits for its reply even if the rank is ending. */
#define WITH_HELPER_TASK(name, its_rank)                                 \
    __attribute__((cleanup(helper_task_end))) struct task name = {       \
        .rank = (its_rank), .sleep_lock = PTHREAD_MUTEX_INITIALIZER, .wake_up = PTHREAD_COND_INITIALIZER}

static inline void helper_task_end(struct task *task)
{
    pthread_cond_destroy(&task->wake_up);
    pthread_mutex_destroy(&task->sleep_lock);
}

/* mm/regions.c */
struct region *region_at(struct rank *rank, uint64_t address);
struct region *region_after(struct rank *rank, uint64_t address); /* the first that ends later */
/* Splits regions at both ends of a range, and gives the first that ends after START. */
struct region *region_isolate(struct rank *rank, uint64_t start, uint64_t end);
void region_add(struct task *task, struct region region);
/* Forgets the rank's regions in a range, and with UNMAP also returns them to OSv. */
void region_remove(struct task *task, uint64_t start, uint64_t end, bool unmap);
void region_protect(struct rank *rank, uint64_t start, uint64_t end, int protection);
uint64_t region_total(struct rank *rank);
bool region_allows(struct rank *rank, uint64_t address, uint64_t size, int protection);
/* Call it before taking away any access: process_vm_readv may be copying without the rank's lock. */
void regions_await_unpinned(struct rank *rank);
void attachment_release(struct task *task, struct attachment *attachment);

/* mm/fault.c */
/* As region_allows, but it also brings in the pages of mapped files, for which it may sleep. If it
 * is true, the runtime may access the range until it next gives up the rank's lock. */
bool rank_owns(struct rank *rank, uint64_t address, uint64_t size, int protection);
/* The first page in a range on which an access would fault for lack of memory_fault, or END. */
uint64_t memory_first_absent(struct rank *rank, uint64_t start, uint64_t end, int access);
bool memory_fault(struct rank *rank, uint64_t address, int access); /* true if it can be tried again */

/* mm/address_space.c. Takes the first free range at or above WANTED, or gives 0. */
uint64_t space_take(uint64_t wanted, uint64_t size, bool exactly);
void space_release(uint64_t start, uint64_t end);

/* mm/uaccess.c */
long copy_in(struct task *task, void *to, uint64_t from, size_t size);
long copy_out(struct task *task, uint64_t to, const void *from, size_t size);
long copy_string(struct task *task, char *to, uint64_t from, size_t size);

/* mm/mmap.c */
long memory_map(struct task *task, uint64_t address, uint64_t size, int protection, int flags,
                struct file *file, uint64_t offset);
long memory_protect(struct task *task, uint64_t address, uint64_t size, int protection);
uint64_t memory_total(void);
uint64_t memory_free(void);

/* compat/page_tables.c. Other CPUs may use a changed entry until pages_flush. */
void *pages_allocate(void); /* one page */
void pages_free(void *page);
void pages_map(uint64_t address, void *page, int protection);
bool pages_allow(uint64_t address, int access);
void pages_write_protect(uint64_t start, uint64_t end);
void pages_forget(uint64_t start, uint64_t end);
/* Call it before a range is unmapped or mapped anew. If it is true, call pages_flush afterwards. */
bool pages_forget_shared(struct rank *rank, uint64_t start, uint64_t end);
void pages_flush(void);
uint64_t pages_physical(uint64_t address); /* of a small page, or 0 */
void *pages_map_dimm(uint64_t physical, uint64_t size);

/* mm/oom_watchdog.c */
void oom_watchdog_start(void);

/* mm/node_shm.c */
void node_shm_found_at(uint64_t physical);
bool node_shm_wanted(struct task *task, struct file *file);
long node_shm_map(struct task *task, struct file *file, uint64_t offset, uint64_t size);
void node_shm_detach(struct segment *segment);

/* mm/shm.c */
void sysv_detach(struct task *task, struct sysv *segment);

/* mm/filemap.c */
long filemap_attach(struct task *task, struct file *file, uint64_t offset, uint64_t size,
                    struct attachment **attachment);
void filemap_detach(struct rank *rank, struct attachment *attachment);
void filemap_unmap_all(struct task *task);
long filemap_fault(struct rank *rank, uint64_t address, int access);
/* These keep a mapped file in step with the calls on it. Flush a range before the host reads or
 * changes it, and reload it after a change. */
#define TO_THE_END UINT64_MAX
bool filemap_exists(const struct stat *file);
void filemap_flush(struct rank *rank, const struct stat *file, uint64_t offset, uint64_t size, bool may_grow);
void filemap_flush_all(struct rank *rank);
long filemap_reload(struct rank *rank, const struct stat *file, uint64_t offset, uint64_t size);
