/* OSv has one descriptor table for the guest. Here each rank has its own. */
#include <sys/ioctl.h>

#include "fs/local/local.h"
#include "mm/mm.h"

#define MAX_DESCRIPTORS (1 << 20)
#define FEW_DESCRIPTORS 128
#define CHANGEABLE_FLAGS (O_APPEND | O_NONBLOCK)
#define IS_DUPLICATE 1027 /* F_DUPFD_QUERY, which older headers lack */
#define WAS_CREATED 1028  /* F_CREATED_QUERY */
#define CLOSE_RANGE_ALONE 2 /* CLOSE_RANGE_UNSHARE */
#define CLOSE_RANGE_ON_EXEC 4

struct file *file_create(enum file_kind kind, int flags)
{
    struct file *file = allocate(sizeof *file);
    *file = (struct file){.kind = kind, .references = 1, .host = -1,
                          .flags = flags & (O_ACCMODE | O_PATH | CHANGEABLE_FLAGS)};
    return file;
}

struct file *file_from_host(int host, int flags, const struct stat *status)
{
    struct file *file = file_create(FILE_HOST, flags);
    file->host = host;
    file->status = *status;
    return file;
}

bool file_can_wait(const struct file *file)
{
    mode_t mode = file->status.st_mode;
    return !S_ISREG(mode) && !S_ISDIR(mode) && !S_ISBLK(mode);
}

bool file_blocks(const struct file *file)
{
    return file_can_wait(file) && !(file->flags & O_NONBLOCK);
}

struct file *file_peek(struct rank *rank, int fd)
{
    return (unsigned)fd < rank->descriptor_count ? rank->descriptors[fd].file : NULL;
}

struct file *file_get(struct task *task, int fd)
{
    struct file *file = file_peek(task->rank, fd);
    if (file) {
        file->references++;
        task->held_files[task->held_count++] = file;
    }
    return file;
}

long file_drop(struct task *task, struct file *file)
{
    if (!file || --file->references)
        return 0;
    epoll_forget(task->rank, file);
    if (file->writer)
        writer_remove(file->writer);
    if (file->counter && !--file->counter->references)
        free(file->counter);
    if (file->kind == FILE_OBJECT && file->operations->release)
        file->operations->release(task->rank, file);
    struct host_call call = {.number = CALL_CLOSE, .arg = {VALUE(file->host)}};
    bool on_host = file->kind == FILE_HOST && file->host != NOT_OPENED && !task->rank->finished;
    /* Others can tell when a written or locked file closes, and NFS reports errors then. */
    bool matters = file_can_wait(file) || (file->flags & O_ACCMODE) != O_RDONLY || file->locked;
    buffer_free(&file->options);
    free(file);
    if (is_local(call.arg[0].value))
        return local_close(call.arg[0].value);
    if (on_host && !matters)
        host_tell(task->rank->connection, &call);
    return on_host && matters ? host_call(task, &call) : 0;
}

void descriptor_set(struct rank *rank, unsigned fd, struct file *file, bool close_on_exec)
{
    if (fd >= rank->descriptor_count) {
        unsigned count = fd + 64;
        rank->descriptors = resize(rank->descriptors, count * sizeof *rank->descriptors);
        while (rank->descriptor_count < count)
            rank->descriptors[rank->descriptor_count++] = (struct descriptor){0};
    }
    rank->descriptors[fd] = (struct descriptor){file, close_on_exec};
}

/* It may sleep. The host is asked for the limit only by a process that has many descriptors. */
static bool is_within_limit(struct task *task, unsigned fd)
{
    rlim_t limit = fd < FEW_DESCRIPTORS ? limit_if_known(task->rank, RLIMIT_NOFILE) : limit_of(task, RLIMIT_NOFILE);
    return fd < MAX_DESCRIPTORS && fd < limit;
}

long descriptor_add(struct task *task, struct file *file, unsigned lowest, bool close_on_exec)
{
    bool fits;
    do {
        while (file_peek(task->rank, lowest))
            lowest++;
    } while ((fits = is_within_limit(task, lowest)) && file_peek(task->rank, lowest));
    if (!fits) {
        file_drop(task, file);
        return -EMFILE;
    }
    descriptor_set(task->rank, lowest, file, close_on_exec);
    return lowest;
}

/* An open file through which the process has locked the file that CLOSED is for, or NULL. */
static struct file *lock_holder(struct rank *rank, struct file *closed)
{
    if (closed->locked || !rank->has_locked || closed->kind != FILE_HOST || closed->flags & O_PATH)
        return closed->locked ? closed : NULL;
    for (unsigned fd = 0; fd < rank->descriptor_count; fd++) {
        struct file *file = file_peek(rank, fd);
        if (file && file->locked && file->status.st_ino == closed->status.st_ino &&
            file->status.st_dev == closed->status.st_dev)
            return file;
    }
    return NULL;
}

static long replace(struct task *task, int fd, struct file *file, bool close_on_exec)
{
    struct file *old = file_peek(task->rank, fd);
    descriptor_set(task->rank, fd, file, close_on_exec);
    struct file *holder = old && !task->rank->finished ? lock_holder(task->rank, old) : NULL;
    if (holder) {
        bool stays_open = holder != old || old->references > 1;
        holder->references++;
        filemap_flush(task->rank, &holder->status, 0, TO_THE_END, false);
        /* Closing any descriptor of a file gives up the process's POSIX locks on it, even if a
         * mapping or a duplicate keeps the file open. */
        if (stays_open && holder->kind == FILE_HOST && !is_local(holder->host))
            HOST(task, CALL_FLUSH, VALUE(holder->host));
        file_drop(task, holder);
    }
    return file_drop(task, old);
}

