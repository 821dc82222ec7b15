/* On Linux, a call that changes or syncs a file also acts on its mappings. Here the host makes the
 * call, so mapped pages are written back before it, and read again after it. */
#include <sys/file.h>
#include <unistd.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

long syscall_fsync(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    if (file)
        filemap_flush(task->rank, &file->status, 0, TO_THE_END, false);
    return forward(task, SYS_fsync, arg);
}

SAME_SYSCALL(fdatasync, fsync);

long syscall_sync_file_range(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    if (file)
        filemap_flush(task->rank, &file->status, arg[1], arg[2] ?: TO_THE_END, false);
    return forward(task, SYS_sync_file_range, arg);
}

long syscall_sync(struct task *task, const uint64_t *arg)
{
    filemap_flush_all(task->rank);
    return forward(task, task->syscall, arg);
}

SAME_SYSCALL(syncfs, sync);

static long truncate_by(struct task *task, int number, const uint64_t *arg, const struct stat *status)
{
    filemap_flush(task->rank, status, arg[1], arg[1] % PAGE ? 1 : 0, true);
    return forward(task, number, arg) ?: filemap_reload(task->rank, status, arg[1], TO_THE_END);
}

long syscall_ftruncate(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    return file ? truncate_by(task, SYS_ftruncate, arg, &file->status) : -EBADF;
}

long syscall_truncate(struct task *task, const uint64_t *arg)
{
    char path[PATH_MAX];
    struct stat status = {0};
    if (!copy_string(task, path, arg[0], sizeof path) && !path_for_host(task, path))
        HOST(task, SYS_stat, TEXT(path), OUTPUT(&status, sizeof status));
    if ((long)arg[1] >= 0 && is_running(&status))
        return HOST(task, SYS_access, TEXT(path), VALUE(W_OK)) ?: -ETXTBSY;
    return truncate_by(task, SYS_truncate, arg, &status);
}

long file_allocate(struct task *task, struct file *file, int mode, uint64_t offset, uint64_t size)
{
    uint64_t affected = mode & (FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE) ? TO_THE_END : size;
    filemap_flush(task->rank, &file->status, offset, affected, true);
    return HOST(task, SYS_fallocate, VALUE(file->host), VALUE(mode), VALUE(offset), VALUE(size))
               ?: filemap_reload(task->rank, &file->status, offset, affected);
}

long syscall_fallocate(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    return !file || file_reach_host(task, file) ? -EBADF : file_allocate(task, file, arg[1], arg[2], arg[3]);
}

/* Programs in different guests may guard a mapped file with locks. So, as on NFS, a rank's stores
 * reach the host before it gives up a lock, and it sees the others' once it has taken one. */
long syscall_flock(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    if (!file)
        return -EBADF;
    filemap_flush(task->rank, &file->status, 0, TO_THE_END, false);
    return forward(task, SYS_flock, arg)
               ?: arg[1] & LOCK_UN ? 0 : filemap_reload(task->rank, &file->status, 0, TO_THE_END);
}

/* Locks are the host's, held by the rank proxy, so they work against every other process. */
long file_lock(struct task *task, struct file *file, int command, uint64_t address)
{
    struct flock lock;
    if (copy_in(task, &lock, address, sizeof lock))
        return -EFAULT;
    bool only_asks = command == F_GETLK || command == F_OFD_GETLK;
    bool is_plain = lock.l_whence == SEEK_SET && lock.l_len >= 0;
    uint64_t start = is_plain ? lock.l_start : 0, size = is_plain && lock.l_len ? (uint64_t)lock.l_len : TO_THE_END;
    file->locked = task->rank->has_locked = true;
    if (!only_asks)
        filemap_flush(task->rank, &file->status, start, size, false);
    long error = host_call(task, &(struct host_call){
        .number = SYS_fcntl, .flags = command == F_SETLKW || command == F_OFD_SETLKW ? CALL_BLOCKS : 0,
        .arg = {VALUE(file->host), VALUE(command), {0, &lock, &lock, sizeof lock, sizeof lock, false}}});
    if (error || only_asks)
        return error ?: copy_out(task, address, &lock, sizeof lock);
    return lock.l_type == F_UNLCK ? 0 : filemap_reload(task->rank, &file->status, start, size);
}
