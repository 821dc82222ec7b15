/* A process's address space: its regions, and what is mapped in them. */
#pragma once

#include <sys/mman.h>
#include <sys/stat.h>

#include "sys/rank.h"

/* The lower half of the address space is eight areas of 16 TiB. A process has three of them, and
 * OSv has the rest for its programs (1), its mmap (2) and physical memory (4 to 6). */
#define AREA_SHIFT 44
#define RANK_AREAS (1 << 0 | 1 << 3 | 1 << 7)
#define LOWEST_ADDRESS 0x10000UL
#define LOW_MAPPINGS 0x10000000UL /* those with MAP_32BIT lie from here up to the kernel */
#define KERNEL_START 0x40000000UL /* a process may take these too: see page_table_hide_kernel */
#define KERNEL_END 0x80000000UL
#define DIMM_SPACE 0x280000000000UL /* memory that the host maps too, at its physical address */
#define DIMM_SPACE_END 0x300000000000UL
#define HEAP_START 0x300000000000UL
#define MAPPINGS_START 0x700000000000UL
#define MAPPINGS_END 0x7fe000000000UL
#define STACK_END 0x7ffffe000000UL
#define VDSO_START 0x7fffff000000UL
#define SPACE_END 0x7ffffffff000UL

/* Tells a process's pointer from one of the runtime's own. */
static inline bool is_rank_address(const void *pointer)
{
    uint64_t area = (uint64_t)pointer >> AREA_SHIFT;
    return area < 8 && RANK_AREAS >> area & 1;
}

struct file;
struct inheritance;

/* Pages that several processes may map. It needs no lock. */
struct memory_object {
    atomic_int references;
    uint64_t size;           /* an access past it gives SIGBUS */
    const char *mapping;     /* where OSv has mapped its pages, if they are not its own */
    struct segment *segment; /* if other guests share it */
    struct on_disk *on_disk; /* if its pages are read as they are needed */
    char *name;
    _Atomic uint64_t by_gib[]; /* a tree of its pages' physical addresses */
};

/* One mmap of a host file or one shmat, held by every region that is left of it. */
struct attachment {
    struct page_cache *cache; /* of a shared mapping */
    struct sysv *sysv;        /* instead, and with no file, for a System V segment */
    struct file *file;        /* alone, if it must only stay open */
    int regions;
    struct attachment *next;
    struct attachment *forked; /* its copy, during a fork */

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
    bool read_unasked; /* it is readable only since the CPU has no page that is not */
    bool read_only; /* mprotect cannot make it writable */
    bool past_end;  /* of a privately mapped file */
    bool was_code;  /* it has been executable */
    bool small_pages, grows_down, not_forked, not_dumped, wiped_by_fork;
    struct memory_object *object; /* with neither this nor an attachment, it is private zeros */
    struct attachment *attachment;
    uint64_t offset;
    const char *name;
};

static inline int region_protection_asked(const struct region *region)
{
    return region->protection & ~(region->read_unasked ? PROT_READ : 0);
}

static inline struct page_cache *region_cache(const struct region *region)
{
    return region && region->attachment ? region->attachment->cache : NULL;
}

/* A child of vfork has no memory of its own. This makes VARIABLE name the process whose
 * memory it uses, and holds that one's lock too, until the end of the block. */
#define WITH_OWNER_OF_MEMORY(variable) \
    __attribute__((cleanup(lender_unlock))) struct rank *lender = lender_lock(&variable)

static inline struct rank *lender_lock(struct rank **rank)
{
    struct rank *lender = (*rank)->lender;
    if (lender)
        pthread_mutex_lock(&(*rank = lender)->lock);
    return lender;
}

