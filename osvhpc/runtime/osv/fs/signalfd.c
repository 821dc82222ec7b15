/* OSv has no signalfd. As on Linux, the descriptor holds only a mask: it gives the signals of
 * whichever thread reads it. */
#include <poll.h>
#include <sys/signalfd.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

struct signal_mask {
    atomic_int references;
    _Atomic uint64_t set;
};

static struct signalfd_siginfo describe(const siginfo_t *info)
{
    struct signalfd_siginfo to = {.ssi_signo = info->si_signo, .ssi_errno = info->si_errno,
                                  .ssi_code = info->si_code};
    bool from_kernel = info->si_code > SI_USER && info->si_code < SI_KERNEL;
    if (info->si_code == SI_TIMER) {
        to.ssi_tid = info->si_timerid;
        to.ssi_overrun = info->si_overrun;
    } else if (from_kernel && info->si_signo != SIGCHLD) {
        to.ssi_band = info->si_band;
        to.ssi_fd = info->si_fd;
    } else {
        to.ssi_pid = info->si_pid;
        to.ssi_uid = info->si_uid;
    }
    if (from_kernel && info->si_signo == SIGCHLD) {
        to.ssi_status = info->si_status;
        to.ssi_utime = info->si_utime;
        to.ssi_stime = info->si_stime;
    } else if (info->si_code < 0) {
        to.ssi_int = info->si_int;
        to.ssi_ptr = (uint64_t)info->si_ptr;
    }
    return to;
}

static long has_signal(struct task *task, void *state)
{
    struct signal_mask *mask = state;
    return !!(signal_pending(task) & mask->set);
}

static long read_signals(struct task *task, struct file *file, struct buffer *to, size_t size)
{
    struct signal_mask *mask = file->object;
    siginfo_t info;
    if (size < sizeof(struct signalfd_siginfo))
        return -EINVAL;
    long ready = poll_until(task, has_signal, mask, file->flags & O_NONBLOCK ? 0 : NEVER);
    if (ready <= 0)
        return ready ? -ERESTART_IF_ASKED : -EAGAIN;
    while (size - to->size >= sizeof(struct signalfd_siginfo) && signal_take(task, mask->set, &info)) {
        struct signalfd_siginfo record = describe(&info);
        buffer_add(to, &record, sizeof record);
    }
    return 0;
}

static short events(struct task *task, struct file *file)
{
    return has_signal(task, file->object) ? POLLIN : 0;
}

static void hold(struct file *file)
{
    ((struct signal_mask *)file->object)->references++;
}

static void release(struct rank *rank, struct file *file)
{
    (void)rank;
    if (!--((struct signal_mask *)file->object)->references)
        free(file->object);
}

static const struct file_operations operations = {.read = read_signals, .events = events, .hold = hold, .release = release};

void signalfd_wake(struct rank *rank)
{
    for (unsigned fd = 0; fd < rank->descriptor_count; fd++) {
        struct file *file = file_peek(rank, fd);
        if (file && file->operations == &operations) {
            file->changes++;
            connection_wake_pollers(rank->connection);
        }
    }
}

long syscall_signalfd4(struct task *task, const uint64_t *arg)
{
    uint64_t set;
    int fd = arg[0];
    if (arg[2] != sizeof set || (int)arg[3] & ~(SFD_CLOEXEC | SFD_NONBLOCK))
        return -EINVAL;
    if (copy_in(task, &set, arg[1], sizeof set))
        return -EFAULT;
    set &= ~(SIGNAL_BIT(SIGKILL) | SIGNAL_BIT(SIGSTOP));
    if (fd == -1) {
        struct signal_mask *mask = allocate(sizeof *mask);
        *mask = (struct signal_mask){1, set};
        struct file *file = file_for_object(&operations, mask, O_RDWR | (arg[3] & SFD_NONBLOCK));
        return descriptor_add(task, file, 0, arg[3] & SFD_CLOEXEC);
    }
    struct file *file = file_peek(task->rank, fd);
    if (!file || file->operations != &operations)
        return file ? -EINVAL : -EBADF;
    ((struct signal_mask *)file->object)->set = set;
    signalfd_wake(task->rank);
    return fd;
}

long syscall_signalfd(struct task *task, const uint64_t *arg)
{
    return syscall_signalfd4(task, (uint64_t[]){arg[0], arg[1], arg[2], 0});
}
