/* OSv has no descriptors for processes. These refer to those of the guest; any other is the host's. */
#include <poll.h>
#include <sys/ioctl.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"
#include "sys/process.h"

/* The first version of Linux's struct pidfd_info, which older headers lack. Later ones are longer. */
struct process_info {
    uint64_t mask, cgroup;
    uint32_t pid, leader, parent;
    struct { uint32_t uid, gid; } ids[4];
    int32_t status;
};

enum { HAS_PIDS = 1, HAS_IDS = 2, HAS_STATUS = 8 }; /* its mask */
#define GET_INFO _IOWR(0xff, 11, struct process_info)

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

static long get_info(struct task *task, struct file *file, unsigned code, uint64_t address)
{
    struct rank *process = file->object;
    struct process_info info = {0};
    uint64_t wanted;
    if ((code ^ GET_INFO) & ~IOCSIZE_MASK)
        return _IOC_TYPE(code) == _IOC_TYPE(GET_INFO) ? rank_refuse(task->rank, "ioctl %#x on a pidfd", code) : -ENOTTY;
    if (!address || _IOC_SIZE(code) < sizeof info)
        return -EINVAL;
    if (copy_in(task, &wanted, address, sizeof wanted))
        return -EFAULT;
    pthread_mutex_lock(&process_lock);
    if (process->reaped) {
        info = (struct process_info){.mask = wanted & HAS_STATUS, .status = process->status};
    } else {
        info = (struct process_info){.mask = HAS_PIDS | HAS_IDS, .pid = process->pid, .leader = process->pid,
                                     .parent = process->parent ? process->parent->pid : 0};
        for (size_t i = 0; i < COUNT(info.ids); i++)
            info.ids[i].uid = process->uid, info.ids[i].gid = process->gid;
    }
    pthread_mutex_unlock(&process_lock);
    return info.mask ? copy_out(task, address, &info, sizeof info) : -ESRCH;
}

static const struct file_operations operations = {.read = read_nothing, .events = events, .hold = hold, .release = release,
                                                  .ioctl = get_info};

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
        return pid_was_reaped(arg[0]) ? -ESRCH : open_on_host(task, arg);
    long fd = pidfd_add(task, process, arg[1]);
    rank_put(process);
    return fd;
}