static inline void lender_unlock(struct rank **lender)
{
    if (*lender)
        pthread_mutex_unlock(&(*lender)->lock);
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
void region_insert(struct rank *rank, struct region region); /* where there is none; it holds the object */
void region_add(struct task *task, struct region region);    /* in the place of what is there */
void region_remove(struct task *task, uint64_t start, uint64_t end);
/* Joins the regions that are alike, within a range and at its ends. */
void regions_join(struct rank *rank, uint64_t start, uint64_t end);
uint64_t region_total(struct rank *rank);
bool region_allows(struct rank *rank, uint64_t address, uint64_t size, int protection);
/* Call it before taking away any access: process_vm_readv may be copying without the rank's lock. */
void regions_await_unpinned(struct rank *rank);
void attachment_release(struct task *task, struct attachment *attachment);

/* mm/fault.c. The runtime never follows a process's pointer: it copies, or asks for a span. */
/* As region_allows, but it also brings in the pages of the host's files, for which it may sleep. If
 * it is true, copies of the range do not sleep until the rank's lock is next given up. */
bool rank_owns(struct rank *rank, uint64_t address, uint64_t size, int protection);
enum fault { FAULT_HANDLED, FAULT_UNMAPPED, FAULT_DENIED, FAULT_PAST_END };
enum fault memory_fault(struct rank *rank, uint64_t address, int access);
/* Where the runtime can reach a process's memory until it next gives up the rank's lock, or NULL.
 * SIZE is cut to what is contiguous there. Any thread that has the lock may ask. */
void *memory_span(struct rank *rank, uint64_t address, size_t *size, int access);
void *memory_present(struct rank *rank, uint64_t address, size_t *size, int access); /* makes no fault */
void *memory_span_forced(struct rank *rank, uint64_t address, size_t *size); /* to write even to code */

/* mm/address_space.c */
void space_create(struct rank *rank);
void space_fork(struct rank *parent, struct inheritance *files); /* then call filemap_adopt */
void space_destroy(struct task *task);
bool space_may_have(uint64_t start, uint64_t size);
bool space_is_free(struct rank *rank, uint64_t start, uint64_t size);
uint64_t space_find(struct rank *rank, uint64_t size, bool low); /* a free range, or 0 */
uint64_t space_resident(struct rank *rank);
uint64_t space_most_resident(struct rank *rank);

/* mm/object.c. Pages are given by their physical addresses, and are 0 past the object's end. */
struct memory_object *object_anonymous(uint64_t size);
struct memory_object *object_from_kernel(const void *mapping, uint64_t size);
struct rofs_extent;
struct memory_object *object_on_disk(const struct rofs_extent *extent, uint64_t size); /* it must be held for ever */
struct memory_object *object_hold(struct memory_object *object);
void object_put(struct memory_object *object);
uint64_t object_page(struct memory_object *object, uint64_t offset);
uint64_t object_find_page(struct memory_object *object, uint64_t offset); /* if it has one already */
void object_add_page(struct memory_object *object, uint64_t offset, void *page);

/* mm/file_content.c. With AS_OPENED, the file is taken not to have changed since it was opened. */
long file_content(struct task *task, struct file *file, uint64_t offset, uint64_t size, bool as_opened,
                  struct memory_object **object);
void file_content_trim(void); /* if memory is short */
void file_content_forget_idle(void);
char *file_name(struct task *task, struct file *file); /* its real path, to be freed */

/* mm/uaccess.c */
long copy_in(struct task *task, void *to, uint64_t from, size_t size);
long copy_out(struct task *task, uint64_t to, const void *from, size_t size);
long copy_string(struct task *task, char *to, uint64_t from, size_t size);

/* mm/mmap.c */
long memory_map(struct task *task, uint64_t address, uint64_t size, int protection, int flags,
                struct file *file, uint64_t offset);
/* Maps REGION, whose start is the address and whose end is ignored. If that fails, it releases the
 * region's attachment. The caller keeps its reference to the object. */
long memory_map_region(struct task *task, struct region region, uint64_t size, int flags);
void memory_populate(struct rank *rank, uint64_t start, uint64_t end); /* unless memory is short */
long memory_protect(struct task *task, uint64_t address, uint64_t size, int protection);
uint64_t memory_total(void);
uint64_t memory_free(void);

/* compat/page_tables.c */
void pages_start(void);
void *pages_allocate(void); /* one page */
void pages_free(void *page);
void *pages_allocate_huge(void); /* or NULL; its small pages may be freed one by one */
void pages_free_huge(void *page);
uint64_t pages_physical(const void *page); /* of one that was allocated so */
void *pages_virtual(uint64_t physical);
uint64_t pages_resolve(const void *mapped); /* the physical page at any address that OSv has mapped */
uint64_t pages_kernel_root(void);
void *pages_map_dimm(uint64_t physical, uint64_t size);

/* mm/mlock.c */
uint64_t memlock_limit(struct task *task);

/* mm/seals.c */
bool seals_forbid_writing(struct task *task, struct file *file);
long seals_add(struct task *task, struct file *file, unsigned wanted);

/* mm/oom_watchdog.c */
void oom_watchdog_start(void);

/* mm/node_shm.c */
void node_shm_found_at(uint64_t physical);
bool node_shm_wanted(struct task *task, struct file *file);
long node_shm_attach(struct task *task, struct file *file, uint64_t end, struct memory_object **object);
void node_shm_detach(struct segment *segment);

/* ipc/shm.c */
void sysv_attach(struct rank *rank, struct sysv *segment);
void sysv_detach(struct task *task, struct sysv *segment);

/* mm/filemap.c */
long filemap_attach(struct task *task, struct file *file, uint64_t offset, uint64_t size, bool may_write,
                    struct attachment **attachment);
bool filemap_is_writable(struct rank *rank, const struct stat *file); /* through some mapping */
void filemap_hold(struct attachment *copy);
/* Makes a new child's mapped files its own. It gives up the parent's lock. */
void filemap_adopt(struct rank *parent, struct rank *child);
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
