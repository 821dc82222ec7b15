/* OSv's libc lacks many of Linux's file calls. This builds them from those that it has, for the
 * files of an image and of NFS mounts. */
#include <stdio.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "compat/descriptors.h"
#include "fs/local/local.h"

#define BEST_TRANSFER 65536
/* A server may take long to answer, and the rank's other threads must not wait for that. */
#define UNLOCKED(call, work)                              \
    ({                                                    \
        pthread_mutex_unlock(&(call)->task->rank->lock);  \
        if (PATH)                                         \
            pthread_mutex_lock(&local_path_lock);         \
        long outcome = checked(work);                     \
        if (PATH)                                         \
            pthread_mutex_unlock(&local_path_lock);       \
        pthread_mutex_lock(&(call)->task->rank->lock);    \
        outcome;                                          \
    })
#define SIMPLE(name, work) \
    static long do_##name(struct local_args *call) { return UNLOCKED(call, work); }
#define PATH (call->path[0])
#define FD (call->file->fd)
#define MODE(value) ((value) & 07777 & ~call->task->rank->view->umask)

long local_status(struct local_file *file, struct stat *status)
{
    *status = (struct stat){.st_mode = file->type | 0600, .st_ino = file->fd, .st_nlink = 1};
    long error = file->kind == LOCAL_FILE ? checked(fstat(file->fd, status)) : 0;
    status->st_blksize = S_ISREG(status->st_mode) ? BEST_TRANSFER : PAGE;
    return error;
}

/* A copy of PATH that is never freed, since a mapping's name outlives its descriptor. */
static const char *intern(const char *path)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct name { struct name *next; char text[]; } *names[256];
    uint8_t hash = 0;
    for (const char *letter = path; *letter; letter++)
        hash = 31 * hash + *letter;
    pthread_mutex_lock(&lock);
    struct name **slot = &names[hash];
    while (*slot && strcmp((*slot)->text, path))
        slot = &(*slot)->next;
    if (!*slot)
        strcpy((*slot = allocate(sizeof **slot + strlen(path) + 1))->text, path);
    pthread_mutex_unlock(&lock);
    return (*slot)->text;
}

const struct image_file *local_image(struct local_file *file, const struct stat *status)
{
    if (status->st_size < (off_t)PAGE || !overlay_is_pristine(status)) /* OSv cannot map those */
        return NULL;
    file->image = (struct image_file){.path = intern(file->path), .fd = file->fd};
    return &file->image;
}

static long adopt(struct local_args *call, int fd, const char *path, int flags)
{
    struct stat status = {0};
    fstat(fd, &status);
    if (S_ISDIR(status.st_mode) ? flags & (O_ACCMODE | O_CREAT) : flags & O_DIRECTORY) {
        close(fd);
        return S_ISDIR(status.st_mode) ? -EISDIR : -ENOTDIR;
    }
    long host = local_add(call->task->rank, fd, LOCAL_FILE, status.st_mode & S_IFMT, flags);
    if (host >= 0 && path)
        local_find(host)->path = duplicate(path);
    return host;
}

static long do_open(struct local_args *call)
{
    int flags = call->more[0] & (O_ACCMODE | O_APPEND | O_CREAT | O_EXCL | O_NOFOLLOW | O_TRUNC | O_SYNC);
    uint64_t host;
    if ((call->more[0] & O_TMPFILE) == O_TMPFILE)
        return -EOPNOTSUPP;
    struct local_file *same = parse_number(after(PATH, "/proc/self/fd/"), &host) ? local_find(host) : NULL;
    if (same)
        return local_add(call->task->rank, dup(same->fd), same->kind, same->type, same->flags);
    long fd = UNLOCKED(call, open(PATH, flags & O_ACCMODE ? flags : flags & ~O_TRUNC, MODE(call->more[1])));
    return fd < 0 ? fd : adopt(call, fd, PATH, call->more[0]);
}

static long do_memfd(struct local_args *call)
{
    static atomic_uint count;
    char name[40];
    snprintf(name, sizeof name, "/tmp/.memfd-%u", count++);
    int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, 0600);
    if (fd < 0)
        return -errno;
    unlink(name);
    return adopt(call, fd, NULL, O_RDWR);
}

static long do_stat(struct local_args *call)
{
    struct stat *status = (void *)call->more[0];
    if (!status)
        return -EFAULT;
    if (call->file)
        return local_status(call->file, status);
    bool itself = call->number == SYS_lstat ||
                  (call->number == SYS_newfstatat && call->more[1] & AT_SYMLINK_NOFOLLOW);
    /* OSv's lstat cannot see the root of a mount, which is no link anyway. */
    long error = itself ? UNLOCKED(call, lstat(PATH, status)) : -ENOENT;
    if (error || S_ISDIR(status->st_mode))
        error = UNLOCKED(call, stat(PATH, status));
    status->st_blksize = BEST_TRANSFER;
    return error;
}

