/* The calls that abi/syscall.tbl does not describe: our own, which abi/wire.py lists, and system
 * calls that a guest reshapes before it sends them. */
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/statfs.h>

#include "flat_message.h"
#include "proxy.h"

long ancillary_exchange(struct call *call);

/* The first proxy keeps standard error, for the agent's notices. */
static long end_rank(struct call *call)
{
    connection_drop_rings(true);
    attempts_pause();
    watches_forget();
    for (int fd = -1; call->wire.tag && (fd = descriptor_next(fd)) >= 0;)
        if (agent_socket < 0 || fd != STDERR_FILENO)
            SYSCALL(SYS_close, fd);
    reply(call, 0);
    proxy_end_rank(call->arg[0] & 0xffff, call->buffer[1], call->size[1]);
}

static long end_unserved(struct call *call)
{
    const char *name = call->buffer[0];
    connection_drop_rings(true);
    proxy_fail("run it in a Linux guest, with --guest linux or OSVHPC_GUEST=linux",
               "%s called %.200s on %s, which OSv cannot serve", program_name,
               name && *name ? name : "posix_spawn in a child", host_name());
}

static long cancel(struct call *call)
{
    workers_cancel(call->arg[0]);
    return 0;
}

static long do_nothing(struct call *call)
{
    (void)call;
    return 0;
}

static long close_descriptor(struct call *call)
{
    if (!descriptor_take(call->arg[0]))
        return -EBADF;
    watch_remove(call->arg[0]);
    return SYSCALL(SYS_close, call->arg[0]);
}

static long keep_only(struct call *call)
{
    const int *kept = (const int *)call->buffer[0], *end = kept + call->size[0] / sizeof *kept;
    for (int fd = -1; (fd = descriptor_next(fd)) >= 0;) {
        const int *each = kept;
        while (each < end && *each != fd)
            each++;
        if (each == end && descriptor_take(fd))
            SYSCALL(SYS_close, fd);
    }
    return 0;
}

static long flush(struct call *call)
{
    long copy = SYSCALL(SYS_dup, call->arg[0]);
    return copy < 0 ? copy : SYSCALL(SYS_close, copy);
}

static long list_interfaces(struct call *call)
{
    struct ifconf list = {.ifc_len = call->size[1], .ifc_buf = call->buffer[1]};
    return SYSCALL(SYS_ioctl, call->arg[0], SIOCGIFCONF, (uint64_t)&list) ?: list.ifc_len;
}

static long stat_names(struct call *call)
{
    struct stat *results = (struct stat *)call->buffer[2];
    size_t count = 0;
    for (size_t at = 0; at < call->size[1]; at += strlen(call->buffer[1] + at) + 1, count++) {
        if (count == call->size[2] / sizeof *results)
            return -EINVAL;
        SYSCALL(SYS_newfstatat, call->arg[0], call->arg[1] + at, (uint64_t)&results[count], AT_SYMLINK_NOFOLLOW);
    }
    return count;
}

static long get_groups(struct call *call)
{
    return call->arg[0] > call->size[1] / sizeof(gid_t) ? -EINVAL : host_syscall(SYS_getgroups, call->arg);
}

#define N {NUMBER, 0}
#define FD {DESCRIPTOR, 0}
#define FIXED(type) {UPDATES, sizeof(type)}
#define ANY {READS, 0} /* a buffer whose size the handler checks */
#define ROW(number, handler, traits, ...) {number, {traits, {__VA_ARGS__}, 0}, handler}

static const struct own_call calls[] = {
    ROW(SYS_read, NULL, 0, FD, {FILLS, 2}),
    ROW(SYS_write, NULL, 0, FD, {READS_SIZED, 2}),
    ROW(SYS_pread64, NULL, 0, FD, {FILLS, 2}),
    ROW(SYS_pwrite64, NULL, 0, FD, {READS_SIZED, 2}),
    ROW(SYS_openat, NULL, OPENS, FD, {PATH, 0}),
    ROW(SYS_ioctl, NULL, 0, FD),
    ROW(SYS_fcntl, NULL, 0, FD),
    ROW(SYS_prctl, NULL, 0, N),
    ROW(SYS_sendto, NULL, 0, FD, {READS_SIZED, 2}, N, N, {READS_SIZED, 5}),
    ROW(SYS_recvfrom, NULL, 0, FD, {FILLS, 2}, N, N, {ADDRESS, 5}, FIXED(socklen_t)),
    ROW(SYS_sendmsg, ancillary_exchange, 0, FD, {READS_SIZED, 2}, N, N, FIXED(struct message_head), ANY),
    ROW(SYS_recvmsg, ancillary_exchange, 0, FD, {FILLS, 2}, N, N, FIXED(struct message_head), ANY),
    ROW(SYS_sysfs, NULL, 0, N, N, {WRITES, NAME_MAX + 1}),
    ROW(SYS_fdatasync, NULL, 0, FD),
    ROW(SYS_fallocate, NULL, 0, FD),
    ROW(SYS_statfs, NULL, 0, {PATH, 0}, FIXED(struct statfs)),
    ROW(SYS_fstatfs, NULL, 0, FD, FIXED(struct statfs)),
    ROW(SYS_kill, NULL, 0, N),
    ROW(SYS_rt_sigqueueinfo, NULL, 0, N, N, FIXED(siginfo_t)),
    ROW(SYS_getgroups, get_groups, 0, N, ANY),
    ROW(SYS_clock_gettime, NULL, 0, N, FIXED(struct timespec)),
    ROW(SYS_timerfd_settime, NULL, 0, FD, N, FIXED(struct itimerspec), FIXED(struct itimerspec)),
    ROW(SYS_prlimit64, NULL, 0, N, N, FIXED(struct rlimit), FIXED(struct rlimit)),

    ROW(CALL_EXIT, end_rank, 0, N, ANY),
    ROW(CALL_UNSERVED, end_unserved, 0, {STRING, 0}),
    ROW(CALL_CANCEL, cancel, 0, N),
    ROW(CALL_WAKE, do_nothing, 0, N),
    ROW(CALL_RINGS, connection_use_rings, 0, N),
    ROW(CALL_CLOSE, close_descriptor, 0, FD),
    ROW(CALL_KEEP, keep_only, 0, ANY),
    ROW(CALL_WATCH, watch_add, 0, FD),
    ROW(CALL_FORK, proxy_fork, 0, N),
    ROW(CALL_FLUSH, flush, 0, FD),
    ROW(CALL_INTERFACES, list_interfaces, 0, FD, ANY),
    ROW(CALL_STAT_NAMES, stat_names, 0, FD, ANY, ANY),
    ROW(CALL_READ_BOUNCE, shared_transfer, 0, FD),
    ROW(CALL_WRITE_BOUNCE, shared_transfer, 0, FD),
    ROW(CALL_READ_RAM, shared_transfer_ram, 0, FD, ANY),
    ROW(CALL_WRITE_RAM, shared_transfer_ram, 0, FD, ANY),
    ROW(CALL_LOAD, mapped_load, 0, FD, {FILLS, 2}),
    ROW(CALL_STORE, mapped_store, 0, FD, ANY, ANY),
    ROW(CALL_WRITE_CHANGES, mapped_write_changes, 0, FD, ANY, ANY),
};

const struct own_call *own_call_find(unsigned number)
{
    for (size_t i = 0; i < COUNT(calls); i++)
        if (calls[i].number == number)
            return &calls[i];
    return NULL;
}
