/* Mounts the host's files, and serves the kernel's requests with worker threads.
 *
 * A change of thread costs more than most requests do. So one worker serves request after request,
 * and hands over to another only when it must wait. */
#include "fuse/server.h"

#include <stdio.h>
#include <sys/mount.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <sys/wait.h>

/* The host's headers may be older than the guest's kernel. */
#define OPCODE_TMPFILE 51
#define HANDLE_KILLPRIV_V2 (1 << 28)

#define REQUEST_ROOM (LARGEST_TRANSFER + 4096)
#define MOST_IDLE_WORKERS 4
#define MOST_BACKGROUND 65535 /* past this, the kernel lets other requests overtake a release or a write-back */
#define READ_AHEAD_KB "512"

struct connection *proxy;
static int mount_points[2]; /* descriptors, which stay valid when the mounts are moved */
static size_t mount_count;

static _Thread_local struct volume *reading; /* whose requests this worker takes, while it may hand over */
static void *work(void *argument);

/* Any number of requests may wait for locks, so the last idle worker starts another. */
void hand_over(void)
{
    struct volume *volume = reading;
    if (!volume)
        return;
    reading = NULL;
    if (volume->idle_workers == 1)
        start_thread(work, volume, -1);
    else
        volume->idle_workers--;
    pthread_mutex_unlock(&volume->reading);
}

long proxy_wait(struct host_call *call)
{
    call->flags |= CALL_BLOCKS;
    return host_call(proxy, call);
}

static void send_to_kernel(struct volume *volume, uint64_t unique, int code, void *data, size_t size)
{
    struct fuse_out_header header = {.len = sizeof header + size, .error = code, .unique = unique};
    struct iovec parts[] = {{&header, sizeof header}, {data, size}};
    if (writev(volume->device, parts, COUNT(parts)) < 0 && errno != ENOENT) /* ENOENT: the request was aborted */
        die("the kernel refused a FUSE message: %s", strerror(errno));
}

void notify_kernel(struct volume *volume, int code, void *data, size_t size)
{
    send_to_kernel(volume, 0, code, data, size);
}

/* Write-backs are served in order, so any later request waits for them. A page that was written back
 * twice is queued only when its first write ends, which takes a second request. */
void await_write_back(void)
{
    struct statfs ignored;
    for (size_t i = 0; i < 2 * mount_count; i++)
        fstatfs(mount_points[i / 2], &ignored);
}

void drop_cached_range(struct node *node, off_t from, off_t size)
{
    struct fuse_notify_inval_inode_out range = {.ino = node_id(node), .off = from, .len = size};
    hand_over(); /* the kernel waits for the requests that it has made for those pages */
    notify_kernel(node->volume, FUSE_NOTIFY_INVAL_INODE, &range, sizeof range);
}

void drop_cached_data(struct node *node)
{
    drop_cached_range(node, 0, 0);
}

/* The kernel trusts the size that it last saw when it appends, copies a range or serves a mapping's fault.
 * FUSE has no message that corrects it, so the server looks the file up through its own mount. */
static void refresh_size(struct node *node)
{
    char path[PATH_MAX];
    struct stat ignored;
    hand_over();
    if (!node_path(node, NULL, path))
        fstatat(mount_points[0], path + 1, &ignored, AT_SYMLINK_NOFOLLOW);
}

