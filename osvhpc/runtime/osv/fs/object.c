/* Descriptors that OSv has no kind for, and that the host's kernel could not serve either, since
 * their state is the guest's: signalfd, POSIX message queues and the like. */
#include "fs/file.h"
#include "mm/mm.h"

struct file *file_for_object(const struct file_operations *operations, void *object, int flags)
{
    struct file *file = file_create(FILE_OBJECT, flags);
    file->operations = operations;
    file->object = object;
    file->status = (struct stat){.st_mode = 0600, .st_nlink = 1, .st_blksize = PAGE};
    return file;
}

long object_read(struct task *task, struct file *file, char *to, size_t size, bool in_rank)
{
    struct buffer data = {0};
    long error = file->operations->read(task, file, &data, size), got = data.size;
    if (got && in_rank)
        error = copy_out(task, (uint64_t)to, data.data, got);
    else if (got)
        memcpy(to, data.data, got);
    buffer_free(&data);
    return error ?: got;
}

long object_write(struct task *task, struct file *file, const char *from, size_t size)
{
    char data[PAGE];
    size_t taken = LESSER(size, sizeof data);
    if (!file->operations->write)
        return -EINVAL;
    if (!is_rank_address(from))
        memcpy(data, from, taken);
    else if (copy_in(task, data, (uint64_t)from, taken))
        return -EFAULT;
    return file->operations->write(task, file, data, taken) ?: (long)size;
}
