/* QEMU's 9p server finds an open file by its path, so fstat and ftruncate fail once it is unlinked.
 * As an NFS client does, this renames such a file instead, and removes it after its last close.
 * A seccomp filter brings the calls here, so static programs are served too. */
#include <dirent.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

#include "guest.h"

#define PREFIX ".osvhpc-unlinked-"
#define OWN_CALL 0x6f737668 /* as an unused argument, it takes a call past the filter */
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

static bool path_of(int fd, char path[PATH_MAX])
{
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t size = readlink(link, path, PATH_MAX - 1);
    path[GREATER(size, 0)] = '\0';
    return size > 0;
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
            syscall(SYS_unlinkat, AT_FDCWD, path, 0, 0, 0, OWN_CALL);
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

static void remove_all(const struct request *request, struct response *response)
{
    (void)request, (void)response;
    sweep("");
}

const struct route unlinked_routes[] = {{"DELETE", "/unlinked", remove_all}, {0}};

#ifdef SECCOMP_USER_NOTIF_FLAG_CONTINUE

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

/* The path that a call names, spelled so that it means the same here. */
static bool read_path(const struct seccomp_notif *call, char *to, size_t size)
{
    bool at = call->data.nr == SYS_unlinkat;
    int folder = at ? (int)call->data.args[0] : AT_FDCWD;
    char given[PATH_MAX];
    struct iovec ours = {given, sizeof given}, theirs = {(void *)call->data.args[at], sizeof given};
    ssize_t got = process_vm_readv(call->pid, &ours, 1, &theirs, 1, 0);
    if (got <= 0 || !memchr(given, '\0', got) || after(given, "/proc/") || after(given, "/dev/"))
        return false;
    if (*given == '/' || folder == AT_FDCWD)
        snprintf(to, size, "/proc/%d/%s/%s", call->pid, *given == '/' ? "root" : "cwd", given);
    else
        snprintf(to, size, "/proc/%d/fd/%d/%s", call->pid, folder, given);
    return *given;
}

/* True if the call is done; else the kernel does it, and so gives every error. */
static bool serve(const struct seccomp_notif *call)
{
    char path[PATH_MAX + 64], real[PATH_MAX];
    int flags = call->data.nr == SYS_rmdir      ? AT_REMOVEDIR
                : call->data.nr == SYS_unlinkat ? (int)call->data.args[2]
                                                : 0;
    if ((flags && (flags != AT_REMOVEDIR || !hidden_count)) || !read_path(call, path, sizeof path))
        return false;
    char *name = strrchr(path, '/');
    if (!flags)
        *name++ = '\0';
    int folder = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    bool done = folder >= 0 && !flags && hide(folder, name);
    if (flags && path_of(folder, real))
        sweep(real);
    close(folder);
    return done;
}

static sem_t filter_is_set;
static int listener;

static void *listen_for_calls(void *unused)
{
    while (sem_wait(&filter_is_set))
        continue;
    while (listener >= 0) {
        struct seccomp_notif call = {0};
        struct pollfd news = {.fd = listener, .events = POLLIN};
        if (poll(&news, 1, hidden_count ? SWEEP_MILLISECONDS : -1) <= 0) {
            sweep(NULL);
        } else if (!ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call)) {
            struct seccomp_notif_resp answer = {
                .id = call.id, .flags = serve(&call) ? 0 : SECCOMP_USER_NOTIF_FLAG_CONTINUE};
            ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer); /* the caller may be dead */
        }
    }
    return unused;
}

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP(value, if_equal, if_not) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, if_equal, if_not)
#define WAIT_KILLABLE_RECV (1UL << 5) /* Linux 5.19: a signal does not undo a call being served */

/* The filter is the calling thread's, and so that of all the processes that it starts. */
void unlinked_start(void)
{
    struct sock_filter steps[] = {
        LOAD(arch), SKIP(AUDIT_ARCH_X86_64, 0, 7),
        LOAD(nr), SKIP(SYS_unlink, 4, 0), SKIP(SYS_rmdir, 3, 0), SKIP(SYS_unlinkat, 0, 3),
        LOAD(args[5]), SKIP(OWN_CALL, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    unsigned long flags =
        SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW | WAIT_KILLABLE_RECV;
    MUST(sem_init(&filter_is_set, 0, 0));
    start_thread(listen_for_calls, NULL, -1);
    listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags,
                       &(struct sock_fprog){COUNT(steps), steps}); /* an older kernel refuses */
    sem_post(&filter_is_set);
}

#else
void unlinked_start(void) {}
#endif
