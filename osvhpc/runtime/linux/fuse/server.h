/* The host's files, as a FUSE file system. Each request of the guest's kernel becomes system calls
 * of the file proxy on the host, which runs as the user. So the host decides every access. */
#pragma once

#include <linux/fuse.h>

#include "guest.h"

#define LARGEST_TRANSFER WIRE_MAX_BUFFER /* that one request reads or writes */
#define FOREVER (1u << 30) /* seconds for which the kernel may keep what it was told */

/* A file that the kernel knows. It is found on the host by its path, and so takes none of the
 * proxy's descriptors until it is opened. */
struct node {
    struct volume *volume;
    struct node *parent; /* NULL for the root, and for a file whose name was removed */
    char *name;
    char *link_target; /* kept only for a symbolic link in the root */
    mode_t type;
    dev_t device;
    ino_t inode;
    uint64_t references; /* the kernel's lookups, the children, and the descriptors */
    struct descriptor *descriptors;
    struct lock_owner *lock_owners;
    struct shadow *shadow;
    bool is_fifo_end; /* it stands for one open of a FIFO, and the kernel takes it for a regular file */
    struct data_version {
        struct timespec changed, modified;
        off_t size;
        time_t first_seen;
        bool settled; /* any later write must give the file another version */
    } version;        /* of the data in the kernel's page cache */
    _Atomic off_t size_in_kernel;
    atomic_bool written; /* since the kernel was last told the size */
    atomic_uint handles; /* that are open */
    atomic_bool has_cached_data; /* false only if the kernel surely has none */
};

/* One mount of the host's root. */
struct volume {
    int device;  /* /dev/fuse */
    bool cached; /* for software, which is taken not to change during a job */
    unsigned protocol; /* the kernel's minor version */
    struct node root;
    void *by_name, *by_inode; /* trees of nodes, for tsearch */
    pthread_mutex_t reading;  /* held by the one worker that takes the kernel's requests */
    atomic_int idle_workers;
    struct operation *underway;
};

/* A descriptor in the file proxy. Opens of a file with equal flags share one, because the proxy's
 * limit on open files covers all the ranks. */
struct descriptor {
    struct descriptor *next;
    struct node *node;
    int number, flags;
    unsigned users;
    bool holds_locks;
    pthread_mutex_t writing; /* guards APPENDS, and is held during a write */
    bool appends;
};

/* A file or folder that is open in the guest. */
struct handle {
    struct descriptor *descriptor;
    atomic_bool written; /* since it was last flushed */
    bool direct;         /* it goes past the page cache */
    bool mappable;       /* it could have a writable shared mapping, and so holds the node's shadow */
    atomic_bool nonblocking; /* for a FIFO */
    struct listing *listing;
};

struct operation {
    struct operation *next;
    struct volume *volume;
    struct node *node;
    uint64_t unique;
    pid_t thread; /* the caller */
    const void *in; /* what follows the request's header */
    void *out;      /* room for LARGEST_TRANSFER bytes */
    struct cancellation cancellation;
    bool data_is_stale; /* the kernel must drop the file's cached data before it gets the reply */
    bool size_is_stale; /* and it must ask for the file's size */
};
/* Gives the size of the reply that it left in OUT, or a negative errno. */
typedef long fuse_handler(struct operation *operation);

/* fuse/server.c */
extern struct connection *proxy;
#define PROXY(...) HOST(proxy, __VA_ARGS__)
long proxy_wait(struct host_call *call); /* for a slow call, which must not hold up other ranks */
void hand_over(void); /* lets another worker take the next request, since this one may take long */
void notify_kernel(struct volume *volume, int code, void *data, size_t size);
void drop_cached_data(struct node *node); /* the kernel first writes back what was stored to it */
void drop_cached_range(struct node *node, off_t from, off_t size); /* the same; a SIZE of 0 is all the rest */
void paths_hold(void); /* no rename is served until the release */
void paths_release(void);

