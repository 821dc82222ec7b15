/* On Linux all ranks of a node can share memory; ranks in different guests cannot. If QEMU gives a
 * node's guests one common block (a DIMM), MPI's segments are placed in it, so that MPI's
 * shared-memory transport works between the guests. */
#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"
#include "node_block.h"

static char *block;
static uint64_t block_address, block_size;

void node_shm_found_at(uint64_t physical)
{
    block_address = physical;
}

static void map_block(void)
{
    block = pages_map_dimm(block_address, block_size);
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
    static struct once once = ONCE_INITIALIZER;
    run_once_only(&once, map_block);
    struct segment *segment = node_block_take(block, block_size, now.st_dev, now.st_ino, now.st_size, end);
    if (!segment)
        return rank_refuse(task->rank, "mmap of more than unclot_shmem holds");
    *object = object_from_kernel(block + segment->start, segment->size);
    (*object)->segment = segment;
    return 0;
}

void node_shm_detach(struct segment *segment)
{
    node_block_release(block, segment);
}
