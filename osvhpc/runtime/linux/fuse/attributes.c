/* A file's attributes, and how long the kernel may rely on them and on the data that it has cached. */
#include "fuse/server.h"

#include <sys/statfs.h>
#include <time.h>

#define FOLDER_SECONDS 1
#define RECHECKS_BEFORE_MKDIR 33 /* the protocol of Linux 5.11 */
#define COARSEST_TIMESTAMP 2     /* seconds */
#define CLOCK_SKEW 60            /* seconds by which a file server may be behind */

/* The guest sees one device where the host has many, so their inode numbers are kept apart. */
uint64_t guest_inode(const struct volume *volume, dev_t device, ino_t inode)
{
    uint64_t hash = (device ^ volume->root.device) * 0x9e3779b97f4a7c15;
    return inode ^ (hash >> 41 << 40);
}

static struct fuse_attr convert(const struct volume *volume, const struct stat *status)
{
    return (struct fuse_attr){
        .ino = guest_inode(volume, status->st_dev, status->st_ino),
        .size = status->st_size, .blocks = status->st_blocks, .blksize = status->st_blksize,
        .atime = status->st_atim.tv_sec, .atimensec = status->st_atim.tv_nsec,
        .mtime = status->st_mtim.tv_sec, .mtimensec = status->st_mtim.tv_nsec,
        .ctime = status->st_ctim.tv_sec, .ctimensec = status->st_ctim.tv_nsec,
        .mode = status->st_mode, .nlink = status->st_nlink, .rdev = status->st_rdev,
        .uid = status->st_uid, .gid = status->st_gid};
}

/* Keeping a folder's name saves a call for each part of a path. It hides no change, because the host
 * resolves the whole path again. Top folders are kept for good: they have the guest's own mounts on
 * them, which the kernel detaches if a process is killed while it checks the name. So are links
 * there, since every library is loaded through one such as /lib. */
static uint64_t name_lifetime(const struct volume *volume, const struct node *parent, mode_t mode)
{
    if (S_ISFIFO(mode)) /* each open must come with a lookup */
        return 0;
    if (volume->cached || ((S_ISDIR(mode) || S_ISLNK(mode)) && parent == &volume->root))
        return FOREVER;
    return S_ISDIR(mode) && volume->protocol >= RECHECKS_BEFORE_MKDIR ? FOLDER_SECONDS : 0;
}

/* The kernel ignores a reply if a write to the file ended while it waited. So after a write, a new
 * size counts as known only once it has been told twice. */
static bool tell_size(struct node *node, off_t size)
{
    bool is_news = node->size_in_kernel != size;
    if (!atomic_exchange(&node->written, false))
        node->size_in_kernel = size;
    return is_news;
}

struct node *describe_entry(struct volume *volume, struct node *parent, const char *name,
                            const struct stat *status, struct fuse_entry_out *entry)
{
    struct node *node = node_found(volume, parent, name, status);
    tell_size(node, status->st_size);
    *entry = (struct fuse_entry_out){
        .nodeid = node_id(node), .entry_valid = name_lifetime(volume, parent, status->st_mode),
        .attr_valid = volume->cached ? FOREVER : 0, .attr = convert(volume, status)};
    return node;
}

static uint32_t as_regular_file(uint32_t mode)
{
    return S_IFREG | (mode & ~S_IFMT);
}

void describe_fifo_end(struct node *parent, const char *name, const struct stat *status, struct fuse_entry_out *entry)
{
    *entry = (struct fuse_entry_out){.nodeid = node_id(node_for_fifo_end(parent, name, status)),
                                     .attr = convert(parent->volume, status)};
    entry->attr.mode = as_regular_file(entry->attr.mode);
}

/* A file can be mapped only through the page cache, so even working files pass through it. Two
 * writes in one tick of the host's clock leave the same timestamps. So cached data counts as current
 * only if it was read when the file had not changed for longer than any tick. */
bool cached_data_is_current(struct node *node, const struct stat *status)
{
    struct data_version *version = &node->version;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    pthread_mutex_lock(&nodes_lock);
    if (version->size != status->st_size || memcmp(&version->changed, &status->st_ctim, sizeof now) ||
        memcmp(&version->modified, &status->st_mtim, sizeof now))
        *version = (struct data_version){status->st_ctim, status->st_mtim, status->st_size, now.tv_sec, false};
    bool is_current = version->settled;
    version->settled |= now.tv_sec - version->first_seen > COARSEST_TIMESTAMP ||
                        time(NULL) - status->st_ctim.tv_sec > CLOCK_SKEW;
    pthread_mutex_unlock(&nodes_lock);
    return is_current;
}

static int follow_flag(const struct location *location)
{
    return location->descriptor ? 0 : AT_SYMLINK_NOFOLLOW;
}

static long reply_attributes(struct operation *operation, const struct location *at, struct stat *status)
{
    struct fuse_attr_out *out = operation->out;
    long error = at->descriptor ? PROXY(SYS_fstat, NUMBER(at->descriptor->number), OUTPUT(status, sizeof *status))
                                : PROXY(SYS_lstat, TEXT(at->path), OUTPUT(status, sizeof *status));
    if (error)
        return error;
    if ((status->st_mode & S_IFMT) != operation->node->type)
        return -ESTALE;
    *out = (struct fuse_attr_out){.attr_valid = operation->volume->cached ? FOREVER : 0,
                                  .attr = convert(operation->volume, status)};
    if (operation->node->is_fifo_end)
        out->attr.mode = as_regular_file(out->attr.mode);
    return sizeof *out;
}

