/* The files of an NFS mount. Nothing is cached, and nothing is thread-local: OSv's own module
 * crashes when another ELF namespace calls it. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "init/boot_script.h"
#include "compat/nfs/libnfs.h"

#define LARGEST_PART 65536

/* A vnode's number is the address of this. Its path changes under the export's lock. */
struct remote {
    struct remote *next, **previous;
    char *path;
    void *handle;
    int ways, users; /* WAYS less one is open's access mode */
};

struct listing {
    struct dirent *entries;
    off_t count;
};

#define EXPORT(vnode) ((struct export *)(vnode)->mount->data)
#define REMOTE(vnode) ((vnode)->number ? (struct remote *)(vnode)->number : EXPORT(vnode)->root)
#define PATH(vnode) (*REMOTE(vnode)->path ? REMOTE(vnode)->path : "/")
#define LOCKED(vnode, work)                           \
    ({                                                \
        pthread_mutex_lock(&EXPORT(vnode)->lock);     \
        __auto_type outcome = (work);                 \
        pthread_mutex_unlock(&EXPORT(vnode)->lock);   \
        outcome;                                      \
    })
#define NFS(vnode, call, ...) LOCKED(vnode, libnfs.call(EXPORT(vnode)->context, __VA_ARGS__))
#define CHILD(child, folder, name) \
    __attribute__((cleanup(free_text))) char *child = LOCKED(folder, joined(REMOTE(folder)->path, "/", name))

static void free_text(char **text) { free(*text); }

static char *joined(const char *start, const char *middle, const char *end)
{
    struct buffer text = {0};
    buffer_print(&text, "%s%s%s", start, middle, end);
    return text.data;
}

struct remote *remote_create(struct export *export, char *path)
{
    struct remote *remote = allocate(sizeof *remote);
    *remote = (struct remote){.next = export->remotes, .previous = &export->remotes, .path = path};
    if (remote->next)
        remote->next->previous = &remote->next;
    return export->remotes = remote;
}

static int forget(struct vnode *vnode)
{
    struct remote *remote = REMOTE(vnode);
    pthread_mutex_lock(&EXPORT(vnode)->lock);
    if ((*remote->previous = remote->next))
        remote->next->previous = remote->previous;
    pthread_mutex_unlock(&EXPORT(vnode)->lock);
    free(remote->path);
    free(remote);
    return 0;
}

static int look_up(struct vnode *folder, char *name, struct vnode **found)
{
    struct nfs_status status;
    CHILD(path, folder, name);
    int error = !*name ? -ENOENT : strlen(name) > NAME_MAX ? -ENAMETOOLONG : NFS(folder, lstat64, path, &status);
    if (error)
        return -error;
    vget(folder->mount, (uint64_t)LOCKED(folder, remote_create(EXPORT(folder), duplicate(path))), found);
    (*found)->type = vnode_type(status.mode);
    (*found)->mode = status.mode | 0600; /* the server judges reading and writing */
    (*found)->size = status.size;
    return 0;
}

static int get_attributes(struct vnode *vnode, struct attributes *out)
{
    struct nfs_status in;
    void *handle = REMOTE(vnode)->handle;
    int error = handle ? NFS(vnode, fstat64, handle, &in) : NFS(vnode, lstat64, PATH(vnode), &in);
    if (error)
        return -error;
    *out = (struct attributes){
        .mode = in.mode & 07777, .links = in.links, .uid = in.uid, .gid = in.gid, .number = in.number,
        .system = EXPORT(vnode)->system, .size = vnode->size = in.size,
        .accessed = {in.seconds[0], in.nanoseconds[0]}, .modified = {in.seconds[1], in.nanoseconds[1]},
        .changed = {in.seconds[2], in.nanoseconds[2]}};
    return 0;
}

static int set_attributes(struct vnode *vnode, struct attributes *in)
{
    struct attributes old;
    if (in->mask & SET_MODE)
        return -NFS(vnode, chmod, PATH(vnode), in->mode & 07777);
    int error = get_attributes(vnode, &old);
    if (error)
        return error;
    struct timespec times[] = {in->mask & SET_ACCESSED ? in->accessed : old.accessed,
                               in->mask & SET_MODIFIED ? in->modified : old.modified};
    struct timeval wanted[] = {{times[0].tv_sec, times[0].tv_nsec / 1000}, {times[1].tv_sec, times[1].tv_nsec / 1000}};
    return -NFS(vnode, utimes, PATH(vnode), wanted);
}

