/* Brings a few system calls of the ranks to the runtime, which makes them or leaves them to the
 * kernel. It uses a seccomp filter, so static programs are served too. */
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#include "guest.h"

ssize_t caller_read(const struct intercepted *call, uint64_t address, void *to, size_t size)
{
    return process_vm_readv(call->thread, &(struct iovec){to, size}, 1, &(struct iovec){(void *)address, size}, 1, 0);
}

int caller_descriptor(const struct intercepted *call, int fd)
{
    int process = syscall(SYS_pidfd_open, process_status(call->thread, "Tgid"), 0);
    int copy = syscall(SYS_pidfd_getfd, process, fd, 0);
    close(process);
    return copy;
}

#ifdef SECCOMP_USER_NOTIF_FLAG_CONTINUE

static sem_t filter_is_set;
static int listener;
static unsigned purposes;

/* The path that a call names, spelled so that it means the same here. */
static bool read_path(const struct intercepted *call, char *to, size_t size)
{
    bool at = call->number == SYS_unlinkat;
    int folder = at ? (int)call->arguments[0] : AT_FDCWD;
    char given[PATH_MAX];
    ssize_t got = caller_read(call, call->arguments[at], given, sizeof given);
    if (got <= 0 || !memchr(given, '\0', got) || after(given, "/proc/") ||
        (after(given, "/dev/") && !after(given, "/dev/shm/")))
        return false;
    if (*given == '/' || folder == AT_FDCWD)
        snprintf(to, size, "/proc/%d/%s/%s", call->thread, *given == '/' ? "root" : "cwd", given);
    else
        snprintf(to, size, "/proc/%d/fd/%d/%s", call->thread, folder, given);
    return *given;
}

static long serve_removal(const struct intercepted *call)
{
    char path[PATH_MAX + 64];
    int flags = call->number == SYS_rmdir ? AT_REMOVEDIR : call->number == SYS_unlinkat ? (int)call->arguments[2] : 0;
    if (flags & ~AT_REMOVEDIR || !read_path(call, path, sizeof path))
        return LEFT_TO_KERNEL;
    long result = purposes & FOR_SHM ? shm_remove(path, flags) : LEFT_TO_KERNEL;
    return result == LEFT_TO_KERNEL && purposes & FOR_9P ? unlinked_remove(path, flags) : result;
}

static void answer(const struct seccomp_notif *notice)
{
    struct intercepted call = {.thread = notice->pid, .number = notice->data.nr};
    memcpy(call.arguments, notice->data.args, sizeof call.arguments);
    long result = call.number == SYS_connect ? sockets_connect(&call) : serve_removal(&call);
    struct seccomp_notif_resp response = {.id = notice->id, .error = LESSER(result, 0),
                                          .flags = result == LEFT_TO_KERNEL ? SECCOMP_USER_NOTIF_FLAG_CONTINUE : 0};
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response); /* the caller may be dead */
}

static void *listen_for_calls(void *unused)
{
    while (sem_wait(&filter_is_set))
        continue;
    while (listener >= 0) {
        struct seccomp_notif notice = {0};
        if (poll(&(struct pollfd){listener, POLLIN, 0}, 1, unlinked_sweep_milliseconds()) <= 0)
            unlinked_sweep();
        else if (!ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &notice))
            answer(&notice);
    }
    return unused;
}

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP(value, if_equal, if_not) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, if_equal, if_not)
#define NOTIFY_IF(test) BPF_STMT(BPF_RET | BPF_K, (test) ? SECCOMP_RET_USER_NOTIF : SECCOMP_RET_ALLOW)
#define WAIT_KILLABLE_RECV (1UL << 5) /* Linux 5.19: a signal does not undo a call being served */

/* The filter is the calling thread's, and so that of all the processes that it starts. */
void intercept(unsigned wanted)
{
    struct sock_filter steps[] = {
        LOAD(arch), SKIP(AUDIT_ARCH_X86_64, 0, 9),
        LOAD(nr), SKIP(SYS_connect, 0, 1),
        NOTIFY_IF(wanted & FOR_SOCKETS),
        SKIP(SYS_unlink, 4, 0), SKIP(SYS_rmdir, 3, 0), SKIP(SYS_unlinkat, 0, 3),
        LOAD(args[5]), SKIP(NOT_INTERCEPTED, 1, 0),
        NOTIFY_IF(wanted & (FOR_9P | FOR_SHM)),
        NOTIFY_IF(false),
    };
    unsigned long flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW | WAIT_KILLABLE_RECV;
    purposes = wanted;
    MUST(sem_init(&filter_is_set, 0, 0));
    start_thread(listen_for_calls, NULL, -1);
    listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags,
                       &(struct sock_fprog){COUNT(steps), steps}); /* an older kernel refuses */
    sem_post(&filter_is_set);
}

#else
void intercept(unsigned wanted)
{
    (void)wanted;
}
#endif
