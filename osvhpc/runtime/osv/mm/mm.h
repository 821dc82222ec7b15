/* Which part of the guest's one address space belongs to a rank. */
#pragma once

#include <sys/mman.h>

#include "sys/rank.h"

/* Far from where OSv puts thread stacks. It leaves stale TLB entries on a CPU that runs kernel
 * threads, and those write to stacks, so a stack must never reuse a rank's addresses. */
#define RANK_SPACE 0x300000000000UL
/* Memory that other processes of the host map too lies here, at its physical address. */
#define DIMM_SPACE (RANK_SPACE - (8UL << 40))

/* RANK_SPACE is cut into parts, and each rank's mappings start in a part of its own. A later rank
 * that reuses the part gets the same addresses, so an emulator keeps its translated libraries. */
#define RANK_PART ((24UL << 30) + 37 * PAGE) /* uneven, to spread ranks over the TLB's sets */
#define RANK_PARTS 512
#define REGION_STEP 256 /* a list of regions grows by this many */

struct file;

/* One mmap of a shared file, held by every region that is left of it. */
struct attachment {
    struct shared *shared;
    struct segment *segment; /* instead, if other guests share it */
    struct sysv *sysv;       /* instead, and with no file, for a System V segment */
    struct file *file;
    int regions;
    struct attachment *next;
};

struct region {
    uint64_t start, end;
    int protection;
    bool anonymous;
    bool borrowed; /* not the rank's to unmap or protect */
    struct attachment *attachment;
    uint64_t offset;
    const char *name;
};

/* mm/regions.c */
struct region *region_at(struct rank *rank, uint64_t address);
struct region *region_after(struct rank *rank, uint64_t address); /* the first that ends later */
void region_add(struct task *task, struct region region);
/* Forgets the rank's regions in a range, and with UNMAP also returns them to OSv. */
void region_remove(struct task *task, uint64_t start, uint64_t end, bool unmap);
void region_protect(struct rank *rank, uint64_t start, uint64_t end, int protection);
uint64_t region_total(struct rank *rank);
bool rank_owns(struct rank *rank, uint64_t address, uint64_t size, int protection);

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

/* compat/page_tables.c. Shared memory must go through pages_forget before it is unmapped. */
void pages_forget(uint64_t start, uint64_t end);
void pages_forget_shared(struct rank *rank, uint64_t start, uint64_t end);
uint64_t pages_physical(uint64_t address); /* of a small page, or 0 */
void *pages_map_dimm(uint64_t physical, uint64_t size);

/* mm/oom_watchdog.c */
void oom_watchdog_start(void);

/* mm/node_shm.c */
void node_shm_found_at(uint64_t physical);
bool node_shm_wanted(struct task *task, struct file *file);
long node_shm_map(struct task *task, struct file *file, uint64_t offset, uint64_t size);
void node_shm_detach(struct task *task, struct attachment *attachment);

/* mm/shm.c */
void sysv_detach(struct task *task, struct attachment *attachment);

/* mm/filemap.c */
char *shared_map_pages(int segment, uint64_t address, uint64_t size, int protection, uint64_t offset);
long shared_attach(struct task *task, struct file *file, uint64_t offset, uint64_t size,
                   struct attachment **attachment);
void shared_place(struct attachment *attachment, uint64_t address, uint64_t size, int protection,
                  uint64_t offset);
void shared_detach(struct task *task, struct attachment *attachment);
bool shared_exists(struct file *file);
/* Keep a mapped file and the calls that read or write it in step. */
long shared_save(struct task *task, struct file *file);
void shared_reload(struct task *task, struct file *file, uint64_t offset, uint64_t size);