/* fuse/nodes.c */
extern pthread_mutex_t nodes_lock; /* guards all nodes, and the lists that hang from them */
struct node *node_of(struct volume *volume, uint64_t id);
uint64_t node_id(const struct node *node);
/* Takes a reference to what STATUS describes. PARENT is NULL if it has no name. */
struct node *node_found(struct volume *, struct node *parent, const char *name, const struct stat *status);
struct node *node_for_fifo_end(struct node *parent, const char *name, const struct stat *status);
void node_hold(struct node *node);
void node_release(struct node *node, uint64_t references);
void node_removed(struct node *parent, const char *name);
void node_renamed(struct node *parent, const char *name, struct node *new_parent, const char *new_name,
                  bool exchanged);
bool node_adopt(struct node *node, const struct stat *status); /* with nodes_lock held */
long node_path(const struct node *node, const char *name, char path[PATH_MAX]); /* NAME may be NULL */

/* fuse/descriptors.c */
/* How the host finds a node: by a descriptor if it has one, since that outlasts its name. */
struct location {
    struct descriptor *descriptor;
    char path[PATH_MAX];
};
long locate(struct node *node, struct location *location);
long location_done(struct location *location, long result); /* gives the result for the kernel */
long proxy_open(const char *path, int flags, mode_t mode, struct stat *status);
void proxy_close(int number);
struct descriptor *descriptor_add(struct node *node, int number, int flags, const struct stat *status);
struct descriptor *descriptor_find(struct node *node, int flags);
struct descriptor *descriptor_reopen(struct descriptor *descriptor, int flags);
void descriptor_release(struct descriptor *descriptor);
#define UNSHARED O_EXCL /* among a descriptor's flags */
#define HANDLE(in) ((struct handle *)(uintptr_t)(in)->fh)

/* fuse/attributes.c */
uint64_t guest_inode(const struct volume *volume, dev_t device, ino_t inode);
struct node *describe_entry(struct volume *, struct node *parent, const char *name,
                            const struct stat *status, struct fuse_entry_out *entry);
void describe_fifo_end(struct node *parent, const char *name, const struct stat *status, struct fuse_entry_out *entry);
bool cached_data_is_current(struct node *node, const struct stat *status);
fuse_handler do_getattr, do_setattr, do_access, do_readlink, do_statfs;

/* fuse/xattrs.c */
fuse_handler do_getxattr, do_setxattr, do_listxattr, do_removexattr;

/* fuse/names.c */
void umask_hold(mode_t mask); /* the proxy has it until it is released */
void umask_release(void);
fuse_handler do_lookup, do_mknod, do_mkdir, do_symlink, do_link, do_unlink, do_rmdir, do_rename, do_rename2;

/* fuse/open.c */
fuse_handler do_open, do_create, do_tmpfile, do_opendir, do_flush, do_release;

/* fuse/bounce_buffer.c */
_Noreturn void bounce_serve(void); /* opens it, and from then on obeys the REST routes */
/* False if the data must go through the serial port. */
bool bounce_transfer(int fd, char *data, size_t size, uint64_t offset, bool out, long *result);

/* fuse/data.c */
long proxy_transfer(struct host_call *call, size_t size); /* on a thread of the proxy's, if it is large */
fuse_handler do_read, do_write, do_write_back, do_fsync, do_fallocate, do_lseek;

/* fuse/shadow.c */
bool shadow_hold(struct node *node); /* true if it had none, so that its cached pages must be dropped */
void shadow_release(struct node *node);
/* These note what the kernel has just put in its page cache. */
void shadow_record(struct node *node, uint64_t offset, const char *data, size_t size);
void shadow_record_hole(struct node *node, uint64_t offset, uint64_t size);
/* For pages that the kernel writes back: marks each byte that a mapping has changed, and notes it. */
void shadow_compare(struct node *node, uint64_t offset, const char *data, size_t size, bool *changed);

/* fuse/fifo.c */
bool fifo_is_being_opened(pid_t thread);
readiness_receiver fifo_readiness_changed;
void fifo_close(struct handle *handle);
fuse_handler fifo_open, fifo_read, fifo_write, do_poll;

/* fuse/listing.c */
fuse_handler do_readdir, do_readdirplus;

/* fuse/locks.c */
void locks_drop_owner(struct node *node, uint64_t owner);
void locks_drop_handle(struct handle *handle);
fuse_handler do_getlk, do_setlk, do_setlkw;
