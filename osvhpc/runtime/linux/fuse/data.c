/* The contents of open files. Each write() reaches the host before it returns. */
#include "fuse/server.h"

#define LARGE (128 * 1024) /* from this size on, a transfer is worth a thread of the proxy's */

static long transfer(struct host_call *call, size_t size)
{
    return size >= LARGE ? proxy_wait(call) : host_call(proxy, call);
}

/* The kernel takes a short read for the end of the file. */
long do_read(struct operation *operation)
{
    const struct fuse_read_in *in = operation->in;
    size_t size = LESSER(in->size, WIRE_MAX_DATA);
    return transfer(CALL(SYS_pread64, NUMBER(HANDLE(in)->descriptor->number),
                         OUTPUT_UP_TO(operation->out, size), NUMBER(size), NUMBER(in->offset)), size);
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

long do_write(struct operation *operation)
{
    const struct fuse_write_in *in = operation->in;
    struct fuse_write_out *out = operation->out;
    struct handle *handle = HANDLE(in);
    struct descriptor *descriptor = handle->descriptor;
    bool from_mapping = in->write_flags & FUSE_WRITE_CACHE;
    uint32_t done = 0;
    pthread_mutex_lock(&descriptor->writing);
    long error = set_appending(descriptor, in->flags & O_APPEND && !from_mapping);
    while (!error && done < in->size) {
        size_t size = in->size - done;
        long part = transfer(CALL(SYS_pwrite64, NUMBER(descriptor->number), INPUT((const char *)(in + 1) + done, size),
                                  NUMBER(size), NUMBER(in->offset + done)), size);
        if (part > 0)
            done += part;
        else
            error = part ?: -EIO;
    }
    pthread_mutex_unlock(&descriptor->writing);
    handle->written = true;
    if (error && from_mapping)
        lose_mapped_data(operation->node, error);
    if (handle->direct && !from_mapping)
        drop_cached_data(operation->node, in->offset); /* a mapping must show what was written */
    *out = (struct fuse_write_out){.size = done};
    return error && !done ? error : (long)sizeof *out;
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
    return proxy_wait(CALL(SYS_fallocate, NUMBER(HANDLE(in)->descriptor->number), NUMBER(in->mode),
                           NUMBER(in->offset), NUMBER(in->length)));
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
