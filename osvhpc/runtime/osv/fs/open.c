/* OSv cannot reach the host's files, so the rank proxy opens them. Where the guest's disk has a copy
 * of a file, the calls that describe it are answered in the guest. */
#include <unistd.h>

#include "fs/local/local.h"
#include "mm/mm.h"

long file_open(struct task *task, int host_folder, const char *path, int flags, int mode,
               struct file **file)
{
    struct stat status;
    bool as_loader = (flags & ~O_CLOEXEC) == O_RDONLY;
    const struct stat *cached = as_loader ? stat_cache_status(task->rank, path) : NULL;
    const struct image_file *copy = cached ? image_find(cached) : NULL;
    if (copy) {
        (*file = file_from_host(NOT_OPENED, flags, cached))->image = copy;
        return 0;
    }
    if (as_loader && stat_cache_absent(task->rank, path))
        return -ENOENT;
    if (flags & O_TRUNC && !(flags & O_PATH) && may_be_running(path) &&
        !HOST(task, SYS_newfstatat, VALUE(host_folder), TEXT(path), OUTPUT(&status, sizeof status)) && is_running(&status))
        return HOST(task, SYS_faccessat, VALUE(host_folder), TEXT(path), VALUE(W_OK)) ?: -ETXTBSY;
    long host = host_call(task, &(struct host_call){
        .number = SYS_openat, .opened = &status,
        .arg = {VALUE(host_folder), TEXT(path), VALUE(flags), VALUE(mode)}});
    if (host < 0)
        return host;
    *file = file_from_host(host, flags, &status);
    if (S_ISREG(status.st_mode) && !(flags & (O_ACCMODE | O_PATH)))
        (*file)->image = is_local(host) ? local_image(local_find(host), &status) : image_find(&status);
    if (S_ISREG(status.st_mode) && flags & O_ACCMODE && !(flags & O_PATH) && !is_local(host)) {
        if (is_running(&status)) {
            file_drop(task, *file);
            *file = NULL;
            return -ETXTBSY;
        }
        writer_add(task->rank, *file);
    }
    if (flags & O_TRUNC)
        filemap_reload(task->rank, &status, 0, TO_THE_END);
    return 0;
}

void file_read_line(struct task *task, const char *path, char *to, size_t size)
{
    struct file *file;
    memset(to, 0, size);
    if (file_open(task, AT_FDCWD, path, O_RDONLY, 0, &file))
        return;
    file_read_at(task, file, to, size - 1, 0);
    file_drop(task, file);
    to[strcspn(to, "\n")] = 0;
}

static long open_content(struct task *task, const struct buffer *content, struct file **file)
{
    struct stat status;
    long host = host_call(task, &(struct host_call){
        .number = SYS_memfd_create, .opened = &status, .arg = {TEXT("proc")}});
    if (host < 0)
        return host;
    *file = file_from_host(host, O_RDONLY, &status);
    for (size_t done = 0, size; done < content->size; done += size) {
        size = LESSER(content->size - done, WIRE_MAX_DATA);
        HOST(task, SYS_pwrite64, VALUE(host), INPUT(content->data + done, size), VALUE(size), VALUE(done));
    }
    return 0;
}

long syscall_openat(struct task *task, const uint64_t *arg)
{
    char path[PATH_MAX];
    struct buffer content = {0};
    struct file *file, *folder = file_get(task, arg[0]);
    int host_folder = (int)arg[0] == AT_FDCWD ? AT_FDCWD : folder ? folder->host : -1;
    long error = copy_string(task, path, arg[1], sizeof path);
    if (error)
        return error;
    if (proc_content(task, path, &content)) {
        error = arg[2] & O_ACCMODE ? proc_open_to_write(task, path, arg[2], &file) : open_content(task, &content, &file);
        if (!error)
            proc_note_file(task, path, file);
    } else {
        char *asked = after(path, "/proc/") || after(path, "/dev/fd") ? duplicate(path) : NULL;
        error = path_for_host(task, path) ?: file_open(task, host_folder, path, arg[2], arg[3], &file);
        if (!error && asked)
            proc_note_file(task, asked, file);
        task->just_opened = error ? NULL : file;
        free(asked);
    }
    buffer_free(&content);
    return error ?: descriptor_add(task, file, 0, arg[2] & O_CLOEXEC);
}

long syscall_open(struct task *task, const uint64_t *arg)
{
    return syscall_openat(task, (uint64_t[]){AT_FDCWD, arg[0], arg[1], arg[2]});
}

long syscall_creat(struct task *task, const uint64_t *arg)
{
    return syscall_openat(task, (uint64_t[]){AT_FDCWD, arg[0], O_CREAT | O_WRONLY | O_TRUNC, arg[1]});
}

long syscall_fstat(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    if (file && (file->image || file->kind != FILE_HOST || file == task->just_opened))
        return copy_out(task, arg[1], &file->status, sizeof file->status);
    return forward(task, SYS_fstat, arg);
}

long syscall_newfstatat(struct task *task, const uint64_t *arg)
{
    char path[PATH_MAX];
    const struct stat *cached;
    bool is_text = !copy_string(task, path, arg[1], sizeof path);
    if (arg[3] & AT_EMPTY_PATH && (int)arg[0] >= 0 && is_text && !*path)
        return syscall_fstat(task, (uint64_t[6]){arg[0], arg[2]});
    if (is_text && !(int)arg[3] && (cached = stat_cache_status(task->rank, path)))
        return copy_out(task, arg[2], cached, sizeof *cached);
    return forward(task, SYS_newfstatat, arg);
}

long syscall_lseek(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    if (file && (int)arg[2] >= SEEK_DATA) /* stores may have filled holes */
        filemap_flush(task->rank, &file->status, arg[1], TO_THE_END, false);
    if (!file || (!file->image && !file->lists_pid))
        return forward(task, SYS_lseek, arg);
    int whence = arg[2];
    off_t size = file->status.st_size, offset = arg[1];
    if (whence >= SEEK_DATA && offset >= size)
        return -ENXIO;
    offset = whence == SEEK_HOLE ? size : whence == SEEK_END ? size + offset
             : whence == SEEK_CUR ? file->image_offset + offset : offset;
    return offset < 0 || whence > SEEK_HOLE ? -EINVAL : (file->image_offset = offset);
}

long syscall_getdents64(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    return file && file->lists_pid ? proc_list(task, file, arg[1], (unsigned)arg[2]) : forward(task, SYS_getdents64, arg);
}

long syscall_readlinkat(struct task *task, const uint64_t *arg)
{
    char path[PATH_MAX];
    const char *own = copy_string(task, path, arg[1], sizeof path) ? NULL : path_under_proc(task->rank, path);
    if (!own || strcmp(own, "exe"))
        return forward(task, SYS_readlinkat, arg);
    size_t size = LESSER(strlen(task->rank->program), (unsigned)arg[3]);
    return copy_out(task, arg[2], task->rank->program, size) ?: (long)size;
}

long syscall_readlink(struct task *task, const uint64_t *arg)
{
    return syscall_readlinkat(task, (uint64_t[6]){AT_FDCWD, arg[0], arg[1], arg[2]});
}