/* The open files of a vnode share one handle: OSv's write is not told which of them it serves. */
static int reopen(struct vnode *vnode, int ways)
{
    struct remote *remote = REMOTE(vnode);
    int error = remote->handle ? NFS(vnode, close, remote->handle) : 0;
    remote->handle = NULL;
    error = error ?: ways ? NFS(vnode, open, PATH(vnode), ways - 1, &remote->handle) : 0;
    remote->ways = error ? 0 : ways;
    return -error;
}

static int open_file(struct vfs_file *file)
{
    struct vnode *vnode = file_dentry(file)->vnode;
    struct remote *remote = REMOTE(vnode);
    int before = remote->ways, ways = before | (file_flags(file) & (OPEN_TO_READ | OPEN_TO_WRITE));
    if (vnode->type == VDIR)
        return 0;
    if (ways & OPEN_TO_WRITE && vnode->mount->flags & MOUNT_READ_ONLY)
        return EROFS;
    int error = ways == before ? 0 : reopen(vnode, ways);
    if (error)
        reopen(vnode, before);
    remote->users += !error;
    return error;
}

static int sync_file(struct vnode *vnode, struct vfs_file *file)
{
    return file_flags(file) & OPEN_TO_WRITE && REMOTE(vnode)->handle ? -NFS(vnode, fsync, REMOTE(vnode)->handle) : 0;
}

static int close_file(struct vnode *vnode, struct vfs_file *file)
{
    struct listing *listing = file_data(file);
    if (listing)
        free(listing->entries), free(listing);
    file_setdata(file, NULL);
    return vnode->type == VDIR ? 0 : --REMOTE(vnode)->users ? sync_file(vnode, file) : reopen(vnode, 0);
}

/* The caller's memory is touched outside the lock: it may be a mapping of this very mount. */
static int read_file(struct vnode *vnode, struct vfs_file *file, struct uio *uio, int flags)
{
    (void)file, (void)flags;
    if (!REMOTE(vnode)->handle)
        return vnode->type == VDIR ? EISDIR : ESTALE;
    char *data = resize(NULL, LESSER(uio->left, LARGEST_PART));
    int got = 1;
    while (uio->left && (got = NFS(vnode, pread, REMOTE(vnode)->handle, uio->offset,
                                   LESSER(uio->left, LARGEST_PART), data)) > 0)
        uiomove(data, got, uio);
    free(data);
    return got < 0 ? -got : 0;
}

static int write_file(struct vnode *vnode, struct uio *uio, int flags)
{
    int error = !REMOTE(vnode)->handle ? ESTALE : flags & WRITE_APPENDS ? get_attributes(vnode, &(struct attributes){0}) : 0;
    char *data = resize(NULL, LESSER(uio->left, LARGEST_PART));
    if (flags & WRITE_APPENDS)
        uio->offset = vnode->size;
    while (uio->left && !error) {
        int size = LESSER(uio->left, LARGEST_PART);
        uiomove(data, size, uio);
        for (int left = size, sent; left && !error; left -= sent)
            if ((sent = NFS(vnode, pwrite, REMOTE(vnode)->handle, uio->offset - left, left, data + size - left)) <= 0)
                error = sent ? -sent : EIO;
        vnode->size = GREATER(vnode->size, uio->offset);
    }
    free(data);
    return error;
}

