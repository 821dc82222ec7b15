/* Keeps what a job overwrites after a save, so that a restore can put its files back.
 *
 * A journal is a folder that all of a job's proxies share, on all nodes. Before a path is first
 * changed it gets KEY.entry: its mode, size, time, inode and count of links, then its path and a
 * link's target, with NULs between. Mode 0 means that there was nothing. Before a block of a file
 * is first changed, it is copied to KEY.NUMBER.block. Each is written under another name and then
 * linked, so the first writer wins, and it has read before anyone changed anything. No lock and no
 * order is needed. */
#include <dirent.h>
#include <sched.h>
#include <search.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <time.h>

#include "saving.h"

#define BLOCK (4L << 20)
#define MOST_JOURNALS 4
#define STACK_SIZE (4 << 20)
#define PATIENCE_SECONDS 20 /* on a full disk: a save that has filled it soon gives the room back */
#define MOST_LINKS 40

/* A file that this proxy has written to. */
struct written {
    dev_t device;
    ino_t inode;
    int64_t size; /* at the save; only bytes before this need keeping */
    bool kept[];  /* for each block */
};

static struct journal {
    char *folder; /* NULL once it is given up */
    void *written; /* a tree for tsearch */
} journals[MOST_JOURNALS];
static struct buffer left_out; /* beginnings of paths, each ended by a NUL */
static pthread_mutex_t journal_lock = PTHREAD_MUTEX_INITIALIZER;

/* Bytes FROM up to TO of PATH are about to change. */
struct task {
    const char *folder, *path;
    int64_t from, to;
    const char *new_path; /* for a rename */
    int64_t old_size;     /* a result */
    int error;
};

static bool is_left_out(const char *path)
{
    for (size_t at = 0; at < left_out.size; at += strlen(left_out.data + at) + 1)
        if (!strncmp(path, left_out.data + at, strlen(left_out.data + at)))
            return true;
    return false;
}

/* The key is the 128-bit FNV-1a hash of the first SIZE bytes of PATH. BLOCK is -1 for the entry. */
static char *name_in_journal(char name[64], const char *path, size_t size, long block)
{
    unsigned __int128 hash = (unsigned __int128)0x6c62272e07bb0142 << 64 | 0x62b821756295c58d;
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ (unsigned char)path[i]) * ((unsigned __int128)1 << 88 | 0x13b);
    sprintf(name + sprintf(name, "%016lx%016lx", (uint64_t)(hash >> 64), (uint64_t)hash),
            block < 0 ? ".entry" : ".%ld.block", block);
    return name;
}

static bool read_entry(const char *path, size_t size, unsigned *mode, int64_t *old_size)
{
    char name[64], text[64] = "";
    int fd = open(name_in_journal(name, path, size, -1), O_RDONLY);
    bool found = fd >= 0 && read(fd, text, sizeof text - 1) > 0 && sscanf(text, "%u %ld", mode, old_size) == 2;
    close(fd);
    return found;
}

/* Gives NAME the SIZE bytes of TEXT, or else of the file SOURCE from OFFSET on. Returns an errno. */
static int publish(const char *name, const char *text, int source, off_t offset, size_t size)
{
    char partial[32];
    uint64_t unique = 0;
    if (getrandom(&unique, sizeof unique, 0) < 0)
        return errno;
    sprintf(partial, "%016lx.partial", unique);
    int fd = open(partial, O_WRONLY | O_CREAT | O_EXCL, 0600), error = fd < 0 ? errno : 0;
    for (ssize_t done; !error && size; size -= done) {
        if ((done = text ? write(fd, text, size) : sendfile(fd, source, &offset, size)) <= 0)
            error = done ? errno : ENODATA;
        text = text ? text + done : NULL;
    }
    if (!error && (fdatasync(fd) || link(partial, name)))
        error = errno;
    close(fd);
    unlink(partial);
    return access(name, F_OK) ? error : 0; /* another proxy may have been first */
}

static int add_entry(const char *path)
{
    char name[64], text[2 * PATH_MAX + 128];
    struct stat status = {0};
    if (lstat(path, &status) && errno != ENOENT && errno != ENOTDIR)
        return EACCES;
    int size = sprintf(text, "%u %ld %ld %lu %lu", status.st_mode, status.st_size,
                       status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec, status.st_ino, status.st_nlink) + 1;
    size += sprintf(text + size, "%s", path) + 1;
    ssize_t target = S_ISLNK(status.st_mode) ? readlink(path, text + size, PATH_MAX) : 0;
    return publish(name_in_journal(name, path, strlen(path), -1), text, -1, 0, size + GREATER(target, 0));
}

