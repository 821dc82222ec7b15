/* A restored guest knows its proxies by their old pids, and its open files by their old inodes. */
#include <stdio.h>
#include <sys/sysmacros.h>

#include "saving.h"

#define ESTRANGED (1UL << 62) /* marks an inode whose number the guest knows as another file's */

static struct buffer files, processes;

void aliases_of_files(const void *table, size_t size)
{
    files.size = 0;
    buffer_add(&files, table, size);
}

void aliases_of_processes(const void *table, size_t size)
{
    processes.size = 0;
    buffer_add(&processes, table, size);
}

static void rename_file(uint64_t *device, uint64_t *inode)
{
    bool is_taken = false;
    for (struct file_alias *each = (void *)files.data; (char *)each < files.data + files.size; each++) {
        if (each->inode == *inode && each->device == *device) {
            *device = each->known_device, *inode = each->known_inode;
            return;
        }
        is_taken |= each->known_inode == *inode && each->known_device == *device;
    }
    *inode ^= is_taken ? ESTRANGED : 0;
}

static void rename_in_result(long number, const uint64_t arg[6])
{
    if (number == SYS_stat || number == SYS_lstat || number == SYS_fstat || number == SYS_newfstatat) {
        struct stat *status = (void *)arg[number == SYS_newfstatat ? 2 : 1];
        rename_file(&status->st_dev, &status->st_ino);
    } else if (number == SYS_statx) {
        struct statx *status = (void *)arg[4];
        uint64_t device = makedev(status->stx_dev_major, status->stx_dev_minor), inode = status->stx_ino;
        rename_file(&device, &inode);
        status->stx_dev_major = major(device), status->stx_dev_minor = minor(device), status->stx_ino = inode;
    }
}

static pid_t present_pid(pid_t known)
{
    for (struct process_alias *each = (void *)processes.data; (char *)each < processes.data + processes.size; each++)
        if (each->known_pid == (uint32_t)abs(known))
            return known < 0 ? -each->pid : each->pid;
    return known;
}

static bool starts_with_pid(long number)
{
    return number == SYS_kill || number == SYS_rt_sigqueueinfo || number == SYS_prlimit64 ||
           number == SYS_getpgid || number == SYS_getsid || number == SYS_setpgid;
}

static void rename_in_arguments(long number, uint64_t arg[6], char path[PATH_MAX])
{
    bool is_at = number == SYS_openat || number == SYS_newfstatat || number == SYS_readlinkat || number == SYS_statx;
    int pid, size;
    if (starts_with_pid(number))
        arg[0] = present_pid(arg[0]);
    else if (is_at && arg[1] && sscanf((char *)arg[1], "/proc/%d%n", &pid, &size) == 1 &&
             snprintf(path, PATH_MAX, "/proc/%d%s", present_pid(pid), (char *)arg[1] + size) < PATH_MAX)
        arg[1] = (uint64_t)path;
}

long aliased_syscall(long number, const uint64_t given[6])
{
    char path[PATH_MAX];
    uint64_t arg[6];
    memcpy(arg, given, sizeof arg);
    if (processes.size)
        rename_in_arguments(number, arg, path);
    long result = syscall(number, arg[0], arg[1], arg[2], arg[3], arg[4], arg[5]);
    if (result == -1)
        return -errno;
    if (files.size)
        rename_in_result(number, arg);
    return result;
}