static long enter(struct local_args *call)
{
    struct view *view = call->task->rank->view;
    const char *path = call->file ? call->file->path : PATH;
    char real[PATH_MAX];
    struct stat status;
    if (path && (!local_real_path(path, real) || stat(real, &status)))
        return -errno;
    if (!path || !S_ISDIR(status.st_mode))
        return -ENOTDIR;
    strcpy(view->cwd, real);
    view->cwd_is_local = true;
    return 0;
}

static long do_getcwd(struct local_args *call)
{
    const char *cwd = call->task->rank->view->cwd;
    size_t size = strlen(cwd) + 1;
    return size > call->arg[1] || !call->arg[0] ? -ERANGE : (memcpy((void *)call->arg[0], cwd, size), (long)size);
}

static long do_lseek(struct local_args *call)
{
    struct stat status;
    unsigned whence = call->arg[2];
    if (call->file->kind != LOCAL_FILE || whence > SEEK_HOLE) /* OSv would keep the file locked */
        return whence > SEEK_HOLE ? -EINVAL : -ESPIPE;
    if (whence == SEEK_SET || whence == SEEK_CUR)
        return checked(lseek(FD, call->arg[1], whence));
    if (fstat(FD, &status)) /* on NFS, this learns the size */
        return -errno;
    if (whence != SEEK_END && call->arg[1] >= (uint64_t)status.st_size)
        return -ENXIO;
    off_t from_end = whence == SEEK_END ? call->arg[1] : 0;
    return checked(lseek(FD, whence == SEEK_DATA ? (off_t)call->arg[1] : status.st_size + from_end, SEEK_SET));
}

/* OSv has no file locks. One is granted only if no other process can reach the file. */
static long lock(struct local_args *call)
{
    struct statfs system;
    bool shared = !call->task->rank->view->no_proxy || fstatfs(FD, &system) || system.f_type == NFS_MAGIC;
    return shared ? -ENOLCK : 0;
}

static long do_fcntl(struct local_args *call)
{
    struct local_file *file = call->file;
    switch ((int)call->arg[1]) {
    case F_GETFL:
        return file->flags;
    case F_SETFL:
        file->flags = (file->flags & O_ACCMODE) | (call->arg[2] & (O_APPEND | O_NONBLOCK));
        return file->type == S_IFREG ? checked(fcntl(FD, F_SETFL, file->flags & O_APPEND)) : 0;
    case F_GETLK: case F_OFD_GETLK:
        ((struct flock *)call->arg[2])->l_type = F_UNLCK;
        /* fall through */
    case F_SETLK: case F_SETLKW: case F_OFD_SETLK: case F_OFD_SETLKW:
        return lock(call);
    default:
        return -EINVAL;
    }
}

/* Whether FLAGS ask for a symbolic link itself, and the path names one. OSv would follow it. */
static bool means_link(struct local_args *call, int flags)
{
    struct stat status;
    return PATH && flags & AT_SYMLINK_NOFOLLOW && !UNLOCKED(call, lstat(PATH, &status)) && S_ISLNK(status.st_mode);
}

static long do_access(struct local_args *call)
{
    int mode = call->more[0], flags = call->number == SYS_faccessat2 ? call->more[1] : 0;
    if (mode & ~(R_OK | W_OK | X_OK) || flags & ~(AT_EACCESS | AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH))
        return -EINVAL;
    const char *path = call->file ? call->file->path : PATH;
    return !path || means_link(call, flags) ? 0 : UNLOCKED(call, access(path, mode));
}

static long do_times(struct local_args *call)
{
    struct timespec times[2] = {0};
    const long *given = (void *)call->more[0];
    int flags = call->number == SYS_utimensat ? call->more[1] : 0;
    if (flags & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH))
        return -EINVAL;
    if (means_link(call, flags))
        return -EOPNOTSUPP;
    for (int i = 0; i < 2; i++) {
        if (given && call->number == SYS_utime)
            times[i].tv_sec = given[i];
        else if (given)
            times[i] = (struct timespec){given[2 * i], given[2 * i + 1] * (call->number == SYS_utimes ? 1000 : 1)};
    }
    return UNLOCKED(call, utimensat(AT_FDCWD, PATH, given ? times : NULL, 0));
}

/* Only to the owner that it has: a guest has one user. */
static long do_chown(struct local_args *call)
{
    struct rank *rank = call->task->rank;
    int uid = call->more[0], gid = call->more[1];
    struct stat status;
    long error = PATH ? UNLOCKED(call, lstat(PATH, &status) && stat(PATH, &status) ? -1 : 0) : 0;
    if (error)
        return error;
    return (uid == -1 || uid == rank->uid) && (gid == -1 || gid == rank->gid) ? 0 : -EPERM;
}