static int list(struct vnode *vnode, struct listing *listing)
{
    void *context = EXPORT(vnode)->context, *folder;
    int error = libnfs.opendir(context, PATH(vnode), &folder);
    struct buffer all = {0};
    if (error)
        return -error;
    /* A server may list these two anywhere, or not at all. */
    buffer_add(&all, (struct dirent[]){{1, 0, 0, DT_DIR, "."}, {1, 0, 0, DT_DIR, ".."}}, 2 * sizeof(struct dirent));
    for (struct nfs_entry *in; (in = libnfs.readdir(context, folder));) {
        struct dirent out = {.d_ino = in->number ?: 1, .d_type = IFTODT(in->mode)};
        strncpy(out.d_name, in->name, NAME_MAX);
        if (strcmp(in->name, ".") && strcmp(in->name, ".."))
            buffer_add(&all, &out, sizeof out);
    }
    libnfs.closedir(context, folder);
    free(listing->entries);
    *listing = (struct listing){(void *)all.data, all.size / sizeof(struct dirent)};
    return 0;
}

static int read_folder(struct vnode *vnode, struct vfs_file *file, struct dirent *out)
{
    off_t offset = file_offset(file);
    if (!file_data(file))
        file_setdata(file, allocate(sizeof(struct listing)));
    struct listing *listing = file_data(file);
    int error = !offset || !listing->entries ? LOCKED(vnode, list(vnode, listing)) : 0;
    if (error || offset >= listing->count)
        return error ?: ENOENT;
    *out = listing->entries[offset];
    file_setoffset(file, out->d_off = offset + 1);
    return 0;
}

static int create(struct vnode *folder, char *name, mode_t mode)
{
    void *handle;
    CHILD(path, folder, name);
    return -(NFS(folder, create, path, O_WRONLY, mode & 07777, &handle) ?: NFS(folder, close, handle));
}

static int make_folder(struct vnode *folder, char *name, mode_t mode)
{
    CHILD(path, folder, name);
    return -NFS(folder, mkdir2, path, mode & 07777);
}

static int remove_entry(struct vnode *folder, struct vnode *vnode, char *name)
{
    CHILD(path, folder, name);
    return -(vnode->type == VDIR ? NFS(folder, rmdir, path) : NFS(folder, unlink, path));
}

static int move(struct vnode *from, struct vnode *vnode, char *old_name, struct vnode *to,
                struct vnode *replaced, char *name)
{
    (void)replaced;
    CHILD(old, from, old_name);
    CHILD(path, to, name);
    pthread_mutex_lock(&EXPORT(vnode)->lock);
    int error = libnfs.rename(EXPORT(vnode)->context, old, path);
    for (struct remote *remote = EXPORT(vnode)->remotes; remote && !error; remote = remote->next) {
        char *before = remote->path;
        const char *rest = after(before, old);
        if (rest && (!*rest || *rest == '/'))
            remote->path = joined(path, "", rest), free(before);
    }
    pthread_mutex_unlock(&EXPORT(vnode)->lock);
    return -error;
}

static int hard_link(struct vnode *folder, struct vnode *vnode, char *name)
{
    CHILD(path, folder, name);
    return -NFS(folder, link, PATH(vnode), path);
}

static int make_link(struct vnode *folder, char *name, char *target)
{
    CHILD(path, folder, name);
    return -NFS(folder, symlink, target, path);
}

static int read_link(struct vnode *vnode, struct uio *uio)
{
    char target[PATH_MAX] = "";
    return -NFS(vnode, readlink, PATH(vnode), target, sizeof target - 1) ?: uiomove(target, strlen(target), uio);
}

static int truncate_file(struct vnode *vnode, off_t size)
{
    int error = vnode->mount->flags & MOUNT_READ_ONLY ? -EROFS
                : REMOTE(vnode)->ways & OPEN_TO_WRITE ? NFS(vnode, ftruncate, REMOTE(vnode)->handle, size)
                                                      : NFS(vnode, truncate, PATH(vnode), size);
    vnode->size = error ? vnode->size : size;
    return -error;
}

struct vnode_ops nfs_file_ops = {
    .open = open_file, .close = close_file, .read = read_file, .write = write_file, .sync = sync_file,
    .seek = vop_nullop, .ioctl = vop_einval, .read_folder = read_folder, .look_up = look_up,
    .create = create, .remove = remove_entry, .rename = move, .make_folder = make_folder,
    .remove_folder = remove_entry, .get_attributes = get_attributes, .set_attributes = set_attributes,
    .forget = forget, .truncate = truncate_file, .link = hard_link, .read_link = read_link,
    .symlink = make_link,
};