static bool is_in_new_folder(const char *path)
{
    unsigned mode;
    int64_t size;
    for (const char *end = path; (end = strchr(end + 1, '/'));)
        if (read_entry(path, end - path, &mode, &size) && !S_ISDIR(mode))
            return true;
    return false;
}

static int keep(const char *path, int64_t from, int64_t to, int64_t *old_size)
{
    char name[64];
    unsigned mode = 0;
    int error = 0, source = -1;
    if (!is_left_out(path) && !read_entry(path, strlen(path), &mode, old_size) && !is_in_new_folder(path) &&
        !(error = add_entry(path)) && !read_entry(path, strlen(path), &mode, old_size))
        error = EIO;
    if (!S_ISREG(mode))
        *old_size = 0;
    to = LESSER(to, *old_size);
    for (long block = from / BLOCK; !error && from < to && block * BLOCK < to; block++) {
        if (!access(name_in_journal(name, path, strlen(path), block), F_OK))
            continue;
        source = source < 0 ? open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK) : source;
        error = publish(name, NULL, source, block * BLOCK, LESSER(BLOCK, *old_size - block * BLOCK));
    }
    close(source);
    return error == EACCES && !mode ? 0 : error; /* the job cannot reach that path either */
}

/* A rename removes all that is under PATH, and makes the same names under NEW_PATH. */
static int keep_tree(const char *path, const char *new_path)
{
    int64_t size;
    int error = keep(path, 0, INT64_MAX, &size) ?: keep(new_path, 0, INT64_MAX, &size);
    int fd = error ? -1 : open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    for (struct dirent *entry; listing && !error && (entry = readdir(listing));) {
        char *inner = NULL, *new_inner = NULL;
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))
            continue;
        bool fits = (unsigned)asprintf(&inner, "%s/%s", path, entry->d_name) < PATH_MAX &&
                    (unsigned)asprintf(&new_inner, "%s/%s", new_path, entry->d_name) < PATH_MAX;
        error = fits ? keep_tree(inner, new_inner) : ENAMETOOLONG;
        free(inner);
        free(new_inner);
    }
    if (listing)
        closedir(listing);
    return error;
}

