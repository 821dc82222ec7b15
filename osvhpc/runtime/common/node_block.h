/* The block of memory that a node's guests share. Each of MPI's segment files stands for a part of
 * it, and a table at its start, which any of the guests may change, says which. */
#pragma once

#include <stdint.h>

#define MOST_SEGMENTS 4096

/* USERS counts mappings in all guests. */
struct segment {
    uint64_t device, inode, start, size, users;
};

/* The segment for that file, with at least END bytes, or NULL if it does not fit. A rank may map a
 * file before its creator has given it a size, so a new segment is the greater of END and FILE_SIZE. */
struct segment *node_block_take(void *block, uint64_t block_size, uint64_t device, uint64_t inode,
                                uint64_t file_size, uint64_t end);
void node_block_release(void *block, struct segment *segment);