static long do_init(struct operation *operation)
{
    const struct fuse_init_in *in = operation->in;
    struct fuse_init_out *out = operation->out;
    uint32_t wanted = FUSE_ASYNC_READ | FUSE_POSIX_LOCKS | FUSE_FLOCK_LOCKS | FUSE_ATOMIC_O_TRUNC |
                      FUSE_BIG_WRITES | FUSE_DONT_MASK | FUSE_PARALLEL_DIROPS | FUSE_HANDLE_KILLPRIV |
                      HANDLE_KILLPRIV_V2 | FUSE_MAX_PAGES;
    /* With FUSE_AUTO_INVAL_DATA, the kernel asks for a file's attributes before each read. */
    wanted |= operation->volume->cached ? FUSE_DO_READDIRPLUS | FUSE_READDIRPLUS_AUTO | FUSE_CACHE_SYMLINKS
                                        : FUSE_AUTO_INVAL_DATA;
    operation->volume->protocol = in->minor;
    *out = (struct fuse_init_out){
        .major = FUSE_KERNEL_VERSION, .minor = LESSER(in->minor, FUSE_KERNEL_MINOR_VERSION),
        .max_readahead = in->max_readahead, .flags = in->flags & wanted,
        .max_background = MOST_BACKGROUND, .congestion_threshold = MOST_BACKGROUND,
        .max_write = LARGEST_TRANSFER, .max_pages = LARGEST_TRANSFER / 4096, .time_gran = 1};
    return sizeof *out;
}

static long do_ioctl(struct operation *operation)
{
    (void)operation;
    return -ENOTTY;
}

/* A path must stay true while a call uses it, so a rename waits for such calls, and they for it. */
enum path_use { NO_PATHS, READS_PATHS, CHANGES_PATHS };
static pthread_rwlock_t paths = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

void paths_hold(void)
{
    pthread_rwlock_rdlock(&paths);
}

void paths_release(void)
{
    pthread_rwlock_unlock(&paths);
}

static const struct {
    fuse_handler *handle;
    enum path_use use;
} handlers[] = {
    [FUSE_INIT] = {do_init, NO_PATHS},
    [FUSE_LOOKUP] = {do_lookup, READS_PATHS},
    [FUSE_MKNOD] = {do_mknod, READS_PATHS},
    [FUSE_MKDIR] = {do_mkdir, READS_PATHS},
    [FUSE_SYMLINK] = {do_symlink, READS_PATHS},
    [FUSE_LINK] = {do_link, READS_PATHS},
    [FUSE_UNLINK] = {do_unlink, READS_PATHS},
    [FUSE_RMDIR] = {do_rmdir, READS_PATHS},
    [FUSE_RENAME] = {do_rename, CHANGES_PATHS},
    [FUSE_RENAME2] = {do_rename2, CHANGES_PATHS},
    [FUSE_GETATTR] = {do_getattr, READS_PATHS},
    [FUSE_SETATTR] = {do_setattr, READS_PATHS},
    [FUSE_ACCESS] = {do_access, READS_PATHS},
    [FUSE_READLINK] = {do_readlink, READS_PATHS},
    [FUSE_STATFS] = {do_statfs, READS_PATHS},
    [FUSE_GETXATTR] = {do_getxattr, READS_PATHS},
    [FUSE_SETXATTR] = {do_setxattr, READS_PATHS},
    [FUSE_LISTXATTR] = {do_listxattr, READS_PATHS},
    [FUSE_REMOVEXATTR] = {do_removexattr, READS_PATHS},
    [FUSE_OPEN] = {do_open, READS_PATHS},
    [FUSE_CREATE] = {do_create, READS_PATHS},
    [OPCODE_TMPFILE] = {do_tmpfile, READS_PATHS},
    [FUSE_OPENDIR] = {do_opendir, READS_PATHS},
    [FUSE_READDIR] = {do_readdir, NO_PATHS},
    [FUSE_READDIRPLUS] = {do_readdirplus, READS_PATHS},
    [FUSE_READ] = {do_read, NO_PATHS},
    [FUSE_WRITE] = {do_write, NO_PATHS},
    [FUSE_FSYNC] = {do_fsync, NO_PATHS},
    [FUSE_FSYNCDIR] = {do_fsync, NO_PATHS},
    [FUSE_FALLOCATE] = {do_fallocate, NO_PATHS},
    [FUSE_LSEEK] = {do_lseek, NO_PATHS},
    [FUSE_POLL] = {do_poll, NO_PATHS},
    [FUSE_IOCTL] = {do_ioctl, NO_PATHS},
    [FUSE_FLUSH] = {do_flush, NO_PATHS},
    [FUSE_GETLK] = {do_getlk, NO_PATHS},
    [FUSE_SETLK] = {do_setlk, NO_PATHS},
    [FUSE_SETLKW] = {do_setlkw, NO_PATHS},
};

