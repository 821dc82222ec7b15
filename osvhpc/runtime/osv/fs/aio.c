/* Linux's asynchronous I/O, which OSv lacks. Each request is carried out as it is submitted, which
 * is what Linux does too unless the file was opened with O_DIRECT. */
#include <linux/aio_abi.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

#define MOST_EVENTS 65536 /* Linux's default for a whole machine */
#define FSYNC_COMMAND(request) ((request)->aio_lio_opcode == IOCB_CMD_FSYNC || (request)->aio_lio_opcode == IOCB_CMD_FDSYNC)

struct aio_context {
    struct aio_context *next;
    uint64_t id; /* the address of a page of zeros: libaio looks there for a ring, and finds none */
    unsigned capacity;
    struct buffer events;
};

static struct aio_context **find(struct rank *rank, uint64_t id)
{
    struct aio_context **slot = &rank->aio_contexts;
    while (*slot && (*slot)->id != id)
        slot = &(*slot)->next;
    return slot;
}

static void discard(struct aio_context **slot)
{
    struct aio_context *context = *slot;
    *slot = context->next;
    buffer_free(&context->events);
    free(context);
}

void aio_forget(struct rank *rank)
{
    while (rank->aio_contexts)
        discard(&rank->aio_contexts);
}

long syscall_io_setup(struct task *task, const uint64_t *arg)
{
    uint64_t old;
    if (copy_in(task, &old, arg[1], sizeof old) || copy_out(task, arg[1], &old, sizeof old))
        return -EFAULT;
    if (old || (int)arg[0] <= 0)
        return -EINVAL;
    long id = (unsigned)arg[0] > MOST_EVENTS ? -EAGAIN : memory_map(task, 0, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, NULL, 0);
    if (id < 0)
        return id;
    struct aio_context *context = allocate(sizeof *context);
    *context = (struct aio_context){.next = task->rank->aio_contexts, .id = id, .capacity = GREATER(2 * (unsigned)arg[0], 127)};
    task->rank->aio_contexts = context;
    return copy_out(task, arg[1], &id, sizeof id);
}

long syscall_io_destroy(struct task *task, const uint64_t *arg)
{
    struct aio_context **slot = find(task->rank, arg[0]);
    if (!*slot)
        return -EINVAL;
    discard(slot);
    region_remove(task, arg[0], arg[0] + PAGE);
    connection_wake_pollers(task->rank->connection);
    return 0;
}

static long check(struct task *task, const struct iocb *request)
{
    struct file *file = file_peek(task->rank, request->aio_fildes), *told = file_peek(task->rank, request->aio_resfd);
    int command = request->aio_lio_opcode;
    bool writes = command == IOCB_CMD_PWRITE || command == IOCB_CMD_PWRITEV;
    bool reads = command == IOCB_CMD_PREAD || command == IOCB_CMD_PREADV;
    if (!file || (request->aio_flags & IOCB_FLAG_RESFD && !told))
        return -EBADF;
    if (request->aio_reserved2 || (long)request->aio_nbytes < 0 ||
        (request->aio_flags & IOCB_FLAG_RESFD && told->kind != FILE_EVENTFD))
        return -EINVAL;
    if ((reads || writes) && (file->flags & O_ACCMODE) == (reads ? O_WRONLY : O_RDONLY))
        return -EBADF;
    if (file_can_wait(file) && (reads || writes || command == IOCB_CMD_POLL))
        return rank_refuse(task->rank, "io_submit on a pipe, socket or device");
    return (reads || writes) && request->aio_offset >= 0 ? 0 : FSYNC_COMMAND(request) ? 0 : -EINVAL;
}

static long submit(struct task *task, uint64_t id, uint64_t address)
{
    static const int calls[] = {[IOCB_CMD_PREAD] = SYS_pread64, [IOCB_CMD_PWRITE] = SYS_pwrite64, [IOCB_CMD_FSYNC] = SYS_fsync,
                                [IOCB_CMD_FDSYNC] = SYS_fdatasync, [IOCB_CMD_PREADV] = SYS_preadv2, [IOCB_CMD_PWRITEV] = SYS_pwritev2};
    struct iocb request;
    struct aio_context *context = *find(task->rank, id);
    if (!context || context->events.size / sizeof(struct io_event) >= context->capacity)
        return context ? -EAGAIN : -EINVAL;
    long error = copy_in(task, &request, address, sizeof request) ?: check(task, &request);
    if (error || request.aio_rw_flags)
        return error ?: -EOPNOTSUPP;
    struct io_event event = {.data = request.aio_data, .obj = address};
    event.res = syscall_serve(task, calls[request.aio_lio_opcode],
                              (uint64_t[6]){request.aio_fildes, request.aio_buf, request.aio_nbytes, request.aio_offset});
    if ((context = *find(task->rank, id)))
        buffer_add(&context->events, &event, sizeof event);
    struct file *told = request.aio_flags & IOCB_FLAG_RESFD ? file_get(task, request.aio_resfd) : NULL;
    if (told && told->kind == FILE_EVENTFD)
        eventfd_transfer(task, told, &(uint64_t){1}, sizeof(uint64_t), true);
    connection_wake_pollers(task->rank->connection);
    task_release(task);
    return 0;
}

long syscall_io_submit(struct task *task, const uint64_t *arg)
{
    long done = 0, error = (long)arg[1] < 0 || !*find(task->rank, arg[0]) ? -EINVAL : 0;
    for (uint64_t address; !error && done < (long)arg[1]; done += !error)
        error = copy_in(task, &address, arg[2] + done * sizeof address, sizeof address) ?: submit(task, arg[0], address);
    return done ?: error;
}

/* No request is ever under way. */
long syscall_io_cancel(struct task *task, const uint64_t *arg)
{
    struct iocb request;
    return copy_in(task, &request, arg[1], sizeof request) ?: -EINVAL;
}

static long has_enough(struct task *task, void *state)
{
    const uint64_t *arg = state;
    struct aio_context *context = *find(task->rank, arg[0]);
    return !context || context->events.size / sizeof(struct io_event) >= arg[1];
}

long syscall_io_getevents(struct task *task, const uint64_t *arg)
{
    int64_t deadline;
    if (!*find(task->rank, arg[0]) || (long)arg[1] < 0 || (long)arg[1] > (long)arg[2])
        return -EINVAL;
    long waited = clock_deadline(task, arg[4], CLOCK_MONOTONIC, false, &deadline) ?: poll_until(task, has_enough, (void *)arg, deadline);
    struct aio_context *context = *find(task->rank, arg[0]);
    size_t count = context ? LESSER(context->events.size / sizeof(struct io_event), arg[2]) : 0;
    if (!count || waited == -EFAULT || waited == -EINVAL)
        return context ? LESSER(waited, 0) : -EINVAL;
    struct buffer taken = {0}; /* copying may sleep */
    buffer_add(&taken, context->events.data, count * sizeof(struct io_event));
    buffer_drop(&context->events, taken.size);
    long error = copy_out(task, arg[3], taken.data, taken.size);
    buffer_free(&taken);
    return error ?: (long)count;
}
