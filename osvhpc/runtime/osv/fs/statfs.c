/* MPI-IO picks a driver by the type that statfs gives. Those for Lustre and GPFS need ioctls whose
 * arguments have no stated size, so the proxy cannot make them. These file systems are shown as
 * FUSE instead, for which MPI-IO uses plain POSIX calls. */
#include <sys/statfs.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

#define LUSTRE_MAGIC 0x0bd00bd0
#define GPFS_MAGIC 0x47504653
#define FUSE_MAGIC 0x65735546

static long describe(struct task *task, int number, const uint64_t *arg)
{
    long type, error = forward(task, number, arg);
    uint64_t field = arg[1] + offsetof(struct statfs, f_type);
    if (error || copy_in(task, &type, field, sizeof type) || (type != LUSTRE_MAGIC && type != GPFS_MAGIC))
        return error;
    return copy_out(task, field, &(long){FUSE_MAGIC}, sizeof type);
}

/* The kinds of file system: one's index by its name, one's name by its index, or their number. */
long syscall_sysfs(struct task *task, const uint64_t *arg)
{
    char name[PATH_MAX];
    if ((int)arg[0] == 1)
        return copy_string(task, name, arg[1], sizeof name) ?: HOST(task, SYS_sysfs, VALUE(1), TEXT(name));
    if ((int)arg[0] != 2)
        return HOST(task, SYS_sysfs, VALUE(arg[0]));
    return HOST(task, SYS_sysfs, VALUE(2), VALUE(arg[1]), OUTPUT(name, NAME_MAX + 1))
               ?: copy_out(task, arg[2], name, strlen(name) + 1);
}

long syscall_statfs(struct task *task, const uint64_t *arg)
{
    return describe(task, SYS_statfs, arg);
}

long syscall_fstatfs(struct task *task, const uint64_t *arg)
{
    return describe(task, SYS_fstatfs, arg);
}