static fuse_handler *fifo_handler(uint32_t opcode, const struct node *node)
{
    fuse_handler *handle = opcode == FUSE_OPEN    ? fifo_open
                           : opcode == FUSE_READ  ? fifo_read
                           : opcode == FUSE_WRITE ? fifo_write
                                                  : NULL;
    return handle && node->is_fifo_end ? handle : NULL;
}

static long perform(uint32_t opcode, struct operation *operation)
{
    if (fifo_handler(opcode, operation->node))
        return fifo_handler(opcode, operation->node)(operation);
    if (opcode >= COUNT(handlers) || !handlers[opcode].handle)
        return -ENOSYS; /* the kernel then does without, as for copy_file_range */
    enum path_use use = handlers[opcode].use;
    if (use != NO_PATHS)
        (use == CHANGES_PATHS ? pthread_rwlock_wrlock : pthread_rwlock_rdlock)(&paths);
    long result = handlers[opcode].handle(operation);
    if (use != NO_PATHS)
        pthread_rwlock_unlock(&paths);
    /* These wait for other requests, so no lock may be held. */
    if (operation->size_is_stale && result >= 0)
        refresh_size(operation->node);
    if (operation->data_is_stale)
        drop_cached_data(operation->node);
    return result;
}

static void reply(struct operation *operation, long result)
{
    send_to_kernel(operation->volume, operation->unique, LESSER(result, 0), operation->out,
                   GREATER(result, 0));
}

static pthread_mutex_t underway_lock = PTHREAD_MUTEX_INITIALIZER;

static void set_underway(struct operation *operation, bool underway)
{
    struct operation **slot = &operation->volume->underway;
    pthread_mutex_lock(&underway_lock);
    while (*slot && *slot != operation)
        slot = &(*slot)->next;
    *slot = underway ? operation : operation->next;
    pthread_mutex_unlock(&underway_lock);
}

/* As on a local disk, a signal interrupts only the wait for a lock or on a FIFO. */
static void interrupt(struct volume *volume, uint64_t unique)
{
    pthread_mutex_lock(&underway_lock);
    for (struct operation *each = volume->underway; each; each = each->next)
        if (each->unique == unique)
            host_cancel(proxy, &each->cancellation);
    pthread_mutex_unlock(&underway_lock);
}

/* These wait for no other process, and are done before the next request is read. That matters for a release,
 * which close() does not wait for: the host must drop its locks before it sees a later call. Nor does
 * munmap() wait for the write-back of a mapping. */
static bool perform_in_order(uint32_t opcode, struct operation *operation)
{
    const struct fuse_batch_forget_in *batch = operation->in;
    const struct fuse_forget_one *forgotten = (const void *)(batch + 1);
    switch (opcode) {
    case FUSE_FORGET:
        node_release(operation->node, ((const struct fuse_forget_in *)operation->in)->nlookup);
        return true;
    case FUSE_BATCH_FORGET:
        for (size_t i = 0; i < batch->count; i++)
            node_release(node_of(operation->volume, forgotten[i].nodeid), forgotten[i].nlookup);
        return true;
    case FUSE_INTERRUPT:
        interrupt(operation->volume, ((const struct fuse_interrupt_in *)operation->in)->unique);
        return true;
    case FUSE_RELEASE:
    case FUSE_RELEASEDIR:
        reply(operation, do_release(operation));
        return true;
    case FUSE_WRITE:
        if (!(((const struct fuse_write_in *)operation->in)->write_flags & FUSE_WRITE_CACHE))
            return false;
        reply(operation, do_write_back(operation));
        return true;
    default:
        return false;
    }
}

