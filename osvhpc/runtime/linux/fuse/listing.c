/* Reading folders. The kernel asks for a page at a time, so the host is asked for more at once. */
#include "fuse/server.h"

#include <dirent.h>

#define MOST_WITH_ATTRIBUTES 64

struct listing {
    uint64_t offset;   /* the host's position for the entry at START */
    size_t start, end; /* what the kernel has not had yet */
    dev_t device;
    _Alignas(struct dirent64) char entries[32768];
};

static const struct dirent64 *entry_at(const struct listing *listing, size_t place)
{
    return (const void *)(listing->entries + place);
}

/* Leaves the listing at OFFSET, and empty only at the folder's end. */
static long fill(struct handle *handle, uint64_t offset)
{
    int folder = handle->descriptor->number;
    struct listing *listing = handle->listing;
    if (!listing) {
        listing = handle->listing = allocate(sizeof *listing);
        listing->device = handle->descriptor->node->device;
    }
    if (offset != listing->offset) {
        long result = PROXY(SYS_lseek, NUMBER(folder), NUMBER(offset), NUMBER(SEEK_SET));
        if (result < 0)
            return result;
        listing->offset = offset;
        listing->start = listing->end;
    }
    if (listing->start < listing->end)
        return 0;
    long size = PROXY(SYS_getdents64, NUMBER(folder), OUTPUT_UP_TO(listing->entries, sizeof listing->entries),
                      NUMBER(sizeof listing->entries));
    listing->start = 0;
    listing->end = GREATER(size, 0);
    return LESSER(size, 0);
}

/* Each record starts with PREFIX bytes for the caller. */
static size_t record_size(const struct dirent64 *entry, size_t prefix)
{
    return prefix + FUSE_DIRENT_ALIGN(FUSE_NAME_OFFSET + strlen(entry->d_name));
}

/* Moves at most MOST entries into the reply, and gives its size. */
static long list(struct operation *operation, size_t prefix, size_t most)
{
    const struct fuse_read_in *in = operation->in;
    long error = fill(HANDLE(in), in->offset);
    struct listing *listing = HANDLE(in)->listing;
    size_t size = 0;
    while (!error && most-- && listing->start < listing->end) {
        const struct dirent64 *entry = entry_at(listing, listing->start);
        size_t needed = record_size(entry, prefix);
        if (size + needed > in->size)
            break;
        char *record = memset((char *)operation->out + size, 0, needed);
        struct fuse_dirent *out = (void *)(record + prefix);
        out->ino = guest_inode(operation->volume, listing->device, entry->d_ino);
        out->off = listing->offset = entry->d_off;
        out->type = entry->d_type;
        out->namelen = strlen(entry->d_name);
        memcpy(record + prefix + FUSE_NAME_OFFSET, entry->d_name, out->namelen);
        listing->start += entry->d_reclen;
        size += needed;
    }
    return error ?: (long)size;
}

long do_readdir(struct operation *operation)
{
    return list(operation, 0, SIZE_MAX);
}

/* One call gets the attributes for a whole reply. An entry that is left without is looked up later. */
long do_readdirplus(struct operation *operation)
{
    const struct fuse_read_in *in = operation->in;
    struct fuse_direntplus *records[MOST_WITH_ATTRIBUTES];
    struct stat found[MOST_WITH_ATTRIBUTES];
    struct buffer names = {0};
    long size = list(operation, sizeof(struct fuse_entry_out), MOST_WITH_ATTRIBUTES), count = 0;
    for (long place = 0; place < size; count++) {
        struct fuse_direntplus *record = records[count] = (void *)((char *)operation->out + place);
        buffer_add(&names, record->dirent.name, record->dirent.namelen);
        buffer_add(&names, "", 1);
        place += FUSE_DIRENTPLUS_SIZE(record);
    }
    if (count && PROXY(CALL_STAT_NAMES, NUMBER(HANDLE(in)->descriptor->number), INPUT(names.data, names.size),
                       OUTPUT(found, count * sizeof *found)) == count) {
        const char *name = names.data;
        for (long i = 0; i < count; i++, name += strlen(name) + 1)
            if (found[i].st_mode && strcmp(name, ".") && strcmp(name, ".."))
                describe_entry(operation->volume, operation->node, name, &found[i], &records[i]->entry_out);
    }
    buffer_free(&names);
    return size;
}
