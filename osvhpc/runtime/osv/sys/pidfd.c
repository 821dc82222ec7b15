/* OSv has no descriptors for processes. These refer to those of the guest; any other is the host's. */
#include <poll.h>

#include "fs/file.h"
#include "host/connection.h"
#include "sys/process.h"

static long read_nothing(struct task *task, struct file *file, struct buffer *to, size_t size)
{
    (void)task, (void)file, (void)to, (void)size;
    return -EINVAL;
}

static short events(struct task *task, struct file *file)
{
    struct rank *process = file->object;
    (void)task;
    pthread_mutex_lock(&process_lock);
    bool has_ended = process->zombie && (!process->parent || process->has_news);
    pthread_mutex_unlock(&process_lock);
    return has_ended ? POLLIN | POLLRDNORM : 0;
}

static void hold(struct file *file)
{
    rank_hold(file->object);
}

static void release(struct rank *rank, struct file *file)
{
    (void)rank;
    rank_put(file->object);
}

static const struct file_operations operations = {.read = read_nothing, .events = events, .hold = hold, .release = release};

struct rank *pidfd_process(struct task *task, int fd)
{
    struct file *file = file_get(task, fd);
    return file && file->operations == &operations ? file->object : NULL;
}

long pidfd_add(struct task *task, struct rank *process, int flags)
{
    process->has_pidfd = true;
    return descriptor_add(task, file_for_object(&operations, rank_hold(process), O_RDWR | flags), 0, true);
}

static long open_on_host(struct task *task, const uint64_t *arg)
{
    long fd = connection_has_proxy(task->rank->connection) ? forward(task, SYS_pidfd_open, arg) : -ESRCH;
    if (fd >= 0)
        task->rank->descriptors[fd].close_on_exec = true;
    return fd;
}

long syscall_pidfd_open(struct task *task, const uint64_t *arg)
{
    if ((int)arg[0] <= 0 || (unsigned)arg[1] & ~O_NONBLOCK)
        return -EINVAL;
    struct rank *process = rank_find(arg[0]);
    if (!process)
        return open_on_host(task, arg);
    long fd = pidfd_add(task, process, arg[1]);
    rank_put(process);
    return fd;
}
