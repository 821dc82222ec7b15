/* Every system call of a rank is served, reported absent, or ends the job by name. */
#include "files.h"

#define CALL_LIMIT 512
#define FIRST_RECENT 424 /* programs must expect kernels without this call and later ones */
#define NAMED(name) {SYS_##name, #name}

extern const struct call clock_calls[], descriptor_calls[], epoll_calls[], eventfd_calls[],
    forward_calls[], futex_calls[], ioctl_calls[], memory_calls[], network_calls[], open_calls[],
    poll_calls[], process_calls[], process_vm_calls[], sigframe_calls[], signal_calls[],
    socket_calls[], spawn_calls[], statfs_calls[], sysv_calls[], task_calls[], transfer_calls[];

static const struct call *const tables[] = {
    clock_calls, descriptor_calls, epoll_calls, eventfd_calls, forward_calls, futex_calls,
    ioctl_calls, memory_calls, network_calls, open_calls, poll_calls, process_calls,
    process_vm_calls, sigframe_calls, signal_calls, socket_calls, spawn_calls, sysv_calls,
    statfs_calls, task_calls, transfer_calls,
};

/* Linux can be built without these, and their callers do without. */
static const short optional[] = {
    SYS_rseq, SYS_membarrier, SYS_userfaultfd, SYS_perf_event_open, SYS_bpf, SYS_seccomp,
    SYS_pkey_alloc, SYS_io_setup, SYS_mbind, SYS_set_mempolicy, SYS_get_mempolicy,
    SYS_migrate_pages, SYS_move_pages, SYS_copy_file_range, SYS_sendfile, SYS_preadv2,
    SYS_pwritev2, SYS_sched_getattr, SYS_kcmp, SYS_keyctl, SYS_name_to_handle_at,
};

static const struct {
    short number;
    const char *name;
} names[] = {
    NAMED(fork), NAMED(vfork), NAMED(execveat), NAMED(ptrace),
    NAMED(semget), NAMED(msgget), NAMED(mq_open), NAMED(signalfd4), NAMED(splice),
    NAMED(tee), NAMED(vmsplice), NAMED(recvmmsg), NAMED(setuid), NAMED(setgid), NAMED(chroot),
    NAMED(mount), NAMED(unshare), NAMED(setns), NAMED(personality), NAMED(capget),
};

static call_handler *handlers[CALL_LIMIT];

long call_succeed(struct task *task, const uint64_t *arg)
{
    (void)task, (void)arg;
    return 0;
}

static long call_absent(struct task *task, const uint64_t *arg)
{
    (void)task, (void)arg;
    return -ENOSYS;
}

void calls_start(void)
{
    for (size_t i = 0; i < COUNT(optional); i++)
        handlers[optional[i]] = call_absent;
    for (size_t i = 0; i < COUNT(tables); i++)
        for (const struct call *call = tables[i]; call->handle; call++)
            handlers[call->number] = call->handle;
}

long call_serve(struct task *task, uint64_t number, const uint64_t *arg)
{
    if (number < CALL_LIMIT && handlers[number])
        return handlers[number](task, arg);
    if (forwards(number))
        return forward(task, number, arg);
    if (number >= FIRST_RECENT)
        return -ENOSYS;
    for (size_t i = 0; i < COUNT(names); i++)
        if (names[i].number == (short)number)
            return rank_refuse(task->rank, "%s", names[i].name);
    return rank_refuse(task->rank, "system call %lu", number);
}
