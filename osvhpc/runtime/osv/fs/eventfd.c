/* OSv's eventfd cannot be waited for together with a rank's other descriptors, and the host's would
 * cost a round trip whenever one thread wakes another. So the runtime keeps the counter. */
#include <sys/eventfd.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

struct counter_request {
    struct file *file;
    uint64_t amount;
    bool out;
};

static long can_transfer(struct task *task, void *state)
{
    const struct counter_request *request = state;
    (void)task;
    return request->out ? request->amount < UINT64_MAX - request->file->counter : request->file->counter > 0;
}

long eventfd_transfer(struct task *task, struct file *file, void *data, size_t size, bool out)
{
    struct counter_request request = {file, 0, out};
    if (size < sizeof request.amount)
        return -EINVAL;
    bool in_rank = region_at(task->rank, (uint64_t)data); /* readv and writev have a copy */
    if (out && in_rank && !rank_owns(task->rank, (uint64_t)data, sizeof request.amount, PROT_READ))
        return -EFAULT;
    if (out && (memcpy(&request.amount, data, sizeof request.amount), request.amount == UINT64_MAX))
        return -EINVAL;
    long ready = poll_until(task, can_transfer, &request, file->flags & O_NONBLOCK ? 0 : NEVER);
    if (ready <= 0)
        return ready ? -ERESTART_IF_ASKED : -EAGAIN;
    if (!out)
        request.amount = file->semaphore ? 1 : file->counter;
    file->counter += out ? request.amount : -request.amount;
    connection_wake_pollers(task->rank->connection);
    if (!out && in_rank && !rank_owns(task->rank, (uint64_t)data, sizeof request.amount, PROT_WRITE))
        return -EFAULT;
    if (!out)
        memcpy(data, &request.amount, sizeof request.amount);
    return sizeof request.amount;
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
