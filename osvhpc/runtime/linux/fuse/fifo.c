/* The kernel serves a FIFO by itself and tells FUSE nothing, so its two ends would meet only within
 * this guest. So a thread that is opening a FIFO is shown a regular file instead, a new one for each
 * open. The server then gets every open, read, write and poll, and makes it on the host's FIFO. */
#include "fuse/server.h"

#include <poll.h>
#include <sched.h>
#include <stdio.h>

#define OPENAT2 437 /* the host's headers may be older than the guest's kernel */
#define OPEN_AS_STREAM (1 << 4)
#define ALWAYS_READY (POLLIN | POLLOUT | POLLRDNORM | POLLWRNORM)

/* An open FIFO that someone has polled. */
struct watch {
    struct watch *next;
    struct handle *handle;
    uint64_t kernel_handle;
    unsigned events;
};

static pthread_mutex_t watches_lock = PTHREAD_MUTEX_INITIALIZER;
static struct watch *watches;

/* A lookup does not say what it is for, but /proc shows the system call of a thread that waits. */
bool fifo_is_being_opened(pid_t thread)
{
    char path[32];
    struct buffer text = {0};
    unsigned long number = -1, second = 0, third = 0;
    snprintf(path, sizeof path, "/proc/%d/syscall", thread);
    hand_over(); /* reading it can wait for an exec, which waits for its own requests */
    while (buffer_read_file(&text, path) && after(text.data, "running")) {
        buffer_free(&text);
        usleep(100);
    }
    sscanf(text.data ?: "", "%lu %*x %lx %lx", &number, &second, &third);
    buffer_free(&text);
    return number == SYS_open     ? !(second & O_PATH)
           : number == SYS_openat ? !(third & O_PATH)
                                  : number == SYS_creat || number == OPENAT2;
}

static long wait_interruptibly(struct operation *operation, struct host_call *call)
{
    call->cancellation = &operation->cancellation;
    return proxy_wait(call);
}

long fifo_open(struct operation *operation)
{
    const struct fuse_open_in *in = operation->in;
    struct fuse_open_out *out = operation->out;
    struct location at;
    struct stat status;
    paths_hold(); /* only until the path is known: the other end may take long to come */
    long number = locate(operation->node, &at);
    paths_release();
    if (!number) {
        struct host_call *call =
            CALL(SYS_openat, NUMBER(AT_FDCWD), TEXT(at.path), NUMBER(in->flags & (O_ACCMODE | O_NONBLOCK)));
        call->flags = CALL_OPENS;
        call->opened = &status;
        number = wait_interruptibly(operation, call);
    }
    if ((number = location_done(&at, number)) < 0)
        return number;
    if (!S_ISFIFO(status.st_mode)) {
        proxy_close(number);
        return -ESTALE;
    }
    struct handle *handle = allocate(sizeof *handle);
    handle->descriptor = descriptor_add(operation->node, number, (in->flags & O_ACCMODE) | UNSHARED, NULL);
    handle->nonblocking = in->flags & O_NONBLOCK;
    *out = (struct fuse_open_out){.fh = (uintptr_t)handle,
                                  .open_flags = FOPEN_DIRECT_IO | FOPEN_NONSEEKABLE | OPEN_AS_STREAM};
    return sizeof *out;
}

/* fcntl does not reach the server, but each read and write carries the file's flags. */
static long follow_flags(struct handle *handle, uint32_t flags)
{
    bool wanted = flags & O_NONBLOCK;
    if (atomic_exchange(&handle->nonblocking, wanted) == wanted)
        return 0;
    return PROXY(SYS_fcntl, NUMBER(handle->descriptor->number), NUMBER(F_SETFL), NUMBER(flags & O_NONBLOCK));
}

long fifo_read(struct operation *operation)
{
    const struct fuse_read_in *in = operation->in;
    size_t size = LESSER(in->size, LARGEST_TRANSFER);
    return follow_flags(HANDLE(in), in->flags)
               ?: wait_interruptibly(operation, CALL(SYS_read, NUMBER(HANDLE(in)->descriptor->number),
                                                     OUTPUT_UP_TO(operation->out, size), NUMBER(size)));
}

long fifo_write(struct operation *operation)
{
    const struct fuse_write_in *in = operation->in;
    struct fuse_write_out *out = operation->out;
    long done = follow_flags(HANDLE(in), in->flags)
                    ?: wait_interruptibly(operation, CALL(SYS_write, NUMBER(HANDLE(in)->descriptor->number),
                                                          INPUT(in + 1, in->size), NUMBER(in->size)));
    if (done == -EPIPE)
        syscall(SYS_tkill, operation->thread, SIGPIPE);
    *out = (struct fuse_write_out){.size = done};
    return done < 0 ? done : (long)sizeof *out;
}

static struct watch **slot_of(int number)
{
    struct watch **slot = &watches;
    while (*slot && (*slot)->handle->descriptor->number != number)
        slot = &(*slot)->next;
    return slot;
}

void fifo_readiness_changed(int number, unsigned events)
{
    pthread_mutex_lock(&watches_lock);
    struct watch *watch = *slot_of(number);
    if (watch && watch->events != events) {
        struct fuse_notify_poll_wakeup_out wakeup = {watch->kernel_handle};
        watch->events = events;
        notify_kernel(watch->handle->descriptor->node->volume, FUSE_NOTIFY_POLL, &wakeup, sizeof wakeup);
    }
    pthread_mutex_unlock(&watches_lock);
}

/* The proxy reports a descriptor's readiness just before it replies to CALL_WATCH. */
long do_poll(struct operation *operation)
{
    const struct fuse_poll_in *in = operation->in;
    struct fuse_poll_out *out = operation->out;
    int number = HANDLE(in)->descriptor->number;
    *out = (struct fuse_poll_out){.revents = ALWAYS_READY};
    if (!operation->node->is_fifo_end)
        return sizeof *out;
    pthread_mutex_lock(&watches_lock);
    struct watch **slot = slot_of(number), *watch = *slot;
    if (!watch)
        *(watch = *slot = allocate(sizeof *watch)) = (struct watch){.handle = HANDLE(in), .kernel_handle = in->kh};
    pthread_mutex_unlock(&watches_lock);
    long error = PROXY(CALL_WATCH, NUMBER(number), NUMBER(ALWAYS_READY));
    pthread_mutex_lock(&watches_lock);
    out->revents = watch->events;
    pthread_mutex_unlock(&watches_lock);
    return error ?: (long)sizeof *out;
}

void fifo_close(struct handle *handle)
{
    pthread_mutex_lock(&watches_lock);
    struct watch **slot = slot_of(handle->descriptor->number), *watch = *slot;
    if (watch)
        *slot = watch->next;
    pthread_mutex_unlock(&watches_lock);
    free(watch);
}
