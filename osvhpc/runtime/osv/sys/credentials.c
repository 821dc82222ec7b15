/* OSv has no users. A rank has its proxy's ids and capabilities, and keeps them. That is all that
 * an ordinary user's process can do on Linux too. Root could change them, and is refused. */
#include <linux/capability.h>
#include <sys/personality.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

#define UNCHANGED ((uint32_t)-1)
#define ASK_ONLY 0xffffffff
#define HARMLESS_PERSONALITY (PER_MASK | UNAME26 | ADDR_NO_RANDOMIZE | SHORT_INODE | WHOLE_SECONDS)

static long keep_id(struct task *task, const uint64_t *wanted, int count, uint32_t own)
{
    while (count--)
        if ((uint32_t)wanted[count] != UNCHANGED && (uint32_t)wanted[count] != own)
            return task->rank->uid ? -EPERM : rank_refuse(task->rank, "%s to another id", syscall_name(task->syscall));
    return 0;
}

long syscall_setuid(struct task *task, const uint64_t *arg)
{
    return (uint32_t)arg[0] == UNCHANGED ? -EINVAL : keep_id(task, arg, 1, task->rank->uid);
}

long syscall_setgid(struct task *task, const uint64_t *arg)
{
    return (uint32_t)arg[0] == UNCHANGED ? -EINVAL : keep_id(task, arg, 1, task->rank->gid);
}

long syscall_setreuid(struct task *task, const uint64_t *arg)
{
    return keep_id(task, arg, 2, task->rank->uid);
}

long syscall_setregid(struct task *task, const uint64_t *arg)
{
    return keep_id(task, arg, 2, task->rank->gid);
}

long syscall_setresuid(struct task *task, const uint64_t *arg)
{
    return keep_id(task, arg, 3, task->rank->uid);
}

long syscall_setresgid(struct task *task, const uint64_t *arg)
{
    return keep_id(task, arg, 3, task->rank->gid);
}

/* These two give the old id, whether or not they changed it. */
long syscall_setfsuid(struct task *task, const uint64_t *arg)
{
    keep_id(task, arg, 1, task->rank->uid);
    return (unsigned)task->rank->uid;
}

long syscall_setfsgid(struct task *task, const uint64_t *arg)
{
    keep_id(task, arg, 1, task->rank->gid);
    return (unsigned)task->rank->gid;
}

/* Linux looks at the path before it asks who may do this. */
long syscall_chroot(struct task *task, const uint64_t *arg)
{
    char path[PATH_MAX];
    struct stat status;
    return copy_string(task, path, arg[0], sizeof path) ?: path_for_host(task, path)
           ?: HOST(task, SYS_stat, TEXT(path), OUTPUT(&status, sizeof status))
           ?: !S_ISDIR(status.st_mode) ? -ENOTDIR : HOST(task, SYS_access, TEXT(path), VALUE(X_OK))
           ?: task->rank->uid ? -EPERM : rank_refuse(task->rank, "chroot");
}

/* Gives how many bytes of capabilities the header's version has. */
static long read_header(struct task *task, uint64_t address, struct __user_cap_header_struct *header)
{
    if (copy_in(task, header, address, sizeof *header))
        return -EFAULT;
    if (header->pid == task->rank->pid || task_find(task->rank, header->pid))
        header->pid = 0;
    if (header->version == _LINUX_CAPABILITY_VERSION_1)
        return sizeof(struct __user_cap_data_struct);
    if (header->version == _LINUX_CAPABILITY_VERSION_2 || header->version == _LINUX_CAPABILITY_VERSION_3)
        return 2 * sizeof(struct __user_cap_data_struct);
    return copy_out(task, address, &(uint32_t){_LINUX_CAPABILITY_VERSION_3}, sizeof(uint32_t)) ?: -EINVAL;
}

long syscall_capget(struct task *task, const uint64_t *arg)
{
    struct __user_cap_header_struct header;
    struct __user_cap_data_struct present[2];
    long size = read_header(task, arg[0], &header);
    if (!arg[1] || size < 0)
        return !arg[1] && size != -EFAULT ? 0 : size;
    return HOST(task, SYS_capget, INPUT(&header, sizeof header), OUTPUT(present, sizeof present))
               ?: copy_out(task, arg[1], present, size);
}

long syscall_capset(struct task *task, const uint64_t *arg)
{
    struct __user_cap_header_struct header;
    struct __user_cap_data_struct present[2] = {0}, wanted[2] = {0};
    long size = read_header(task, arg[0], &header);
    if (size < 0 || header.pid)
        return size < 0 ? size : -EPERM;
    long error = copy_in(task, wanted, arg[1], size)
                     ?: HOST(task, SYS_capget, INPUT(&header, sizeof header), OUTPUT(present, sizeof present));
    if (error || !memcmp(present, wanted, sizeof wanted))
        return error;
    bool has_any = present[0].permitted | present[1].permitted | present[0].inheritable | present[1].inheritable;
    return has_any ? rank_refuse(task->rank, "capset that changes capabilities") : -EPERM;
}

/* The proxy keeps it, and applies it to uname. A guest's addresses are never random. */
long syscall_personality(struct task *task, const uint64_t *arg)
{
    unsigned wanted = arg[0];
    if (wanted != ASK_ONLY && wanted & ~HARMLESS_PERSONALITY)
        return rank_refuse(task->rank, "personality %#x", wanted);
    return HOST(task, SYS_personality, VALUE(wanted));
}
