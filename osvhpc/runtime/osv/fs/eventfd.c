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

/* Other processes may have the counter too. */
static long try_transfer(struct task *task, void *state)
{
    struct counter_request *request = state;
    struct file *file = request->file;
    uint64_t old = file->counter->value;
    (void)task;
    do {
        if (request->out ? request->amount >= UINT64_MAX - old : !old)
            return 0;
        if (!request->out)
            request->amount = file->semaphore ? 1 : old;
    } while (!atomic_compare_exchange_weak(&file->counter->value, &old,
                                           request->out ? old + request->amount : old - request->amount));
    return 1;
}

long eventfd_transfer(struct task *task, struct file *file, void *data, size_t size, bool out)
{
    struct counter_request request = {file, 0, out};
    if (size < sizeof request.amount)
        return -EINVAL;
    bool in_rank = is_rank_address(data); /* readv and writev have a copy */
    if (out && !in_rank)
        memcpy(&request.amount, data, sizeof request.amount);
    else if (out && copy_in(task, &request.amount, (uint64_t)data, sizeof request.amount))
        return -EFAULT;
    if (request.amount == UINT64_MAX)
        return -EINVAL;
    long ready = poll_until(task, try_transfer, &request, file->flags & O_NONBLOCK ? 0 : NEVER);
    if (ready <= 0)
        return ready ? -ERESTART_IF_ASKED : -EAGAIN;
    out ? file->counter->writes++ : file->counter->reads++;
    if (file->counter->references > 1)
        processes_wake_pollers();
    else
        connection_wake_pollers(task->rank->connection);
    if (!out && !in_rank)
        memcpy(data, &request.amount, sizeof request.amount);
    else if (!out && copy_out(task, (uint64_t)data, &request.amount, sizeof request.amount))
        return -EFAULT;
    return sizeof request.amount;
}

long syscall_eventfd2(struct task *task, const uint64_t *arg)
{
    if ((int)arg[1] & ~(EFD_NONBLOCK | EFD_SEMAPHORE | EFD_CLOEXEC))
        return -EINVAL;
    struct file *file = file_create(FILE_EVENTFD, O_RDWR | (arg[1] & EFD_NONBLOCK));
    file->counter = allocate(sizeof *file->counter);
    *file->counter = (struct counter){1, (unsigned)arg[0], 0, 0};
    file->semaphore = arg[1] & EFD_SEMAPHORE;
    return descriptor_add(task, file, 0, arg[1] & EFD_CLOEXEC);
}

long syscall_eventfd(struct task *task, const uint64_t *arg)
{
    return syscall_eventfd2(task, (uint64_t[]){arg[0], 0});
}