static int work(void *argument)
{
    struct task *task = argument;
    struct rlimit limit;
    for (int kind = 0; kind < RLIM_NLIMITS; kind++)
        if (!getrlimit(kind, &limit))
            setrlimit(kind, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    for (int fd = 0; fd < 3; fd++) /* the guest may have used up all others */
        close(fd);
    umask(077);
    if (chdir(task->folder))
        task->error = errno;
    else if (task->new_path) /* both ways, since the two may be exchanged */
        task->error = keep_tree(task->path, task->new_path) ?: keep_tree(task->new_path, task->path);
    else
        task->error = keep(task->path, task->from, task->to, &task->old_size);
    return 0;
}

/* Closing a file drops a process's POSIX locks on it. So the work is done by a child that shares
 * only our memory, and whose end sends no signal. It is free of the rank's umask and limits too. */
static int in_child(struct task *task)
{
    static char *stack;
    stack = stack ?: resize(NULL, STACK_SIZE);
    task->error = EINTR;
    pid_t child = clone(work, stack + STACK_SIZE, CLONE_VM | CLONE_VFORK, task);
    if (child < 0)
        return errno;
    TEMP_FAILURE_RETRY(waitpid(child, NULL, __WCLONE));
    return task->error;
}

/* A journal that cannot be kept makes its save unusable, and the job goes on. */
static bool perform(struct journal *journal, struct task *task)
{
    char mark[PATH_MAX];
    int error;
    task->folder = journal->folder;
    for (time_t first = time(NULL); (error = in_child(task)) && time(NULL) - first < PATIENCE_SECONDS;) {
        if (error != ENOSPC && error != EDQUOT && error != EAGAIN && error != EINTR)
            break;
        usleep(100000);
    }
    if (error) {
        snprintf(mark, sizeof mark, "%s/intact", journal->folder);
        unlink(mark);
        free(journal->folder);
        journal->folder = NULL;
    }
    return !error;
}

static bool path_of(int fd, char path[PATH_MAX])
{
    char name[32] = "/proc/self/cwd";
    if (fd != AT_FDCWD)
        sprintf(name, "/proc/self/fd/%d", fd);
    ssize_t size = readlink(name, path, PATH_MAX - 1);
    path[GREATER(size, 0)] = 0;
    return *path == '/';
}

/* Gives NAME, which starts from FOLDER, as a path without links. Its last part need not exist. */
static bool resolve(int folder, const char *name, bool follows, char path[PATH_MAX])
{
    char whole[2 * PATH_MAX + 2], next[PATH_MAX];
    *path = 0;
    if (strlen(name) >= PATH_MAX || (*name != '/' && !path_of(folder, path)))
        return false;
    for (int links = 0; links < MOST_LINKS; links++, name = next) {
        size_t size = sprintf(whole, "%s/%s", *name == '/' ? "" : path, name);
        while (size > 1 && whole[size - 1] == '/')
            whole[--size] = 0;
        char *last = strrchr(whole, '/') + 1;
        if (!*last || !strcmp(last, ".") || !strcmp(last, ".."))
            return realpath(whole, path);
        last[-1] = 0;
        if (!realpath(*whole ? whole : "/", path) || (size = strlen(path)) + strlen(last) + 2 > PATH_MAX)
            return false;
        sprintf(path + (size > 1 ? size : 0), "/%s", last);
        ssize_t target = follows ? readlink(path, next, PATH_MAX - 1) : -1;
        if (target < 0)
            return true;
        next[target] = path[size] = 0;
    }
    return false;
}

static int compare_files(const void *one, const void *other)
{
    return memcmp(one, other, offsetof(struct written, size));
}

/* Most writes are to a file that is new, or past its old end. They cost no more than an fstat. */
static void before_write(struct journal *journal, int fd, const struct stat *status, int64_t from, int64_t to)
{
    char path[PATH_MAX];
    struct written key = {.device = status->st_dev, .inode = status->st_ino};
    struct written **found = tfind(&key, &journal->written, compare_files), *file = found ? *found : NULL;
    bool is_kept = file;
    for (int64_t at = from; is_kept && at < LESSER(to, file->size); at += BLOCK - at % BLOCK)
        is_kept = file->kept[at / BLOCK];
    struct task task = {.path = path, .from = from, .to = to};
    if (is_kept || !path_of(fd, path) || !perform(journal, &task))
        return;
    if (!file) {
        *(file = allocate(sizeof *file + task.old_size / BLOCK + 1)) = key;
        file->size = task.old_size;
        tsearch(file, &journal->written, compare_files);
    }
    for (int64_t at = from; at < LESSER(to, file->size); at += BLOCK - at % BLOCK)
        file->kept[at / BLOCK] = true;
}

static void note(struct journal *journal, const struct change *change)
{
    char path[PATH_MAX], new_path[PATH_MAX];
    struct stat status;
    bool is_named = change->path && *change->path;
    bool loses_all = change->kind == CHANGE_REMOVE || change->kind == CHANGE_TRUNCATE;
    int64_t from = change->offset, size = loses_all ? INT64_MAX : LESSER(change->size, INT64_MAX);
    if (!is_named && (fstat(change->fd, &status) || !status.st_nlink))
        return;
    if (!is_named && change->kind != CHANGE_ATTRIBUTES) {
        if (!S_ISREG(status.st_mode))
            return;
        if (from < 0)
            from = fcntl(change->fd, F_GETFL) & O_APPEND ? status.st_size : lseek(change->fd, 0, SEEK_CUR);
        if (from >= 0)
            before_write(journal, change->fd, &status, from, from + LESSER(size, INT64_MAX - from));
        return;
    }
    struct task task = {.path = path, .from = GREATER(from, 0), .to = size};
    if (!(is_named ? resolve(change->fd, change->path, change->follows, path) : path_of(change->fd, path)))
        return;
    if (change->kind == CHANGE_RENAME && !resolve(change->new_fd, change->new_path, false, new_path))
        return;
    task.new_path = change->kind == CHANGE_RENAME ? new_path : NULL;
    bool changes_nothing = change->kind == CHANGE_CREATE && !lstat(path, &status);
    if (!changes_nothing && (task.new_path || !is_left_out(path)))
        perform(journal, &task);
}

static long note_in_all(const struct change *change)
{
    pthread_mutex_lock(&journal_lock);
    for (struct journal *journal = journals; journal < journals + MOST_JOURNALS; journal++)
        if (journal->folder)
            note(journal, change);
    pthread_mutex_unlock(&journal_lock);
    return 0;
}

static void hold(void)
{
    pthread_mutex_lock(&journal_lock);
}

static void release(void)
{
    pthread_mutex_unlock(&journal_lock);
}

void journals_forget(void)
{
    for (struct journal *journal = journals; journal < journals + MOST_JOURNALS; journal++) {
        free(journal->folder);
        tdestroy(journal->written, free);
        *journal = (struct journal){0};
    }
    buffer_free(&left_out);
}

void journal_add(const char *folder)
{
    if (!before_change)
        pthread_atfork(hold, release, release);
    before_change = note_in_all;
    struct journal *journal = journals;
    while (journal->folder && journal < journals + MOST_JOURNALS - 1)
        journal++;
    journal->folder = duplicate(folder);
}

void journal_leave_out(const char *prefix)
{
    buffer_add(&left_out, prefix, strlen(prefix) + 1);
}
