/* Sends each call to the side that has its file. The root answers as a read-only file system does. */
#include <sys/inotify.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>

#include "root.h"

#define DEVICE 0xfffff /* as in composer/roots/root_file.py */
#define SQUASHFS_MAGIC 0x73717368
#define BLOCK 4096
#define SECTOR 512

static bool has_root;

static void start(void)
{
    if (!(has_root = option("root", 0)))
        return;
    root_file_open(option("root", 0));
    if (option("sandbox", 0))
        sandbox_start();
    tree_start();
}

bool root_is_in_use(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return has_root;
}

static long give(uint64_t to, const void *data, size_t size)
{
    return to ? (memcpy((void *)to, data, size), 0) : -EFAULT;
}

static long give_text(uint64_t to, int room, const char *text)
{
    size_t size = LESSER(strlen(text), (size_t)room);
    return room <= 0 ? -EINVAL : give(to, text, size) ?: (long)size;
}

static long give_status(long node, uint64_t to)
{
    struct entry entry = node_entry(node);
    struct stat status = {
        .st_dev = DEVICE, .st_ino = entry.inode, .st_nlink = entry.links, .st_mode = entry.mode,
        .st_uid = getuid(), .st_gid = getgid(), .st_size = entry.size, .st_blksize = BLOCK,
        .st_blocks = (entry.size + SECTOR - 1) / SECTOR,
        .st_atim = {entry.modified, 0}, .st_mtim = {entry.modified, 0}, .st_ctim = {root_stamp, 0}};
    return give(to, &status, sizeof status);
}

static long give_statx(long node, uint64_t to)
{
    struct entry entry = node_entry(node);
    struct statx status = {
        .stx_mask = STATX_BASIC_STATS, .stx_dev_major = major(DEVICE), .stx_dev_minor = minor(DEVICE),
        .stx_ino = entry.inode, .stx_nlink = entry.links, .stx_mode = entry.mode,
        .stx_uid = getuid(), .stx_gid = getgid(), .stx_size = entry.size, .stx_blksize = BLOCK,
        .stx_blocks = (entry.size + SECTOR - 1) / SECTOR, .stx_atime.tv_sec = entry.modified,
        .stx_mtime.tv_sec = entry.modified, .stx_ctime.tv_sec = root_stamp};
    return give(to, &status, sizeof status);
}

static long give_file_system(uint64_t to)
{
    struct statfs status = {.f_type = SQUASHFS_MAGIC, .f_bsize = BLOCK, .f_frsize = BLOCK, .f_files = entry_count,
                            .f_namelen = NAME_MAX, .f_flags = ST_RDONLY | ST_NOSUID | ST_NODEV | 0x20 /* valid */};
    return give(to, &status, sizeof status);
}

static long open_node(long node, int flags)
{
    mode_t mode = node_entry(node).mode;
    if (flags & O_DIRECTORY && !S_ISDIR(mode))
        return -ENOTDIR;
    if (flags & O_PATH)
        return handle_open(node, flags);
    if (flags & O_CREAT && flags & O_EXCL)
        return -EEXIST;
    if (S_ISLNK(mode))
        return -ELOOP;
    if (S_ISDIR(mode) && flags & (O_ACCMODE | O_CREAT | O_TRUNC) && (flags & O_TMPFILE) != O_TMPFILE)
        return -EISDIR;
    return flags & (O_ACCMODE | O_TRUNC) ? -EROFS : handle_open(node, flags);
}

static bool creates(long number)
{
    return number == SYS_mkdir || number == SYS_mkdirat || number == SYS_mknod || number == SYS_mknodat ||
           number == SYS_symlink || number == SYS_symlinkat;
}

