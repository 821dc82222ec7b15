/* The contents of open files. Each write() reaches the host before it returns. */
#include "fuse/server.h"

#define LARGE (128 * 1024) /* from this size on, a transfer is worth a thread of the proxy's */

/* Only the proxy's main thread can answer through the ring, so it makes a large transfer that is alone. */
long proxy_transfer(struct host_call *call, size_t size)
{
    static atomic_int under_way;
    if (size < LARGE)
        return host_call(proxy, call);
    long result = under_way++ ? proxy_wait(call) : host_call(proxy, call);
    under_way--;
    return result;
}

static long transfer(int fd, char *data, size_t size, uint64_t offset, bool out)
{
    long result;
    if (size >= LARGE)
        hand_over(); /* other vCPUs can copy other transfers meanwhile */
    if (bounce_transfer(fd, data, size, offset, out, &result))
        return result;
    return proxy_transfer(out ? CALL(SYS_pwrite64, NUMBER(fd), INPUT(data, size), NUMBER(size), NUMBER(offset))
                              : CALL(SYS_pread64, NUMBER(fd), OUTPUT_UP_TO(data, size), NUMBER(size), NUMBER(offset)),
                          size);
}

/* The kernel takes a short read for the end of the file. */
long do_read(struct operation *operation)
{
    const struct fuse_read_in *in = operation->in;
    size_t size = LESSER(in->size, LARGEST_TRANSFER);
    bool is_direct = in->read_flags & FUSE_READ_LOCKOWNER; /* only a direct read has that flag */
    if (is_direct && size && operation->node->shadow) /* it must see earlier stores to a mapping */
        drop_cached_range(operation->node, in->offset, size);
    operation->node->has_cached_data = true;
    long got = transfer(HANDLE(in)->descriptor->number, operation->out, size, in->offset, false);
    if (got >= 0 && !is_direct) {
        memset((char *)operation->out + got, 0, size - got);
        shadow_record(operation->node, in->offset, operation->out, size);
    }
    return got;
}

/* Only the host knows where a file ends, so an append must be one there too. */
static long set_appending(struct descriptor *descriptor, bool appends)
{
    if (descriptor->appends == appends)
        return 0;
    long error = PROXY(SYS_fcntl, NUMBER(descriptor->number), NUMBER(F_SETFL),
                       NUMBER((descriptor->flags & O_NOATIME) | (appends ? O_APPEND : 0)));
    if (!error)
        descriptor->appends = appends;
    return error;
}

/* A program cannot be told that its stores to a mapping were lost. On bare metal it gets SIGBUS. */
static _Noreturn void lose_mapped_data(const struct node *node, long error)
{
    char path[PATH_MAX];
    die("data in a mapping of %.300s could not be stored: %s",
        node_path(node, NULL, path) ? "an unlinked file" : path, strerror(-error));
}

/* Sets DONE to how much was written, also after an error. */
static long write_range(struct descriptor *descriptor, const char *data, size_t size, uint64_t offset, size_t *done)
{
    for (*done = 0; *done < size;) {
        long part = transfer(descriptor->number, (char *)data + *done, size - *done, offset + *done, true);
        if (part <= 0)
            return part ?: -EIO;
        *done += part;
    }
    return 0;
}

static void note_write(struct node *node, off_t end)
{
    node->written = true;
    if (node->size_in_kernel < end)
        node->size_in_kernel = end;
}

long do_write(struct operation *operation)
{
    const struct fuse_write_in *in = operation->in;
    const char *data = (const char *)(in + 1);
    struct fuse_write_out *out = operation->out;
    struct handle *handle = HANDLE(in);
    struct descriptor *descriptor = handle->descriptor;
    size_t done = 0;
    off_t reach = in->flags & O_APPEND ? 0 : in->size; /* the host's file may end later than the kernel thinks */
    if (!handle->direct)
        operation->node->has_cached_data = true;
    else if (operation->node->shadow) /* earlier stores to a mapping must not land on top of this */
        drop_cached_range(operation->node, in->offset, reach);
    pthread_mutex_lock(&descriptor->writing);
    long error = set_appending(descriptor, in->flags & O_APPEND) ?: write_range(descriptor, data, in->size, in->offset, &done);
    pthread_mutex_unlock(&descriptor->writing);
    handle->written = true;
    note_write(operation->node, done ? in->offset + done : 0);
    if (!(in->write_flags & FUSE_WRITE_LOCKOWNER)) /* only a direct write has that flag */
        shadow_record(operation->node, in->offset, data, done);
    if (handle->direct && operation->node->has_cached_data)
        drop_cached_range(operation->node, in->offset, reach); /* a mapping must show what was written */
    *out = (struct fuse_write_out){.size = done};
    return error && !done ? error : (long)sizeof *out;
}

/* An array of numbers has a run of changed bytes for nearly every element, so one call takes them all. */
static long write_changes(struct descriptor *descriptor, const char *data, const bool *changed, size_t size,
                          uint64_t offset)
{
    if (!memchr(changed, true, size))
        return 0;
    return proxy_wait(CALL(CALL_WRITE_CHANGES, NUMBER(descriptor->number), INPUT(data, size), INPUT(changed, size),
                           NUMBER(offset)));
}

long do_write_back(struct operation *operation)
{
    const struct fuse_write_in *in = operation->in;
    const char *data = (const char *)(in + 1);
    struct descriptor *descriptor = HANDLE(in)->descriptor;
    bool *changed = operation->out;
    shadow_compare(operation->node, in->offset, data, in->size, changed);
    pthread_mutex_lock(&descriptor->writing);
    long error = set_appending(descriptor, false) ?: write_changes(descriptor, data, changed, in->size, in->offset);
    pthread_mutex_unlock(&descriptor->writing);
    if (error < 0)
        lose_mapped_data(operation->node, error);
    HANDLE(in)->written = true;
    *(struct fuse_write_out *)operation->out = (struct fuse_write_out){.size = in->size};
    return sizeof(struct fuse_write_out);
}

long do_fsync(struct operation *operation)
{
    const struct fuse_fsync_in *in = operation->in;
    bool data_only = in->fsync_flags & 1;
    return proxy_wait(CALL(data_only ? SYS_fdatasync : SYS_fsync, NUMBER(HANDLE(in)->descriptor->number)));
}

long do_fallocate(struct operation *operation)
{
    const struct fuse_fallocate_in *in = operation->in;
    long error = proxy_wait(CALL(SYS_fallocate, NUMBER(HANDLE(in)->descriptor->number), NUMBER(in->mode),
                                 NUMBER(in->offset), NUMBER(in->length)));
    if (!error && !(in->mode & FALLOC_FL_KEEP_SIZE))
        note_write(operation->node, in->offset + in->length);
    if (!error && in->mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
        shadow_record_hole(operation->node, in->offset, in->length);
    return error;
}

/* Only for SEEK_DATA and SEEK_HOLE. Nothing else uses the position of a file's descriptor. */
long do_lseek(struct operation *operation)
{
    const struct fuse_lseek_in *in = operation->in;
    struct fuse_lseek_out *out = operation->out;
    long offset = PROXY(SYS_lseek, NUMBER(HANDLE(in)->descriptor->number), NUMBER(in->offset), NUMBER(in->whence));
    out->offset = offset;
    return offset < 0 ? offset : (long)sizeof *out;
}