long syscall_close(struct task *task, const uint64_t *arg)
{
    return file_peek(task->rank, arg[0]) ? replace(task, arg[0], NULL, false) : -EBADF;
}

long syscall_close_range(struct task *task, const uint64_t *arg)
{
    if ((unsigned)arg[0] > (unsigned)arg[1] || (unsigned)arg[2] & ~(CLOSE_RANGE_ALONE | CLOSE_RANGE_ON_EXEC))
        return -EINVAL;
    if (arg[2] & CLOSE_RANGE_ALONE && task->rank->tasks->next)
        return rank_refuse(task->rank, "close_range with a table of one thread's own");
    for (unsigned fd = arg[0]; fd <= (unsigned)arg[1] && fd < task->rank->descriptor_count; fd++) {
        if (arg[2] & CLOSE_RANGE_ON_EXEC)
            task->rank->descriptors[fd].close_on_exec = true;
        else
            replace(task, fd, NULL, false);
    }
    return 0;
}

void descriptors_forget(struct task *task)
{
    syscall_close_range(task, (uint64_t[]){0, UINT_MAX, 0});
}

static long duplicate_from(struct task *task, int fd, unsigned lowest, bool close_on_exec)
{
    struct file *file = file_peek(task->rank, fd);
    if (!file)
        return -EBADF;
    file->references++;
    return descriptor_add(task, file, lowest, close_on_exec);
}

long syscall_dup(struct task *task, const uint64_t *arg)
{
    return duplicate_from(task, arg[0], 0, false);
}

long syscall_dup3(struct task *task, const uint64_t *arg)
{
    bool fits = is_within_limit(task, arg[1]);
    struct file *file = file_peek(task->rank, arg[0]);
    if ((int)arg[0] == (int)arg[1] || (int)arg[2] & ~O_CLOEXEC)
        return -EINVAL;
    if (!file || !fits)
        return -EBADF;
    file->references++;
    replace(task, arg[1], file, arg[2] & O_CLOEXEC);
    return (int)arg[1];
}

long syscall_dup2(struct task *task, const uint64_t *arg)
{
    if ((int)arg[0] == (int)arg[1])
        return file_peek(task->rank, arg[0]) ? (int)arg[1] : -EBADF;
    return syscall_dup3(task, (uint64_t[]){arg[0], arg[1], 0});
}

static long set_flags(struct task *task, struct file *file, int flags)
{
    long error = file->kind == FILE_HOST
                     ? HOST(task, SYS_fcntl, VALUE(file->host), VALUE(F_SETFL), VALUE(flags)) : 0;
    if (!error)
        file->flags = (file->flags & O_ACCMODE) | (flags & CHANGEABLE_FLAGS);
    return error;
}

long syscall_fcntl(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    int fd = arg[0], command = arg[1];
    struct f_owner_ex owner;
    if (!file || file_reach_host(task, file))
        return -EBADF;
    switch (command) {
    case F_DUPFD:
    case F_DUPFD_CLOEXEC:
        if (!is_within_limit(task, arg[2]))
            return -EINVAL;
        return duplicate_from(task, fd, arg[2], command == F_DUPFD_CLOEXEC);
    case IS_DUPLICATE:
        return file_peek(task->rank, arg[2]) ? file_peek(task->rank, arg[2]) == file : -EBADF;
    case F_GETFD:
        return task->rank->descriptors[fd].close_on_exec;
    case F_SETFD:
        task->rank->descriptors[fd].close_on_exec = arg[2] & FD_CLOEXEC;
        return 0;
    case F_SETFL:
        return set_flags(task, file, arg[2]);
    case F_GETLK: case F_SETLK: case F_SETLKW:
    case F_OFD_GETLK: case F_OFD_SETLK: case F_OFD_SETLKW:
        return file_lock(task, file, command, arg[2]);
    case F_GETOWN_EX:
        return HOST(task, SYS_fcntl, VALUE(file->host), VALUE(command), OUTPUT(&owner, sizeof owner))
                   ?: copy_out(task, arg[2], &owner, sizeof owner);
    case F_SETOWN_EX:
        if (copy_in(task, &owner, arg[2], sizeof owner))
            return -EFAULT;
        if (owner.type == F_OWNER_TID && owner.pid != task->rank->pid && task_find(task->rank, owner.pid))
            return rank_refuse(task->rank, "F_SETOWN_EX for a thread");
        return HOST(task, SYS_fcntl, VALUE(file->host), VALUE(command), INPUT(&owner, sizeof owner));
    case F_ADD_SEALS:
        return seals_add(task, file, arg[2]);
    case F_GETFL:
        if (file->kind != FILE_HOST)
            return file->flags;
        /* fall through */
    case F_GETOWN: case F_SETOWN: case F_GETSIG: case F_SETSIG: case F_GETLEASE: case F_SETLEASE:
    case F_GETPIPE_SZ: case F_SETPIPE_SZ: case F_GET_SEALS: case F_NOTIFY:
    case WAS_CREATED:
        return HOST(task, SYS_fcntl, VALUE(file->host), VALUE(command), VALUE(arg[2]));
    default:
        return -EINVAL;
    }
}

long descriptor_control(struct task *task, struct file *file, const uint64_t *arg)
{
    int on;
    if ((unsigned)arg[1] != FIONBIO) {
        task->rank->descriptors[(int)arg[0]].close_on_exec = (unsigned)arg[1] == FIOCLEX;
        return 0;
    }
    return copy_in(task, &on, arg[2], sizeof on)
               ?: set_flags(task, file, (file->flags & ~O_NONBLOCK) | (on ? O_NONBLOCK : 0));
}
