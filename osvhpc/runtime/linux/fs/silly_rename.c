/* QEMU's 9p server finds an open file by its path, so fstat and ftruncate fail once it is unlinked.
 * As an NFS client does, this renames such a file instead, and removes it after its last close. */
#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "guest.h"

#define PREFIX ".osvhpc-unlinked-"
#define MOST_HIDDEN 4096
#define SWEEP_MILLISECONDS 1000
#define FIRST_REUSED_PID 300

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int hidden[MOST_HIDDEN]; /* descriptors, which follow a file when its folder is renamed */
static atomic_size_t hidden_count;
static const char *_Atomic private_folder;

void unlinked_keep_in(const char *folder)
{
    private_folder = duplicate(folder);
}

static void list_files_of(int process, struct buffer *paths)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/proc/%d/fd", process);
    DIR *fds = opendir(path);
    if (!fds)
        return;
    for (struct dirent *entry; (entry = readdir(fds));) {
        ssize_t size = readlinkat(dirfd(fds), entry->d_name, path, sizeof path);
        if (size > 0 && *path == '/')
            buffer_add(paths, path, size), buffer_add(paths, "", 1);
    }
    closedir(fds);
}

/* The paths that processes have open, each ended by a NUL. Processes older than the runtime,
 * mostly the kernel's threads, are skipped. */
static struct buffer open_paths(void)
{
    struct buffer paths = {0};
    int self = getpid();
    DIR *all = opendir("/proc");
    for (struct dirent *entry; all && (entry = readdir(all));) {
        int process = atoi(entry->d_name);
        if (process >= LESSER(self, FIRST_REUSED_PID) && process != self)
            list_files_of(process, &paths);
    }
    if (all)
        closedir(all);
    return paths;
}

static bool is_among(const struct buffer *paths, const char *path)
{
    for (const char *each = paths->data; each < paths->data + paths->size; each += strlen(each) + 1)
        if (!strcmp(each, path))
            return true;
    return false;
}

/* Removes the hidden files that are closed, and with a FOLDER all that are below it. */
static void sweep(const char *folder)
{
    char path[PATH_MAX];
    pthread_mutex_lock(&lock);
    struct buffer in_use = hidden_count ? open_paths() : (struct buffer){0};
    for (size_t i = hidden_count; i--;) {
        const char *rest = path_of(hidden[i], path) && folder ? after(path, folder) : NULL;
        if (!(rest && *rest == '/') && is_among(&in_use, path))
            continue;
        if (strstr(path, "/" PREFIX))
            syscall(SYS_unlinkat, AT_FDCWD, path, 0, 0, 0, NOT_INTERCEPTED);
        close(hidden[i]);
        hidden[i] = hidden[--hidden_count];
    }
    pthread_mutex_unlock(&lock);
    buffer_free(&in_use);
}

void unlinked_sweep(void)
{
    sweep(NULL);
}

int unlinked_sweep_milliseconds(void)
{
    return hidden_count ? SWEEP_MILLISECONDS : -1;
}

void unlinked_remove_all(void)
{
    sweep("");
}

/* The guest's private folder is best, since it is removed however the job ends. If that is on another
 * file system, the file stays in its own folder. */
static bool move_away(int folder, const char *name)
{
    uint64_t unique;
    char new_name[64], private_path[PATH_MAX];
    MUST(getrandom(&unique, sizeof unique, 0));
    snprintf(new_name, sizeof new_name, PREFIX "%016" PRIx64, unique);
    snprintf(private_path, sizeof private_path, "%s/%s", private_folder ?: "", new_name);
    return (private_folder && !renameat(folder, name, AT_FDCWD, private_path)) ||
           !renameat(folder, name, folder, new_name);
}

/* statfs would give the type of the host's file system. */
static bool is_9p(dev_t device)
{
    char numbers[32];
    struct buffer mounts = {0};
    snprintf(numbers, sizeof numbers, " %u:%u ", major(device), minor(device));
    buffer_read_file(&mounts, "/proc/self/mountinfo");
    const char *line = strstr(mounts.data ?: "", numbers), *type = line ? strstr(line, " - ") : NULL;
    bool found = type && after(type, " - 9p ");
    buffer_free(&mounts);
    return found;
}

static bool is_in_use(int fd)
{
    char path[PATH_MAX];
    struct buffer paths = open_paths();
    bool found = path_of(fd, path) && is_among(&paths, path);
    buffer_free(&paths);
    return found;
}

/* True if NAME is gone. */
static bool hide(int folder, const char *name)
{
    struct stat status;
    if (after(name, PREFIX)) /* `rm -r` saw it, and a sweep may have come between */
        return !unlinkat(folder, name, 0) || errno == ENOENT;
    int fd = openat(folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    bool wanted = !fstat(fd, &status) && S_ISREG(status.st_mode) && is_9p(status.st_dev) && is_in_use(fd);
    if (wanted)
        sweep(NULL); /* the periodic sweep runs only when no calls come */
    pthread_mutex_lock(&lock);
    bool moved = wanted && hidden_count < MOST_HIDDEN && move_away(folder, name);
    if (moved)
        hidden[hidden_count++] = fd;
    else
        close(fd);
    pthread_mutex_unlock(&lock);
    return moved;
}

/* Any call that fails is left to the kernel, which gives the right error. */
long unlinked_remove(char *path, int flags)
{
    char real[PATH_MAX], *name = strrchr(path, '/');
    if (flags && !hidden_count)
        return LEFT_TO_KERNEL;
    if (!flags)
        *name++ = '\0';
    int folder = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    bool done = folder >= 0 && !flags && hide(folder, name);
    if (flags && path_of(folder, real))
        sweep(real);
    close(folder);
    return done ? 0 : LEFT_TO_KERNEL;
}
