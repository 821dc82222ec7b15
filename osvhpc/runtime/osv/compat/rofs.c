/* OSv reads a mapped ROFS file 32 KiB at a time, and takes a fault of its own for each page. So the
 * runtime finds a file's blocks itself, and reads them straight into the pages that ranks map.
 * composer/formats/rofs.py writes the format. */
#include "compat/rofs.h"

#include "compat/kernel.h"
#include "compat/osv_symbols.h"
#include "compat/osv_vfs.h"
#include "mm/mm.h"

#define BLOCK 512UL
#define MAGIC 0xdeadbead

struct superblock {
    uint64_t magic, version, block_size, tables_at, table_blocks, name_count, link_count, inode_count;
};

struct inode {
    uint64_t mode, number, first_block, size;
} __attribute__((packed));

struct rofs {
    void *device;
    const struct inode *inodes;
    uint64_t inode_count;
};

static void read_blocks(void *device, uint64_t first, uint64_t count, void *to)
{
    if (osv_read_blocks(device, first, count, to))
        die("cannot read the guest's disk");
}

/* Each entry is FIXED bytes, a length of 16 bits, and that many bytes. */
static const char *skip_entries(const char *at, uint64_t count, size_t fixed)
{
    for (uint16_t length; count--; at += fixed + sizeof length + length)
        memcpy(&length, at + fixed, sizeof length);
    return at;
}

const struct rofs *rofs_mounted_at(const char *folder)
{
    struct dentry *root;
    if (namei(folder, &root))
        die("cannot find %s", folder);
    void *device = root->vnode->mount->device;
    struct superblock *page = pages_allocate();
    read_blocks(device, 0, 1, page);
    struct superblock head = *page;
    pages_free(page);
    require_of_osv(head.magic == MAGIC && head.block_size == BLOCK, "it reads its disks otherwise");

    char *tables = kernel_allocate_for_device(head.table_blocks * BLOCK);
    read_blocks(device, head.tables_at, head.table_blocks, tables);
    const char *inodes = skip_entries(skip_entries(tables, head.name_count, sizeof(uint64_t)), head.link_count, 0);
    struct rofs *rofs = allocate(sizeof *rofs);
    *rofs = (struct rofs){device, (const void *)inodes, head.inode_count};
    return rofs;
}

bool rofs_find(const struct rofs *rofs, const char *path, struct rofs_extent *extent)
{
    struct stat status;
    if (stat(path, &status))
        return false;
    uint32_t index = status.st_ino - 1; /* the number's upper half tells disks apart */
    require_of_osv(index < rofs->inode_count && rofs->inodes[index].size == (uint64_t)status.st_size,
                   "it numbers a disk's files otherwise");
    *extent = (struct rofs_extent){rofs->device, rofs->inodes[index].first_block};
    return true;
}

char *rofs_read(struct rofs_extent extent, uint64_t offset, size_t size)
{
    char *pages = size > PAGE ? osv_alloc_contiguous(ROUND_UP(size, PAGE), PAGE, false) : pages_allocate();
    if (pages) {
        read_blocks(extent.device, extent.first_block + offset / BLOCK, ROUND_UP(size, BLOCK) / BLOCK, pages);
        memset(pages + size, 0, ROUND_UP(size, PAGE) - size);
    }
    return pages;
}
