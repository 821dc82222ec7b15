/* The part of libnfs 4 and 5 that we call. It is loaded from the image, so no header is needed to
 * build the runtime. Calls return a negative errno. */
#pragma once

#include <pthread.h>
#include <sys/statvfs.h>
#include <sys/time.h>

#include "compat/descriptors.h"
#include "compat/osv_vfs.h"

struct nfs_url {
    char *server, *path, *file;
};

struct nfs_status {
    uint64_t device, number, mode, links, uid, gid, special, size, block_size, blocks;
    uint64_t seconds[3], nanoseconds[3], used; /* accessed, modified, changed */
};

struct nfs_entry { /* only its start */
    struct nfs_entry *next;
    char *name;
    uint64_t number;
    uint32_t type, mode;
};

#define LIBNFS_CALLS(X)                                                                          \
    X(void *, init_context, void) X(char *, get_error, void *)  \
    X(struct nfs_url *, parse_url_dir, void *, const char *) X(void, destroy_url, struct nfs_url *) \
    X(void, set_uid, void *, int) X(void, set_gid, void *, int) X(void, set_timeout, void *, int) \
    X(void, set_dircache, void *, int) X(uint16_t, umask, void *, uint16_t)                      \
    X(int, mount, void *, const char *, const char *)    \
    X(int, lstat64, void *, const char *, struct nfs_status *)                                   \
    X(int, fstat64, void *, void *, struct nfs_status *) X(int, access, void *, const char *, int) \
    X(int, open, void *, const char *, int, void **) X(int, close, void *, void *)               \
    X(int, create, void *, const char *, int, int, void **) X(int, fsync, void *, void *)        \
    X(int, pread, void *, void *, uint64_t, uint64_t, void *)                                    \
    X(int, pwrite, void *, void *, uint64_t, uint64_t, const void *)                             \
    X(int, truncate, void *, const char *, uint64_t) X(int, chmod, void *, const char *, int)    \
    X(int, ftruncate, void *, void *, uint64_t) X(void *, get_rpc_context, void *)                \
    X(int, opendir, void *, const char *, void **) X(void, closedir, void *, void *)             \
    X(struct nfs_entry *, readdir, void *, void *) X(int, mkdir2, void *, const char *, int)     \
    X(int, rmdir, void *, const char *) X(int, unlink, void *, const char *)                     \
    X(int, rename, void *, const char *, const char *) X(int, link, void *, const char *, const char *) \
    X(int, symlink, void *, const char *, const char *) X(int, readlink, void *, const char *, char *, int) \
    X(int, utimes, void *, const char *, struct timeval *) X(int, statvfs, void *, const char *, struct statvfs *)

#define LIBNFS_FIELD(result, name, ...) result (*name)(__VA_ARGS__);
extern struct libnfs {
    LIBNFS_CALLS(LIBNFS_FIELD)
    void (*set_next_call)(void *, uint32_t);
} libnfs;

/* A mount's data. */
struct export {
    pthread_mutex_t lock; /* libnfs serves one call at a time */
    void *context;
    dev_t system;
    struct remote *root, *remotes;
};

/* compat/nfs/vnops.c */
extern struct vnode_ops nfs_file_ops;
struct remote *remote_create(struct export *export, char *path);