/* MORE has the arguments that follow the path or the descriptor. */
static long on_node(long number, long node, const uint64_t *more)
{
    char target[PATH_MAX] = "";
    if (node == ABSENT)
        return creates(number) || (number == SYS_openat && more[0] & O_CREAT) ? -EROFS : -ENOENT;
    struct entry entry = node_entry(node);
    switch (number) {
    case SYS_openat:
        return open_node(node, more[0]);
    case SYS_stat: case SYS_lstat: case SYS_fstat: case SYS_newfstatat:
        return give_status(node, more[0]);
    case SYS_statx:
        return give_statx(node, more[2]);
    case SYS_statfs: case SYS_fstatfs:
        return give_file_system(more[0]);
    case SYS_access: case SYS_faccessat: case SYS_faccessat2:
        return more[0] & W_OK ? -EROFS : more[0] & X_OK && !(entry.mode & S_IXUSR) ? -EACCES : 0;
    case SYS_readlink: case SYS_readlinkat:
        if (!S_ISLNK(entry.mode) || entry_read(&entry, target, sizeof target - 1, 0) < 0)
            return S_ISLNK(entry.mode) ? -EIO : -EINVAL;
        return give_text(more[0], more[1], target);
    case SYS_chdir: case SYS_fchdir:
        if (S_ISDIR(entry.mode))
            working_node = node;
        return S_ISDIR(entry.mode) ? 0 : -ENOTDIR;
    case SYS_getxattr: case SYS_lgetxattr: case SYS_fgetxattr:
    case SYS_listxattr: case SYS_llistxattr: case SYS_flistxattr:
        return -EOPNOTSUPP;
    default:
        return creates(number) ? -EEXIST : -EROFS;
    }
}

/* Gives false if the kernel can take the handle as it is. */
static bool on_handle(long number, int fd, long node, const uint64_t *more, long *result)
{
    switch (number) {
    case SYS_read: case SYS_pread64:
        *result = number == SYS_pread64 && (int64_t)more[2] < 0
                      ? -EINVAL : handle_read(fd, node, (void *)more[0], more[1], number == SYS_read ? -1 : (int64_t)more[2]);
        return true;
    case SYS_lseek:
        *result = handle_seek(fd, node, more[0], more[1]);
        return true;
    case SYS_getdents: case SYS_getdents64:
        *result = more[0] ? handle_list(fd, node, (char *)more[0], (unsigned)more[1], number == SYS_getdents64) : -EFAULT;
        return true;
    case SYS_fstat: case SYS_fstatfs: case SYS_fchdir: case SYS_fchmod: case SYS_fchown: case SYS_fgetxattr:
    case SYS_flistxattr: case SYS_fsetxattr: case SYS_fremovexattr:
        *result = on_node(number, node, more);
        return true;
    case SYS_fcntl: case SYS_flock: case SYS_fsync: case SYS_fdatasync: case SYS_syncfs: case SYS_fadvise64:
    case SYS_readahead: case SYS_ioctl: case SYS_write: case SYS_pwrite64: case SYS_ftruncate: case SYS_fallocate:
        return false;
    default:
        return (*result = handle_fill(fd, node));
    }
}

static int at_flags(long number, const uint64_t arg[6])
{
    switch (number) {
    case SYS_statx:
        return arg[2];
    case SYS_newfstatat: case SYS_faccessat2: case SYS_utimensat: case SYS_fchmodat2:
        return arg[3];
    case SYS_fchownat: case SYS_linkat:
        return arg[4];
    default:
        return number == SYS_readlinkat ? AT_EMPTY_PATH : 0;
    }
}

static enum last_link last_link_of(long number, const uint64_t arg[6], bool is_first)
{
    bool stops;
    switch (number) {
    case SYS_lstat: case SYS_lchown: case SYS_readlink: case SYS_readlinkat: case SYS_lgetxattr:
    case SYS_lsetxattr: case SYS_llistxattr: case SYS_lremovexattr:
        return FOLLOWS_IF_SLASH;
    case SYS_unlink: case SYS_unlinkat: case SYS_rmdir: case SYS_rename: case SYS_renameat: case SYS_renameat2:
    case SYS_link:
        return STOPS;
    case SYS_linkat:
        return is_first && arg[4] & AT_SYMLINK_FOLLOW ? FOLLOWS : STOPS;
    case SYS_openat:
        stops = arg[2] & O_NOFOLLOW || (arg[2] & O_CREAT && arg[2] & O_EXCL);
        break;
    case SYS_inotify_add_watch:
        stops = arg[2] & IN_DONT_FOLLOW;
        break;
    default:
        if (creates(number))
            return STOPS;
        stops = at_flags(number, arg) & AT_SYMLINK_NOFOLLOW;
    }
    return stops ? FOLLOWS_IF_SLASH : FOLLOWS;
}

