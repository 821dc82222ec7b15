/* Looking up, making, removing and changing the names in a folder. */
#include "fuse/server.h"

#include <stdio.h>

/* The host applies the umask, because only it knows whether a default ACL overrides that. */
static pthread_mutex_t umask_lock = PTHREAD_MUTEX_INITIALIZER;

void umask_hold(mode_t mask)
{
    static mode_t current = -1;
    pthread_mutex_lock(&umask_lock);
    if (mask != current)
        host_tell(proxy, CALL(SYS_umask, NUMBER(current = mask)));
}

void umask_release(void)
{
    pthread_mutex_unlock(&umask_lock);
}

static long call_with_umask(mode_t mask, const struct host_call *call)
{
    umask_hold(mask);
    long result = host_call(proxy, call);
    umask_release();
    return result;
}

static long reply_entry(struct operation *operation, const char *name, const char *path)
{
    struct stat status;
    long error = PROXY(SYS_lstat, TEXT(path), OUTPUT(&status, sizeof status));
    if (error)
        return error;
    if (S_ISFIFO(status.st_mode) && fifo_is_being_opened(operation->thread))
        describe_fifo_end(operation->node, name, &status, operation->out);
    else
        describe_entry(operation->volume, operation->node, name, &status, operation->out);
    return sizeof(struct fuse_entry_out);
}

long do_lookup(struct operation *operation)
{
    struct fuse_entry_out *out = operation->out;
    char path[PATH_MAX];
    long result = node_path(operation->node, operation->in, path) ?: reply_entry(operation, operation->in, path);
    if (result != -ENOENT || !operation->volume->cached)
        return result;
    *out = (struct fuse_entry_out){.entry_valid = FOREVER}; /* loaders try many absent names */
    return sizeof *out;
}

long do_mknod(struct operation *operation)
{
    const struct fuse_mknod_in *in = operation->in;
    const char *name = (const char *)(in + 1);
    char path[PATH_MAX];
    return node_path(operation->node, name, path)
               ?: call_with_umask(in->umask, CALL(SYS_mknod, TEXT(path), NUMBER(in->mode), NUMBER(in->rdev)))
               ?: reply_entry(operation, name, path);
}

long do_mkdir(struct operation *operation)
{
    const struct fuse_mkdir_in *in = operation->in;
    const char *name = (const char *)(in + 1);
    char path[PATH_MAX];
    return node_path(operation->node, name, path)
               ?: call_with_umask(in->umask, CALL(SYS_mkdir, TEXT(path), NUMBER(in->mode)))
               ?: reply_entry(operation, name, path);
}

long do_symlink(struct operation *operation)
{
    const char *name = operation->in, *target = name + strlen(name) + 1;
    char path[PATH_MAX];
    return node_path(operation->node, name, path) ?: PROXY(SYS_symlink, TEXT(target), TEXT(path))
                                                  ?: reply_entry(operation, name, path);
}

long do_link(struct operation *operation)
{
    const struct fuse_link_in *in = operation->in;
    const char *name = (const char *)(in + 1);
    char path[PATH_MAX];
    struct location old;
    long error = locate(node_of(operation->volume, in->oldnodeid), &old) ?: node_path(operation->node, name, path)
                     ?: PROXY(SYS_linkat, NUMBER(AT_FDCWD), TEXT(old.path), NUMBER(AT_FDCWD), TEXT(path),
                              NUMBER(old.descriptor ? AT_SYMLINK_FOLLOW : 0));
    return location_done(&old, error) ?: reply_entry(operation, name, path);
}

static long remove_with(int call, struct operation *operation)
{
    char path[PATH_MAX];
    long error = node_path(operation->node, operation->in, path) ?: PROXY(call, TEXT(path));
    if (!error)
        node_removed(operation->node, operation->in);
    return error;
}

long do_unlink(struct operation *operation)
{
    return remove_with(SYS_unlink, operation);
}

long do_rmdir(struct operation *operation)
{
    return remove_with(SYS_rmdir, operation);
}

static long rename_to(struct operation *operation, uint64_t folder, const char *name, uint32_t flags)
{
    struct node *parent = operation->node, *new_parent = node_of(operation->volume, folder);
    const char *new_name = name + strlen(name) + 1;
    char path[PATH_MAX], new_path[PATH_MAX];
    long error = node_path(parent, name, path) ?: node_path(new_parent, new_name, new_path)
                     ?: PROXY(SYS_renameat2, NUMBER(AT_FDCWD), TEXT(path), NUMBER(AT_FDCWD), TEXT(new_path),
                              NUMBER(flags));
    if (!error)
        node_renamed(parent, name, new_parent, new_name, flags & RENAME_EXCHANGE);
    return error;
}

long do_rename(struct operation *operation)
{
    const struct fuse_rename_in *in = operation->in;
    return rename_to(operation, in->newdir, (const char *)(in + 1), 0);
}

long do_rename2(struct operation *operation)
{
    const struct fuse_rename2_in *in = operation->in;
    return rename_to(operation, in->newdir, (const char *)(in + 1), in->flags);
}
