/* The built-in guest's /dev/shm is its own memory, since MPI's shared segments must be fast. But on
 * bare metal, files there outlast a program. So what ranks leave there is moved to the host's
 * /dev/shm when the last of them ends, and the user's files in the host's are bind-mounted here. */
#include <dirent.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/wait.h>

#include "guest.h"

#define SHM "/dev/shm"

/* Open MPI's launcher would remove these after a crash, but it cannot see them. */
static const char *const mpi_segments[] = {"vader_segment.", "sm_segment.", "osc_sm.", "osc_rdma.",
                                           "mpich_",         "Intel_MPI_"};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned running_ranks;

static bool is_users_file(const char *name)
{
    for (size_t i = 0; i < COUNT(mpi_segments); i++)
        if (after(name, mpi_segments[i]))
            return false;
    return strcmp(name, ".") && strcmp(name, "..");
}

static void bind_from_host(const char *name, uid_t user)
{
    char ours[PATH_MAX], hosts[PATH_MAX];
    struct stat status;
    snprintf(ours, sizeof ours, SHM "/%s", name);
    snprintf(hosts, sizeof hosts, HOST_SHM "/%s", name);
    if (stat(hosts, &status) || status.st_uid != user ||
        (S_ISDIR(status.st_mode) ? mkdir(ours, 0) : mknod(ours, S_IFREG, 0)))
        return;
    if (mount(hosts, ours, NULL, MS_BIND, NULL))
        remove(ours); /* the host has just removed it */
}

static void show_hosts_files(uid_t user)
{
    DIR *folder = running_ranks || !is_builtin ? NULL : opendir(HOST_SHM);
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (is_users_file(entry->d_name))
            bind_from_host(entry->d_name, user);
    if (folder)
        closedir(folder);
}

/* Folders merge, since several guests may have made the same one. No file of the host's is lost. */
static bool move_to_host(const char *path)
{
    static const char script[] = "cp -dR --preserve=mode,timestamps --backup=numbered \"$0\" " HOST_SHM
                                 " && rm -rf --one-file-system \"$0\"";
    int status;
    pid_t child = fork();
    if (!child) {
        execle("/bin/sh", "sh", "-c", script, path, NULL, (char *[]){"PATH=/usr/bin:/bin", NULL});
        _exit(127);
    }
    return child > 0 && waitpid(child, &status, 0) == child && !status;
}

static bool save(void)
{
    char path[PATH_MAX];
    bool saved = true;
    DIR *folder = running_ranks || !is_builtin ? NULL : opendir(SHM);
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        if (!is_users_file(entry->d_name))
            continue;
        snprintf(path, sizeof path, SHM "/%s", entry->d_name);
        if (!umount2(path, MNT_DETACH | UMOUNT_NOFOLLOW))
            remove(path);
        else if (errno == EINVAL) /* it is not a mount, so the guest made it */
            saved &= move_to_host(path);
    }
    if (folder)
        closedir(folder);
    return saved;
}

/* The kernel would refuse to remove a mount point. This removes the host's file and the mount, and
 * leaves the empty file or folder that was under it to the kernel. */
long shm_remove(const char *path, int flags)
{
    char given[PATH_MAX + 64], ours[PATH_MAX], hosts[PATH_MAX];
    struct stat shm, file, folder;
    size_t size = LESSER(strlen(path), sizeof given - 1);
    while (size > 1 && path[size - 1] == '/')
        size--;
    snprintf(given, size + 1, "%s", path);
    char *name = strrchr(given, '/');
    *name++ = '\0';
    snprintf(ours, sizeof ours, SHM "/%s", name);
    snprintf(hosts, sizeof hosts, HOST_SHM "/%s", name);
    if (!is_users_file(name) || lstat(ours, &file) || stat(SHM, &shm) || file.st_dev == shm.st_dev ||
        stat(given, &folder) || folder.st_dev != shm.st_dev || folder.st_ino != shm.st_ino)
        return LEFT_TO_KERNEL;
    if (syscall(SYS_unlinkat, AT_FDCWD, hosts, flags, 0, 0, NOT_INTERCEPTED) || umount2(ours, MNT_DETACH))
        return -errno;
    return LEFT_TO_KERNEL;
}

void shm_begin(uid_t user, bool is_rank)
{
    pthread_mutex_lock(&lock);
    show_hosts_files(user);
    running_ranks += is_rank;
    pthread_mutex_unlock(&lock);
}

bool shm_end(bool is_rank)
{
    pthread_mutex_lock(&lock);
    running_ranks -= is_rank;
    bool saved = save();
    pthread_mutex_unlock(&lock);
    return saved;
}
