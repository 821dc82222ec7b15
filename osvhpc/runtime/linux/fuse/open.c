/* Opening and closing files and folders. */
#include "fuse/server.h"

/* O_DIRECT is not among them: it bypasses the guest's cache, and the proxy's buffers are not aligned. */
#define PASSED_FLAGS (O_ACCMODE | O_APPEND | O_TRUNC | O_SYNC | O_NOATIME)
#define FOR_EXEC 0x20 /* the kernel's __FMODE_EXEC */

/* The kernel will drop the file's data before this open returns. If no other handle can bring any in
 * meanwhile, there is none until the next read or write. */
static void note_open(struct node *node, bool keep_cache)
{
    pthread_mutex_lock(&nodes_lock);
    if (!node->handles++ && !keep_cache)
        node->has_cached_data = false;
    pthread_mutex_unlock(&nodes_lock);
}

/* Appends bypass the page cache. It would split one at the end of a page, and another node's append
 * could then land between the parts. A file that is open only for writing cannot be mapped, so the
 * cache would just cost a copy. But the kernel needs that copy to write from memory that guests share. */
static bool bypasses_cache(int flags)
{
    int access = flags & O_ACCMODE;
    return flags & O_APPEND ? access != O_RDONLY : access == O_WRONLY && !has_node_shm;
}

static long reply_handle(struct fuse_open_out *out, struct descriptor *descriptor, int flags, bool keep_cache)
{
    if (!descriptor)
        return -ESTALE;
    struct handle *handle = allocate(sizeof *handle);
    handle->descriptor = descriptor;
    handle->direct = bypasses_cache(flags);
    handle->mappable = (flags & O_ACCMODE) == O_RDWR && !handle->direct;
    if (handle->direct || (handle->mappable && shadow_hold(descriptor->node)))
        keep_cache = false;
    note_open(descriptor->node, keep_cache);
    *out = (struct fuse_open_out){.fh = (uintptr_t)handle};
    out->open_flags = (keep_cache ? FOPEN_KEEP_CACHE : 0) | (handle->direct ? FOPEN_DIRECT_IO : 0);
    return sizeof *out;
}

static long open_at(struct operation *operation, const struct location *at, int flags)
{
    struct node *node = operation->node;
    struct stat status;
    long number = proxy_open(at->path, flags | (at->descriptor ? 0 : O_NOFOLLOW), 0, &status);
    if (number < 0)
        return number == -ELOOP ? -ESTALE : number;
    if (flags & O_TRUNC)
        node->size_in_kernel = 0;
    struct descriptor *descriptor = descriptor_add(node, number, flags, at->descriptor ? NULL : &status);
    bool keep_cache = descriptor && (operation->volume->cached || cached_data_is_current(node, &status));
    return reply_handle(operation->out, descriptor, flags, keep_cache);
}

long do_open(struct operation *operation)
{
    const struct fuse_open_in *in = operation->in;
    int flags = in->flags & PASSED_FLAGS;
    struct descriptor *shared;
    if (operation->volume->cached && !(in->flags & (PASSED_FLAGS | FOR_EXEC)) &&
        (shared = descriptor_find(operation->node, flags)))
        return reply_handle(operation->out, shared, flags, true);
    struct location at;
    long error = locate(operation->node, &at);
    if (!error && in->flags & FOR_EXEC)
        error = PROXY(SYS_access, TEXT(at.path), NUMBER(X_OK));
    return location_done(&at, error ?: open_at(operation, &at, flags));
}

/* With no NAME, the file is made in the folder and has none. */
static long create(struct operation *operation, const char *name, int how)
{
    const struct fuse_create_in *in = operation->in;
    struct { struct fuse_entry_out entry; struct fuse_open_out opened; } *out = operation->out;
    int flags = in->flags & PASSED_FLAGS;
    char path[PATH_MAX];
    struct stat status;
    long error = node_path(operation->node, name, path);
    if (error)
        return error;
    umask_hold(in->umask);
    long number = proxy_open(path, flags | how | (in->flags & O_EXCL), in->mode & 07777, &status);
    umask_release();
    /* Since the lookup, someone else may have given the name to a link or a pipe. */
    if (number < 0)
        return number == -ELOOP ? -ESTALE : number;
    if (!S_ISREG(status.st_mode)) {
        proxy_close(number);
        return -ESTALE;
    }
    struct node *node = describe_entry(operation->volume, name ? operation->node : NULL, name, &status, &out->entry);
    reply_handle(&out->opened, descriptor_add(node, number, flags, NULL), flags, false);
    return sizeof *out;
}

long do_create(struct operation *operation)
{
    return create(operation, (const char *)operation->in + sizeof(struct fuse_create_in), O_CREAT | O_NOFOLLOW);
}

long do_tmpfile(struct operation *operation)
{
    return create(operation, NULL, O_TMPFILE);
}

long do_opendir(struct operation *operation)
{
    struct fuse_open_out *out = operation->out;
    struct location at;
    struct stat status;
    long number = locate(operation->node, &at) ?: proxy_open(at.path, O_DIRECTORY, 0, &status);
    if ((number = location_done(&at, number == -ENOTDIR ? -ESTALE : number)) < 0)
        return number;
    reply_handle(out, descriptor_add(operation->node, number, UNSHARED, NULL), 0, operation->volume->cached);
    if (operation->volume->cached)
        out->open_flags |= FOPEN_CACHE_DIR;
    return sizeof *out;
}

/* Comes with every close(). */
long do_flush(struct operation *operation)
{
    const struct fuse_flush_in *in = operation->in;
    struct handle *handle = HANDLE(in);
    long error = 0;
    if (atomic_exchange(&handle->written, false))
        error = PROXY(CALL_FLUSH, NUMBER(handle->descriptor->number));
    if (error == -EMFILE) /* there is no room for a copy; this reports the same errors */
        error = proxy_wait(CALL(SYS_fdatasync, NUMBER(handle->descriptor->number)));
    locks_drop_owner(operation->node, in->lock_owner);
    return error;
}

/* Comes after the last close() and munmap(). */
long do_release(struct operation *operation)
{
    struct handle *handle = HANDLE((const struct fuse_release_in *)operation->in);
    locks_drop_handle(handle);
    if (handle->mappable)
        shadow_release(operation->node);
    if (operation->node->is_fifo_end)
        fifo_close(handle);
    else
        operation->node->handles--;
    descriptor_release(handle->descriptor);
    free(handle->listing);
    free(handle);
    return 0;
}