static long do_rename(struct local_args *call)
{
    if (call->number == SYS_renameat2 && (unsigned)call->arg[4])
        return -EINVAL;
    return UNLOCKED(call, rename(PATH, call->path[1]));
}

static long do_unlink(struct local_args *call)
{
    if (call->number == SYS_unlinkat && (int)call->more[0] & ~AT_REMOVEDIR)
        return -EINVAL;
    bool folder = call->number == SYS_rmdir || (call->number == SYS_unlinkat && call->more[0] & AT_REMOVEDIR);
    return UNLOCKED(call, folder ? rmdir(PATH) : unlink(PATH));
}

static long do_load(struct local_args *call)
{
    return checked(pread(FD, (void *)call->arg[1], call->arg[2], call->arg[3]));
}

static long do_store(struct local_args *call)
{
    const struct store_run *run = (void *)call->arg[1], *end = run + call->arg[4];
    const char *data = (char *)call->arg[2];
    int appends = call->file->flags & O_APPEND;
    long error = 0;
    if (appends) /* a store to a mapping does not append */
        fcntl(FD, F_SETFL, 0);
    for (uint64_t offset = call->arg[3]; !error && run < end; offset += run->size, data += run->size, run++) {
        long done = checked(pwrite(FD, data, run->size, offset += run->skip));
        error = done < 0 ? done : done < run->size ? -ENOSPC : 0;
    }
    if (appends)
        fcntl(FD, F_SETFL, O_APPEND);
    return error;
}

static long no_effect(struct local_args *call) { return (void)call, 0; }
static long absent(struct local_args *call) { return (void)call, -ENOSYS; }
static long unsupported(struct local_args *call) { return (void)call, -EOPNOTSUPP; }

SIMPLE(mkdir, mkdir(PATH, MODE(call->more[0])))
SIMPLE(link, link(PATH, call->path[1]))
SIMPLE(symlink, symlink((char *)call->arg[0], PATH))
SIMPLE(readlink, readlink(PATH, (char *)call->more[0], call->more[1]))
SIMPLE(chmod, call->file ? fchmod(FD, call->more[0] & 07777) : chmod(PATH, call->more[0] & 07777))
SIMPLE(truncate, call->file ? ftruncate(FD, call->more[0]) : truncate(PATH, call->more[0]))
SIMPLE(statfs, call->file ? fstatfs(FD, (void *)call->more[0]) : statfs(PATH, (void *)call->more[0]))
SIMPLE(getdents, folder_read(FD, (void *)call->arg[1], call->arg[2]))
SIMPLE(fsync, fsync(FD))

const struct local_call local_file_calls[] = {
    {SYS_openat, do_open}, {SYS_memfd_create, do_memfd}, {SYS_fcntl, do_fcntl}, {SYS_flock, lock},
    {SYS_stat, do_stat}, {SYS_lstat, do_stat}, {SYS_fstat, do_stat}, {SYS_newfstatat, do_stat},
    {SYS_statx, absent}, {SYS_statfs, do_statfs}, {SYS_fstatfs, do_statfs},
    {SYS_access, do_access}, {SYS_faccessat, do_access}, {SYS_faccessat2, do_access},
    {SYS_readlinkat, do_readlink}, {SYS_getdents64, do_getdents}, {SYS_lseek, do_lseek},
    {SYS_getcwd, do_getcwd}, {SYS_chdir, enter}, {SYS_fchdir, enter},
    {CALL_LOAD, do_load}, {CALL_STORE, do_store},
    {SYS_mkdir, do_mkdir}, {SYS_mkdirat, do_mkdir}, {SYS_mknod, unsupported}, {SYS_mknodat, unsupported},
    {SYS_rmdir, do_unlink}, {SYS_unlink, do_unlink}, {SYS_unlinkat, do_unlink},
    {SYS_rename, do_rename}, {SYS_renameat, do_rename}, {SYS_renameat2, do_rename},
    {SYS_link, do_link}, {SYS_linkat, do_link}, {SYS_symlink, do_symlink}, {SYS_symlinkat, do_symlink},
    {SYS_chmod, do_chmod}, {SYS_fchmod, do_chmod}, {SYS_fchmodat, do_chmod},
    {SYS_chown, do_chown}, {SYS_lchown, do_chown}, {SYS_fchown, do_chown}, {SYS_fchownat, do_chown},
    {SYS_utime, do_times}, {SYS_utimes, do_times}, {SYS_utimensat, do_times},
    {SYS_truncate, do_truncate}, {SYS_ftruncate, do_truncate}, {SYS_fallocate, unsupported},
    {SYS_fsync, do_fsync}, {SYS_syncfs, do_fsync}, {SYS_sync_file_range, do_fsync}, {SYS_sync, no_effect},
    {SYS_fadvise64, no_effect}, {SYS_readahead, no_effect},
    {SYS_inotify_init, absent}, {SYS_inotify_init1, absent}, {SYS_inotify_add_watch, unsupported},
    {0},
};