long do_getattr(struct operation *operation)
{
    const struct fuse_getattr_in *in = operation->in;
    struct location at;
    struct stat status;
    long result = locate(operation->node, &at) ?: reply_attributes(operation, &at, &status);
    bool precedes_read = in->getattr_flags & FUSE_GETATTR_FH && S_ISREG(operation->node->type);
    /* A new size makes the kernel drop the data by itself. If we asked for that, it would also
     * ignore this reply, and so keep the old size. */
    bool size_is_news = result > 0 && tell_size(operation->node, status.st_size);
    if (result > 0 && precedes_read && !operation->volume->cached)
        operation->data_is_stale = !cached_data_is_current(operation->node, &status) && !size_is_news &&
                                   operation->node->has_cached_data;
    return location_done(&at, result);
}

static struct timespec time_to_set(bool given, bool now, uint64_t seconds, uint32_t nanoseconds)
{
    return (struct timespec){seconds, now ? UTIME_NOW : given ? nanoseconds : UTIME_OMIT};
}

static long change(const struct fuse_setattr_in *in, const struct location *at)
{
    uint32_t valid = in->valid;
    long error = 0;
    if (valid & (FATTR_UID | FATTR_GID))
        error = PROXY(SYS_fchownat, NUMBER(AT_FDCWD), TEXT(at->path), NUMBER(valid & FATTR_UID ? in->uid : -1u),
                      NUMBER(valid & FATTR_GID ? in->gid : -1u), NUMBER(follow_flag(at)));
    if (!error && valid & FATTR_MODE)
        error = S_ISLNK(in->mode) ? -EOPNOTSUPP : PROXY(SYS_chmod, TEXT(at->path), NUMBER(in->mode & 07777));
    if (!error && valid & FATTR_SIZE)
        error = valid & FATTR_FH ? PROXY(SYS_ftruncate, NUMBER(HANDLE(in)->descriptor->number), NUMBER(in->size))
                                 : PROXY(SYS_truncate, TEXT(at->path), NUMBER(in->size));
    /* Truncation has set the times, and needs no ownership for that. */
    if (!error && valid & (FATTR_ATIME | FATTR_MTIME) && !(valid & FATTR_SIZE)) {
        struct timespec times[] = {
            time_to_set(valid & FATTR_ATIME, valid & FATTR_ATIME_NOW, in->atime, in->atimensec),
            time_to_set(valid & FATTR_MTIME, valid & FATTR_MTIME_NOW, in->mtime, in->mtimensec)};
        error = PROXY(SYS_utimensat, NUMBER(AT_FDCWD), TEXT(at->path), INPUT(times, sizeof times),
                      NUMBER(follow_flag(at)));
    }
    return error;
}

long do_setattr(struct operation *operation)
{
    struct location at;
    struct stat status;
    long result = locate(operation->node, &at) ?: change(operation->in, &at) ?: reply_attributes(operation, &at, &status);
    if (result > 0)
        operation->node->size_in_kernel = status.st_size;
    return location_done(&at, result);
}

long do_access(struct operation *operation)
{
    const struct fuse_access_in *in = operation->in;
    struct location at;
    return location_done(&at, locate(operation->node, &at) ?: PROXY(SYS_access, TEXT(at.path), NUMBER(in->mask)));
}

static long kept_link_target(struct node *node, char *to)
{
    pthread_mutex_lock(&nodes_lock);
    long size = node->link_target ? stpcpy(to, node->link_target) - to : 0;
    pthread_mutex_unlock(&nodes_lock);
    return size;
}

static void keep_link_target(struct node *node, const char *target, size_t size)
{
    pthread_mutex_lock(&nodes_lock);
    if (node->parent == &node->volume->root && !node->link_target)
        node->link_target = strndup(target, size);
    pthread_mutex_unlock(&nodes_lock);
}

long do_readlink(struct operation *operation)
{
    struct location at;
    long kept = kept_link_target(operation->node, operation->out);
    if (kept)
        return kept;
    long result = locate(operation->node, &at)
                      ?: PROXY(SYS_readlinkat, NUMBER(AT_FDCWD), TEXT(at.path),
                               OUTPUT_UP_TO(operation->out, PATH_MAX - 1), NUMBER(PATH_MAX - 1));
    if (result > 0)
        keep_link_target(operation->node, operation->out, result);
    return location_done(&at, result == -EINVAL ? -ESTALE : result); /* it is no longer a link */
}

long do_statfs(struct operation *operation)
{
    struct fuse_statfs_out *out = operation->out;
    struct location at;
    struct statfs host = {0};
    long error = locate(operation->node, &at) ?: PROXY(SYS_statfs, TEXT(at.path), OUTPUT(&host, sizeof host));
    out->st = (struct fuse_kstatfs){.blocks = host.f_blocks, .bfree = host.f_bfree, .bavail = host.f_bavail,
                                    .files = host.f_files, .ffree = host.f_ffree, .bsize = host.f_bsize,
                                    .namelen = host.f_namelen, .frsize = host.f_frsize};
    return location_done(&at, error ?: (long)sizeof *out);
}