static struct operation next_operation(struct volume *volume, struct fuse_in_header *header, void *out)
{
    for (;;) {
        if (read(volume->device, header, REQUEST_ROOM) < 0) {
            if (errno != EINTR && errno != ENOENT)
                die("cannot read /dev/fuse: %s", strerror(errno));
            continue;
        }
        struct operation operation = {.volume = volume, .node = node_of(volume, header->nodeid),
                                      .unique = header->unique, .thread = header->pid, .in = header + 1, .out = out};
        if (!perform_in_order(header->opcode, &operation))
            return operation;
    }
}

static void serve_until_handed_over(struct volume *volume, struct fuse_in_header *header, void *out)
{
    do {
        reading = NULL; /* what is performed in order must not hand over */
        struct operation operation = next_operation(volume, header, out);
        reading = volume;
        bool waits = header->opcode == FUSE_SETLKW || fifo_handler(header->opcode, operation.node);
        if (waits)
            set_underway(&operation, true);
        long result = perform(header->opcode, &operation);
        if (waits)
            set_underway(&operation, false);
        reply(&operation, result);
    } while (reading);
}

static void *work(void *argument)
{
    struct volume *volume = argument;
    struct fuse_in_header *header = resize(NULL, REQUEST_ROOM);
    void *out = resize(NULL, LARGEST_TRANSFER);
    do {
        pthread_mutex_lock(&volume->reading);
        serve_until_handed_over(volume, header, out);
    } while (volume->idle_workers < MOST_IDLE_WORKERS && ++volume->idle_workers);
    free(header);
    free(out);
    return NULL;
}

static void on_proxy_signal(void *owner, int number, int code)
{
    (void)owner, (void)code;
    if (number == SIGKILL)
        die("the host's file proxy has ended");
}

static _Noreturn void serve(int port, struct volume *volumes, size_t count)
{
    struct stat root;
    proxy = connection_open(port, on_proxy_signal, NULL);
    connection_watch(proxy, fifo_readiness_changed);
    connection_before_sleep(proxy, hand_over);
    if (PROXY(SYS_stat, TEXT("/"), OUTPUT(&root, sizeof root)))
        die("the host's file proxy does not answer");
    for (struct volume *volume = volumes; volume < volumes + count; volume++) {
        volume->root = (struct node){.volume = volume, .type = S_IFDIR, .device = root.st_dev};
        volume->idle_workers = 1;
        MUST(-pthread_mutex_init(&volume->reading, NULL));
        start_thread(work, volume, -1);
    }
    bounce_serve();
}

static int mount_at(const char *target)
{
    char options[128];
    int device = open("/dev/fuse", O_RDWR | O_CLOEXEC);
    snprintf(options, sizeof options, "fd=%d,rootmode=%o,user_id=0,group_id=0,allow_other,max_read=%d",
             device, S_IFDIR, LARGEST_TRANSFER);
    if (device < 0 || mkdir(target, 0755) || mount("host", target, "fuse.osvhpc", MS_NOSUID | MS_NODEV, options))
        die("cannot mount the host's files by FUSE: %s", strerror(errno));
    MUST(mount_points[mount_count++] = open(target, O_PATH | O_CLOEXEC));
    return device;
}

static void *watch_server(void *process)
{
    int status;
    MUST(waitpid((intptr_t)process, &status, 0));
    die("its FUSE server ended with status %d", shell_status(status));
}

/* The server is a separate process, because the runtime uses the mount itself, and a process that
 * waits for an answer from its own threads cannot be killed. */
void fuse_mount_host(int port, const char *working, const char *software)
{
    struct volume volumes[] = {{.device = mount_at(working)}, {.device = mount_at(software), .cached = true}};
    pid_t server = fork();
    MUST(server);
    if (!server)
        serve(port, volumes, mount_count);
    close(port);
    for (size_t i = 0; i < mount_count; i++)
        close(volumes[i].device);
    start_thread(watch_server, (void *)(intptr_t)server, -1);

    struct stat root;
    char path[64];
    MUST(stat(working, &root));
    snprintf(path, sizeof path, "/sys/class/bdi/%u:%u/read_ahead_kb", major(root.st_dev), minor(root.st_dev));
    tune(path, READ_AHEAD_KB);
}
