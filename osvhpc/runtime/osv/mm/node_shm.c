/* On Linux all ranks of a node can share memory; ranks in different guests cannot. If QEMU gives a
 * node's guests one common block (a DIMM), MPI's segments are placed in it, so that MPI's
 * shared-memory transport works between the guests. */
#include <sched.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

#define MOST_SEGMENTS 4096

/* At the start of the block, which is all zeros at first. USERS counts mappings in all guests. */
struct table {
    atomic_flag lock;
    struct segment {
        uint64_t device, inode, start, size, users;
    } segments[MOST_SEGMENTS];
};

static struct table *table;
static uint64_t block_address, block_size;

void node_shm_found_at(uint64_t physical)
{
    block_address = physical;
}

static void map_block(void)
{
    table = pages_map_dimm(block_address, block_size);
}

static void lock(void)
{
    static struct once once = ONCE_INITIALIZER;
    run_once_only(&once, map_block);
    while (atomic_flag_test_and_set(&table->lock))
        sched_yield();
}

static uint64_t find_room(uint64_t size)
{
    uint64_t start = ROUND_UP(sizeof *table, PAGE);
    for (struct segment *other = table->segments; other < table->segments + MOST_SEGMENTS; other++) {
        if (other->users && other->start < start + size && start < other->start + other->size) {
            start = other->start + other->size;
            other = table->segments - 1;
        }
    }
    return start + size <= block_size ? start : 0;
}

/* A rank may map a file before its creator has given it a size, so the mapping's END counts too. */
static struct segment *take_segment(const struct stat *file, uint64_t end)
{
    struct segment *unused = NULL;
    for (struct segment *each = table->segments; each < table->segments + MOST_SEGMENTS; each++) {
        if (each->users && each->device == file->st_dev && each->inode == file->st_ino)
            return each->users++, each;
        unused = unused ?: each->users ? NULL : each;
    }
    uint64_t size = ROUND_UP(GREATER((uint64_t)file->st_size, end), PAGE), start = find_room(size);
    if (!unused || !start)
        return NULL;
    *unused = (struct segment){file->st_dev, file->st_ino, start, size, 1};
    return unused;
}

bool node_shm_wanted(struct task *task, struct file *file)
{
    uint64_t size;
    const char *prefix = task->rank->node_shm ? parse_numbers(task->rank->node_shm, &size, 1) : NULL;
    if (!prefix)
        return false;
    char *path = file_name(task, file);
    bool is_segment = after(path, prefix);
    free(path);
    if (!is_segment)
        return false;
    block_size = size;
    return true;
}

long node_shm_attach(struct task *task, struct file *file, uint64_t end, struct memory_object **object)
{
    struct stat now;
    long error = HOST(task, SYS_fstat, VALUE(file->host), OUTPUT(&now, sizeof now));
    if (error)
        return error;
    lock();
    struct segment *segment = take_segment(&now, end);
    atomic_flag_clear(&table->lock);
    if (!segment || end > segment->size)
        return rank_refuse(task->rank, "mmap of more than unclot_shmem holds");
    *object = object_from_kernel((char *)table + segment->start, segment->size);
    (*object)->segment = segment;
    return 0;
}

void node_shm_detach(struct segment *segment)
{
    lock();
    if (!--segment->users) /* only what was written is cleared, so the rest takes no memory */
        for (uint64_t *word = (void *)((uint64_t)table + segment->start), left = segment->size / 8; left--; word++)
            if (*word)
                *word = 0;
    atomic_flag_clear(&table->lock);
}