/* What /proc says of a handle, or of a working folder in the root, is its path there. */
static long read_hosts_link(const struct place *place, const uint64_t *more)
{
    char target[PATH_MAX];
    long size = readlinkat(place->folder, place->path, target, sizeof target - 1);
    if (size < 0)
        return -errno;
    target[size] = 0;
    if (place->pinned < 0)
        tree_name_target(place->path, target);
    return give_text(more[0], more[1], target);
}

static long on_host(long number, const uint64_t arg[6])
{
    long result = kernel_syscall(number, arg);
    if (!result && (number == SYS_chdir || number == SYS_fchdir))
        working_node = ON_HOST;
    return result;
}

/* Leaves in ARG what the host is to get for path number I. */
static long locate(long number, uint64_t arg[6], int i, bool has_folder, bool is_first, struct place *place)
{
    int folder = has_folder ? (int)arg[i - 1] : AT_FDCWD;
    const char *path = (const char *)arg[i];
    enum last_link last = last_link_of(number, arg, is_first);
    if (!path && (folder == AT_FDCWD || (number != SYS_utimensat && number != SYS_futimesat)))
        return -EFAULT;
    if (path && !*path && !(is_first && at_flags(number, arg) & AT_EMPTY_PATH))
        return -ENOENT;
    long error = tree_resolve(folder, path ?: "", last, place);
    if (!error && place->node == ON_HOST && is_sandbox)
        error = sandbox_pin(place, number, arg + i + 1, last);
    if (!error && place->node >= 0 && number == SYS_inotify_add_watch)
        *place = (struct place){ON_HOST, AT_FDCWD, "/proc/version", -1}; /* which never changes either */
    if (path)
        arg[i] = (uint64_t)place->path;
    if (has_folder)
        arg[i - 1] = place->folder;
    return error;
}

static long at_places(long number, const uint64_t arg[6], const uint64_t *more, const struct place *places, int count)
{
    int in_root = (places[0].node != ON_HOST) + (count == 2 && places[1].node != ON_HOST);
    if (in_root && count == 2)
        return places[0].node == ABSENT ? -ENOENT : in_root == 1 ? -EXDEV : -EROFS;
    if (in_root)
        return on_node(number, places[0].node, more);
    return number == SYS_readlink || number == SYS_readlinkat ? read_hosts_link(places, more) : on_host(number, arg);
}

static long with_paths(long number, const uint64_t given[6], const struct signature *signature)
{
    struct place places[2];
    uint64_t arg[6];
    const uint64_t *more = NULL;
    long result = 0;
    int count = 0;
    memcpy(arg, given, sizeof arg);
    for (int i = 0; i < 6 && count < 2 && !result; i++) {
        if (signature->arg[i].kind != PATH)
            continue;
        bool has_folder = i && signature->arg[i - 1].kind == DESCRIPTOR && number != SYS_inotify_add_watch;
        places[count].pinned = -1;
        result = locate(number, arg, i, has_folder, !count, &places[count]);
        more = more ?: given + i + 1;
        count++;
    }
    result = result ?: at_places(number, arg, more, places, count);
    while (count--)
        if (places[count].pinned >= 0)
            close(places[count].pinned);
    return result;
}

long root_syscall(long number, const uint64_t arg[6])
{
    const struct signature *signature = signature_of(number);
    long node, result;
    if (is_sandbox && (result = sandbox_check(number, arg)))
        return result == ANSWERED ? 0 : result;
    for (int i = 0; signature && i < 6; i++)
        if (signature->arg[i].kind == PATH)
            return with_paths(number, arg, signature);
    for (int i = 0; i < 6; i++) {
        bool is_descriptor = number == SYS_mmap ? i == 4 : signature && signature->arg[i].kind == DESCRIPTOR;
        if (is_descriptor && (node = handle_node(arg[i])) != ON_HOST && on_handle(number, arg[i], node, arg + i + 1, &result))
            return result;
    }
    if (number == SYS_getcwd && ((node = working_node) != ON_HOST || is_sandbox)) {
        char path[PATH_MAX];
        if (node != ON_HOST)
            node_path(node, path);
        else if ((result = descriptor_path(AT_FDCWD, path) ?: path_in_root(path)))
            return result;
        size_t size = strlen(*path ? path : strcpy(path, "/")) + 1;
        return size > arg[1] ? -ERANGE : give(arg[0], path, size) ?: (long)size;
    }
    return on_host(number, arg);
}
