/* Finds room for MPI's segments in the block of memory that a node's guests share. */
#include "node_block.h"

#include <sched.h>
#include <stdatomic.h>

#include "util.h"

#define WHOLE_PAGES(size) (((size) + 4095) & ~4095UL)

/* The block is all zeros at first. */
struct table {
    atomic_flag lock;
    struct segment segments[MOST_SEGMENTS];
};

static void lock(struct table *table)
{
    while (atomic_flag_test_and_set(&table->lock))
        sched_yield();
}

static uint64_t find_room(struct table *table, uint64_t block_size, uint64_t size)
{
    uint64_t start = WHOLE_PAGES(sizeof *table);
    for (struct segment *other = table->segments; other < table->segments + MOST_SEGMENTS; other++) {
        if (other->users && other->start < start + size && start < other->start + other->size) {
            start = other->start + other->size;
            other = table->segments - 1;
        }
    }
    return start <= block_size && size <= block_size - start ? start : 0;
}

struct segment *node_block_take(void *block, uint64_t block_size, uint64_t device, uint64_t inode,
                                uint64_t file_size, uint64_t end)
{
    struct table *table = block;
    struct segment *found = NULL, *unused = NULL;
    lock(table);
    for (struct segment *each = table->segments; !found && each < table->segments + MOST_SEGMENTS; each++) {
        found = each->users && each->device == device && each->inode == inode ? each : NULL;
        unused = unused ?: each->users ? NULL : each;
    }
    uint64_t size = WHOLE_PAGES(GREATER(file_size, end));
    uint64_t start = found || !unused ? 0 : find_room(table, block_size, size);
    if (start)
        *(found = unused) = (struct segment){device, inode, start, size, 0};
    if (found && end <= found->size)
        found->users++;
    else
        found = NULL;
    atomic_flag_clear(&table->lock);
    return found;
}

void node_block_release(void *block, struct segment *segment)
{
    struct table *table = block;
    lock(table);
    if (!--segment->users) /* only what was written is cleared, so the rest takes no memory */
        for (uint64_t *word = (void *)((char *)block + segment->start), left = segment->size / 8; left--; word++)
            if (*word)
                *word = 0;
    atomic_flag_clear(&table->lock);
}
