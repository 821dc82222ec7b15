/* On Linux one kernel has all of a process's files and sockets. A rank in an image, or on a job
 * network, has some on the host and some in OSv. This sends each call to the side that has its
 * descriptor or path. */
#include "fs/local/local.h"

#include "mm/mm.h"

static const struct local_call *const tables[] = {local_stream_calls, local_file_calls,
                                                  local_process_calls};

/* Which arguments are descriptors and which are paths, as bit sets. */
static void subjects(int number, unsigned *descriptors, unsigned *paths)
{
    *descriptors = *paths = 0;
    switch (number) {
    case SYS_openat:
        *paths = 2;
        /* fall through */
    case SYS_read: case SYS_write: case SYS_pread64: case SYS_pwrite64: case SYS_sendto:
    case SYS_recvfrom: case SYS_fcntl: case SYS_ioctl: case CALL_CLOSE: case CALL_LOAD:
    case CALL_STORE: case SYS_fallocate:
        *descriptors = 1;
        break;
    default:
        forward_subjects(number, descriptors, paths);
    }
}

static long dispatch(struct local_args *args)
{
    if (args->file && args->file->kind == LOCAL_NETLINK)
        return netlink_serve(args);
    for (size_t i = 0; i < COUNT(tables); i++)
        for (const struct local_call *call = tables[i]; call->serve; call++)
            if (call->number == args->number)
                return call->serve(args);
    if (args->number >= SYS_setxattr && args->number <= SYS_fremovexattr)
        return -EOPNOTSUPP;
    return rank_refuse(args->task->rank, "%s inside an image", syscall_name(args->number) ?: "a call of osvhpc's");
}

/* OSv must not fault on a rank's memory, so it gets copies. */
static long perform(struct local_args *args, const struct host_call *call)
{
    void *copies[6] = {0};
    long result = 0;
    for (int i = 0; i < 6; i++) {
        const struct host_argument *arg = &call->arg[i];
        size_t size = GREATER(arg->input_size, arg->output_size);
        args->arg[i] = size ? (uint64_t)(arg->output_size ? arg->output : arg->input) : arg->value;
        if (size && arg->in_rank) {
            args->arg[i] = (uint64_t)(copies[i] = resize(NULL, size));
            result = result ?: copy_in(args->task, copies[i], (uint64_t)arg->input, arg->input_size);
        }
    }
    result = result ?: dispatch(args);
    for (int i = 0; i < 6; i++) {
        size_t size = call->arg[i].output_size;
        if (call->trimmed == i + 1)
            size = LESSER(size, (size_t)result);
        if (copies[i] && result >= 0 && copy_out(args->task, (uint64_t)call->arg[i].output, copies[i], size))
            result = -EFAULT;
        free(copies[i]);
    }
    if (result >= 0 && call->opened)
        local_status(local_find(result), call->opened);
    return result;
}

long local_perform(struct task *task, const struct host_call *call)
{
    unsigned descriptors, paths;
    subjects(call->number, &descriptors, &paths);
    struct local_args args = {.task = task, .number = call->number, .blocks = call->flags & CALL_BLOCKS};
    args.more = args.arg + 1;
    if (descriptors && !(args.file = local_find(call->arg[0].value)))
        return -EBADF;
    return call->number == CALL_CLOSE ? local_close(call->arg[0].value) : perform(&args, call);
}

/* The guest needs the working folder and the umask too, so it notes what the host is told. */
static long on_host(struct task *task, const struct host_call *call)
{
    struct view *view = task->rank->view;
    long result = connection_call(task, call);
    if (call->number == SYS_umask)
        view->umask = call->arg[0].value & 0777;
    if (!result && (call->number == SYS_chdir || call->number == SYS_fchdir)) {
        view->cwd_is_local = false;
        connection_call(task, &(struct host_call){.number = SYS_getcwd, .trimmed = 1,
                                            .arg = {OUTPUT(view->cwd, PATH_MAX), VALUE(PATH_MAX)}});
    }
    return result;
}

static long route_paths(struct task *task, const struct host_call *call, unsigned descriptors,
                        unsigned paths)
{
    char full[2][PATH_MAX];
    struct host_call changed = *call;
    struct local_args args = {.task = task, .number = call->number};
    int count = 0, in_guest = 0;
    for (int i = 0; i < 6; i++) {
        if (!(paths >> i & 1))
            continue;
        bool has_folder = descriptors << 1 >> i & 1;
        int folder = has_folder ? (int)call->arg[i - 1].value : AT_FDCWD;
        long side = local_locate(task->rank, folder, call->arg[i].input, full[count]);
        if (side < 0)
            return side;
        if (!side && *full[count])
            changed.arg[i] = (struct host_argument)TEXT(full[count]);
        args.more = args.more ?: args.arg + i + 1;
        args.path[count] = full[count];
        in_guest += side;
        count++;
    }
    return !in_guest ? on_host(task, &changed) : in_guest < count ? -EXDEV : perform(&args, call);
}

long local_route(struct task *task, const struct host_call *call)
{
    struct view *view = task->rank->view;
    unsigned descriptors, paths;
    subjects(call->number, &descriptors, &paths);
    if (paths && view->image_folders)
        return route_paths(task, call, descriptors, paths);
    if (view->no_proxy || (descriptors & 1 && is_local(call->arg[0].value)) ||
        (call->number == SYS_getcwd && view->cwd_is_local))
        return local_perform(task, call);
    return on_host(task, call);
}
