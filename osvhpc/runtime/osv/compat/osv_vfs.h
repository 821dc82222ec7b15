/* OSv's interface for file systems, as far as ours use it. compat/assumptions.c checks it at boot.
 * Operations return 0 or a positive errno. */
#pragma once

#include <dirent.h>
#include <limits.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/uio.h>

enum { VNON, VREG, VDIR, VBLK, VCHR, VLNK, VSOCK, VFIFO };
enum { SET_MODE = 0x2, SET_ACCESSED = 0x100, SET_MODIFIED = 0x200 };
#define MOUNT_READ_ONLY 1
#define OPEN_TO_READ 1
#define OPEN_TO_WRITE 2
#define WRITE_APPENDS 1

struct vfs_file;

struct vnode { /* only its start */
    uint64_t number;
    void *links[2];
    struct vfs_mount *mount;
    struct vnode_ops *ops;
    int references, type, flags;
    mode_t mode;
    off_t size;
};

struct dentry { /* only its start */
    void *links[2];
    int references;
    char *path;
    struct vnode *vnode;
};

struct vfs_mount {
    struct vfs_ops *ops;
    int flags, count;
    char path[PATH_MAX], source[PATH_MAX];
    void *device;
    struct dentry *root, *covered;
    void *data;
};

struct attributes {
    unsigned mask;
    int type;
    mode_t mode;
    nlink_t links;
    uid_t uid;
    gid_t gid;
    dev_t system;
    ino_t number;
    struct timespec accessed, modified, changed;
    dev_t device;
    uint64_t blocks;
    off_t size;
};

struct uio {
    struct iovec *parts;
    int count;
    off_t offset;
    ssize_t left;
    int writes;
};

struct vnode_ops {
    int (*open)(struct vfs_file *);
    int (*close)(struct vnode *, struct vfs_file *);
    int (*read)(struct vnode *, struct vfs_file *, struct uio *, int);
    int (*write)(struct vnode *, struct uio *, int);
    void *seek, *ioctl;
    int (*sync)(struct vnode *, struct vfs_file *);
    int (*read_folder)(struct vnode *, struct vfs_file *, struct dirent *);
    int (*look_up)(struct vnode *, char *, struct vnode **);
    int (*create)(struct vnode *, char *, mode_t);
    int (*remove)(struct vnode *, struct vnode *, char *);
    int (*rename)(struct vnode *, struct vnode *, char *, struct vnode *, struct vnode *, char *);
    int (*make_folder)(struct vnode *, char *, mode_t);
    int (*remove_folder)(struct vnode *, struct vnode *, char *);
    int (*get_attributes)(struct vnode *, struct attributes *);
    int (*set_attributes)(struct vnode *, struct attributes *);
    int (*forget)(struct vnode *);
    int (*truncate)(struct vnode *, off_t);
    int (*link)(struct vnode *, struct vnode *, char *);
    void *map_page, *allocate;
    int (*read_link)(struct vnode *, struct uio *);
    int (*symlink)(struct vnode *, char *, char *);
};

struct vfs_ops {
    int (*mount)(struct vfs_mount *, const char *, int, const void *);
    void *unmount, *sync, *prepare_vnode;
    int (*statfs)(struct vfs_mount *, struct statfs *);
    struct vnode_ops *vnode_ops;
};

extern struct vfs_ops nfs_vfsops, rofs_vfsops;
extern struct vnode_ops rofs_vnops;
int vop_nullop(void), vop_einval(void), vop_erofs(void);
/* Gives the vnode locked, and returns 1 if it existed. */
int vget(struct vfs_mount *mount, uint64_t number, struct vnode **vnode);
void vput(struct vnode *vnode);
int namei(const char *path, struct dentry **dentry);
int uiomove(void *data, size_t size, struct uio *uio);
struct dentry *file_dentry(struct vfs_file *file);
int file_flags(struct vfs_file *file);
off_t file_offset(struct vfs_file *file);
void file_setoffset(struct vfs_file *file, off_t offset);
void *file_data(struct vfs_file *file);
void file_setdata(struct vfs_file *file, void *data);

static inline int vnode_type(mode_t mode)
{
    return S_ISDIR(mode) ? VDIR : S_ISLNK(mode) ? VLNK : S_ISFIFO(mode) ? VFIFO : S_ISSOCK(mode) ? VSOCK : VREG;
}
