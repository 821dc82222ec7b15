/* The files of a ROFS disk, read without OSv's caches. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct rofs;

/* A file's blocks follow one another. */
struct rofs_extent {
    void *device;
    uint64_t first_block;
};

const struct rofs *rofs_mounted_at(const char *folder);
bool rofs_find(const struct rofs *rofs, const char *path, struct rofs_extent *extent);
/* Gives whole pages, which are never freed and end with zeros. OFFSET is that of a page. More than one
 * page may not be free in a row, and then this gives NULL. */
char *rofs_read(struct rofs_extent extent, uint64_t offset, size_t size);
