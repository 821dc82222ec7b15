/* Says what a system call is about to change in the host's files, for whoever must undo it. */
#include <linux/falloc.h>

#include "proxy.h"

long (*before_change)(const struct change *change);

static long announce(enum change_kind kind, int fd, uint64_t path, bool follows, int64_t offset, uint64_t size)
{
    return before_change(&(struct change){.kind = kind, .fd = fd, .path = (char *)path, .follows = follows,
                                          .offset = offset, .size = size});
}

static long named(enum change_kind kind, int folder, uint64_t path, bool follows)
{
    return announce(kind, folder, path, follows, 0, 0);
}

static long renamed(int folder, uint64_t path, int new_folder, uint64_t new_path)
{
    return before_change(&(struct change){.kind = CHANGE_RENAME, .fd = folder, .path = (char *)path,
                                          .new_fd = new_folder, .new_path = (char *)new_path});
}

static long opened(int folder, uint64_t path, int flags)
{
    bool follows = !(flags & (O_NOFOLLOW | O_EXCL));
    if (flags & O_PATH)
        return 0;
    return (flags & O_CREAT ? named(CHANGE_CREATE, folder, path, follows) : 0)
               ?: flags & O_TRUNC ? named(CHANGE_TRUNCATE, folder, path, follows) : 0;
}

long changes_announce(long number, const uint64_t arg[6])
{
    if (!before_change)
        return 0;
    switch (number) {
    case SYS_write:
        return announce(CHANGE_WRITE, arg[0], 0, false, -1, arg[2]);
    case SYS_pwrite64:
        return announce(CHANGE_WRITE, arg[0], 0, false, arg[3], arg[2]);
    case SYS_sendfile:
        return announce(CHANGE_WRITE, arg[0], 0, false, -1, arg[3]);
    case SYS_splice: case SYS_copy_file_range:
        return announce(CHANGE_WRITE, arg[2], 0, false, arg[3] ? *(int64_t *)arg[3] : -1, arg[4]);
    case SYS_fallocate:
        return announce(CHANGE_WRITE, arg[0], 0, false, arg[2],
                        arg[1] & (FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE) ? UINT64_MAX : arg[3]);
    case SYS_ftruncate:
        return announce(CHANGE_TRUNCATE, arg[0], 0, false, arg[1], 0);
    case SYS_truncate:
        return announce(CHANGE_TRUNCATE, AT_FDCWD, arg[0], true, arg[1], 0);
    case SYS_openat:
        return opened(arg[0], arg[1], arg[2]);
    case SYS_mkdir: case SYS_mknod:
        return named(CHANGE_CREATE, AT_FDCWD, arg[0], false);
    case SYS_mkdirat: case SYS_mknodat:
        return named(CHANGE_CREATE, arg[0], arg[1], false);
    case SYS_link: /* the file can then be written by a name that it did not have */
        return named(CHANGE_TRUNCATE, AT_FDCWD, arg[0], false) ?: named(CHANGE_CREATE, AT_FDCWD, arg[1], false);
    case SYS_symlink:
        return named(CHANGE_CREATE, AT_FDCWD, arg[1], false);
    case SYS_symlinkat:
        return named(CHANGE_CREATE, arg[1], arg[2], false);
    case SYS_linkat:
        return named(CHANGE_TRUNCATE, arg[0], arg[1], arg[4] & AT_SYMLINK_FOLLOW)
                   ?: named(CHANGE_CREATE, arg[2], arg[3], false);
    case SYS_unlink: case SYS_rmdir:
        return named(CHANGE_REMOVE, AT_FDCWD, arg[0], false);
    case SYS_unlinkat:
        return named(CHANGE_REMOVE, arg[0], arg[1], false);
    case SYS_rename:
        return renamed(AT_FDCWD, arg[0], AT_FDCWD, arg[1]);
    case SYS_renameat: case SYS_renameat2:
        return renamed(arg[0], arg[1], arg[2], arg[3]);
    case SYS_chmod: case SYS_chown: case SYS_utime: case SYS_utimes: case SYS_setxattr: case SYS_removexattr:
        return named(CHANGE_ATTRIBUTES, AT_FDCWD, arg[0], true);
    case SYS_lchown: case SYS_lsetxattr: case SYS_lremovexattr:
        return named(CHANGE_ATTRIBUTES, AT_FDCWD, arg[0], false);
    case SYS_fchmod: case SYS_fchown: case SYS_fsetxattr: case SYS_fremovexattr:
        return named(CHANGE_ATTRIBUTES, arg[0], 0, false);
    case SYS_fchmodat: case SYS_futimesat:
        return named(CHANGE_ATTRIBUTES, arg[0], arg[1], true);
    case SYS_fchownat:
        return named(CHANGE_ATTRIBUTES, arg[0], arg[1], !(arg[4] & AT_SYMLINK_NOFOLLOW));
    case SYS_utimensat:
        return named(CHANGE_ATTRIBUTES, arg[0], arg[1], !(arg[3] & AT_SYMLINK_NOFOLLOW));
    default:
        return 0;
    }
}
