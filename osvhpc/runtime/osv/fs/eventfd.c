/* A rank's threads wake each other through eventfd, so it is kept in the guest. */
#include <sys/eventfd.h>

#include "fs/file.h"
#include "host/connection.h"

struct wish {
    struct file *file;
    uint64_t amount;
    bool out;
};

static long possible(struct task *task, void *state)
{
    const struct wish *wish = state;
    (void)task;
    return wish->out ? wish->amount < UINT64_MAX - wish->file->counter : wish->file->counter > 0;
}

long eventfd_transfer(struct task *task, struct file *file, void *data, size_t size, bool out)
{
    struct wish wish = {file, 0, out};
    if (size < sizeof wish.amount)
        return -EINVAL;
    if (out && (memcpy(&wish.amount, data, sizeof wish.amount), wish.amount == UINT64_MAX))
        return -EINVAL;
    long ready = poll_until(task, possible, &wish, file->flags & O_NONBLOCK ? 0 : NEVER);
    if (ready <= 0)
        return ready ? -ERESTART_IF_ASKED : -EAGAIN;
    if (!out) {
        wish.amount = file->semaphore ? 1 : file->counter;
        memcpy(data, &wish.amount, sizeof wish.amount);
    }
    file->counter += out ? wish.amount : -wish.amount;
    connection_wake_pollers(task->rank->connection);
    return sizeof wish.amount;
}

long syscall_eventfd2(struct task *task, const uint64_t *arg)
{
    if ((int)arg[1] & ~(EFD_NONBLOCK | EFD_SEMAPHORE | EFD_CLOEXEC))
        return -EINVAL;
    struct file *file = file_create(FILE_EVENTFD, O_RDWR | (arg[1] & EFD_NONBLOCK));
    file->counter = (unsigned)arg[0];
    file->semaphore = arg[1] & EFD_SEMAPHORE;
    return descriptor_add(task, file, 0, arg[1] & EFD_CLOEXEC);
}
