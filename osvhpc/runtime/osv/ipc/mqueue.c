/* POSIX message queues, which OSv lacks. */
#include <mqueue.h>
#include <poll.h>

#include "host/connection.h"
#include "ipc/mqueue.h"
#include "mm/mm.h"

#define MOST_QUEUES 256 /* Linux's defaults, which the administrator may exceed */
#define MOST_MESSAGES 10
#define LARGEST_MESSAGE 8192
#define MOST_MESSAGES_FOR_ROOT 65536
#define LARGEST_MESSAGE_FOR_ROOT (16 << 20)
#define PRIORITIES 32768

struct mqueue_message {
    struct mqueue_message *next;
    unsigned priority;
    size_t size;
    char text[];
};

/* A process that has polled a queue. All of them are woken when any queue changes. */
struct poller {
    struct poller *next;
    struct rank *rank;
};

static struct mqueue *named;
static struct poller *pollers;

static struct mqueue **find_name(const char *name)
{
    struct mqueue **slot = &named;
    while (*slot && strcmp((*slot)->name, name))
        slot = &(*slot)->next;
    return slot;
}

static struct poller **find_poller(struct rank *rank)
{
    struct poller **slot = &pollers;
    while (*slot && (*slot)->rank != rank)
        slot = &(*slot)->next;
    return slot;
}

void mqueue_wake_pollers(void)
{
    for (struct poller *poller = pollers; poller; poller = poller->next)
        connection_wake_pollers(poller->rank->connection);
}

void mqueue_add_poller(struct rank *rank)
{
    struct poller **slot = find_poller(rank);
    if (!*slot)
        (*slot = allocate(sizeof **slot))->rank = rank;
}

void mqueue_leave(struct rank *rank)
{
    struct poller **slot = find_poller(rank), *poller = *slot;
    if (poller)
        *slot = poller->next;
    free(poller);
}

static void drop(struct mqueue *queue)
{
    if (--queue->references)
        return;
    for (struct mqueue_message *message; (message = queue->messages); free(message))
        queue->messages = message->next;
    free(queue);
}

/* What one mq_open made. */
struct description {
    struct mqueue *queue;
    int references;
    off_t offset;
};

static long read_summary(struct task *task, struct file *file, struct buffer *to, size_t size)
{
    struct description *description = file->object;
    struct mqueue *queue = description->queue;
    struct buffer text = {0};
    size_t bytes = 0;
    (void)task;
    pthread_mutex_lock(&ipc_lock);
    for (struct mqueue_message *message = queue->messages; message; message = message->next)
        bytes += message->size;
    buffer_print(&text, "QSIZE:%-10lu NOTIFY:%-5d SIGNO:%-5d NOTIFY_PID:%-6d\n", bytes, queue->notice.how,
                 queue->notice.signal, queue->notice.pid);
    buffer_drop(&text, LESSER((size_t)description->offset, text.size));
    buffer_add(to, text.data, LESSER(size, text.size));
    description->offset += to->size;
    pthread_mutex_unlock(&ipc_lock);
    buffer_free(&text);
    return 0;
}

static short events(struct task *task, struct file *file)
{
    struct mqueue *queue = mqueue_of(file);
    pthread_mutex_lock(&ipc_lock);
    mqueue_add_poller(task->rank);
    short ready = (queue->count ? POLLIN | POLLRDNORM : 0) | (queue->count < queue->capacity ? POLLOUT | POLLWRNORM : 0);
    file->changes = queue->changes;
    pthread_mutex_unlock(&ipc_lock);
    return ready;
}

static void hold(struct file *file)
{
    pthread_mutex_lock(&ipc_lock);
    ((struct description *)file->object)->references++;
    pthread_mutex_unlock(&ipc_lock);
}

static void release(struct rank *rank, struct file *file)
{
    struct description *description = file->object;
    pthread_mutex_lock(&ipc_lock);
    mqueue_cancel_notice(rank, description->queue);
    if (!--description->references) {
        drop(description->queue);
        free(description);
    }
    pthread_mutex_unlock(&ipc_lock);
}

static const struct file_operations operations = {.read = read_summary, .events = events, .hold = hold, .release = release};

struct mqueue *mqueue_of(const struct file *file)
{
    return file && file->operations == &operations ? ((struct description *)file->object)->queue : NULL;
}

static long copy_name(struct task *task, char name[NAME_MAX + 1], uint64_t from)
{
    long error = copy_string(task, name, from, NAME_MAX + 1);
    if (error || !*name)
        return error ?: -ENOENT;
    return strchr(name, '/') || !strcmp(name, ".") || !strcmp(name, "..") ? -EACCES : 0;
}

static long create(struct rank *rank, const char *name, mode_t mode, const struct mq_attr *wanted)
{
    int others = 0;
    for (struct mqueue *queue = named; queue; queue = queue->next)
        others++;
    if (others >= MOST_QUEUES && rank->uid)
        return -ENOSPC;
    if (wanted->mq_maxmsg <= 0 || wanted->mq_maxmsg > (rank->uid ? MOST_MESSAGES : MOST_MESSAGES_FOR_ROOT) ||
        wanted->mq_msgsize <= 0 || wanted->mq_msgsize > (rank->uid ? LARGEST_MESSAGE : LARGEST_MESSAGE_FOR_ROOT))
        return -EINVAL;
    struct mqueue *queue = allocate(sizeof *queue);
    *queue = (struct mqueue){.next = named, .references = 1, .mode = mode, .capacity = wanted->mq_maxmsg,
                             .largest = wanted->mq_msgsize};
    strcpy(queue->name, name);
    named = queue;
    return 0;
}

static long check_existing(struct rank *rank, const struct mqueue *queue, int flags)
{
    static const mode_t needs[] = {S_IRUSR, S_IWUSR, S_IRUSR | S_IWUSR};
    if (flags & O_CREAT && flags & O_EXCL)
        return -EEXIST;
    if ((flags & O_ACCMODE) == O_ACCMODE)
        return -EINVAL;
    return rank->uid && needs[flags & O_ACCMODE] & ~queue->mode ? -EACCES : 0;
}

/* Reading the umask means setting it. Meanwhile the strictest one is in force. */
static mode_t umask_of(struct task *task)
{
    long mask = HOST(task, SYS_umask, VALUE(077));
    if (mask != 077)
        HOST(task, SYS_umask, VALUE(mask));
    return mask;
}

long syscall_mq_open(struct task *task, const uint64_t *arg)
{
    char name[NAME_MAX + 1];
    struct mq_attr wanted = {.mq_maxmsg = MOST_MESSAGES, .mq_msgsize = LARGEST_MESSAGE};
    int flags = arg[1];
    long error = (arg[3] ? copy_in(task, &wanted, arg[3], sizeof wanted) : 0) ?: copy_name(task, name, arg[0]);
    if (error)
        return error;
    mode_t mode = flags & O_CREAT ? arg[2] & 0777 & ~umask_of(task) : 0;
    pthread_mutex_lock(&ipc_lock);
    struct mqueue *queue = *find_name(name);
    if (queue)
        error = check_existing(task->rank, queue, flags);
    else
        error = flags & O_CREAT ? create(task->rank, name, mode, &wanted) : -ENOENT;
    if (!error)
        (queue = *find_name(name))->references++;
    pthread_mutex_unlock(&ipc_lock);
    if (error)
        return error;
    struct description *description = allocate(sizeof *description);
    *description = (struct description){.queue = queue, .references = 1};
    struct file *file = file_for_object(&operations, description, flags);
    file->status.st_mode = queue->mode;
    file->status.st_uid = task->rank->uid;
    file->status.st_gid = task->rank->gid;
    return descriptor_add(task, file, 0, true);
}

long syscall_mq_unlink(struct task *task, const uint64_t *arg)
{
    char name[NAME_MAX + 1];
    long error = copy_name(task, name, arg[0]);
    if (error)
        return error;
    pthread_mutex_lock(&ipc_lock);
    struct mqueue **slot = find_name(name), *queue = *slot;
    error = queue ? 0 : -ENOENT;
    if (queue) {
        *slot = queue->next;
        drop(queue);
    }
    pthread_mutex_unlock(&ipc_lock);
    return error;
}

/* Waits until the queue has other than UNWANTED messages, and notes that the caller changes it. */
static long await_other_than(struct task *task, struct file *file, long unwanted, int64_t deadline)
{
    struct mqueue *queue = mqueue_of(file);
    for (bool in_time = true; queue->count == unwanted; in_time = ipc_sleep(task, queue, deadline)) {
        if (file->flags & O_NONBLOCK)
            return -EAGAIN;
        if (task_interrupted(task) || !in_time)
            return in_time ? -ERESTART_IF_ASKED : -ETIMEDOUT;
    }
    queue->changes++;
    ipc_wake(queue);
    mqueue_wake_pollers();
    return 0;
}

static void insert(struct mqueue *queue, struct mqueue_message *message)
{
    struct mqueue_message **slot = &queue->messages;
    while (*slot && (*slot)->priority >= message->priority)
        slot = &(*slot)->next;
    message->next = *slot;
    *slot = message;
    queue->count++;
}

long syscall_mq_timedsend(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    struct mqueue *queue = mqueue_of(file);
    struct mqueue_notice notice = {0};
    int64_t deadline;
    long error = clock_deadline(task, arg[4], CLOCK_REALTIME, true, &deadline);
    if (error || (unsigned)arg[3] >= PRIORITIES)
        return error ?: -EINVAL;
    if (!queue || (file->flags & O_ACCMODE) == O_RDONLY)
        return -EBADF;
    if (arg[2] > queue->largest)
        return -EMSGSIZE;
    struct mqueue_message *message = allocate(sizeof *message + arg[2]);
    *message = (struct mqueue_message){.priority = arg[3], .size = arg[2]};
    error = copy_in(task, message->text, arg[1], arg[2]);
    pthread_mutex_lock(&ipc_lock);
    if (!error && !(error = await_other_than(task, file, queue->capacity, deadline))) {
        if (queue->count == queue->receivers) /* the queue is empty, but for what they will take */
            notice = mqueue_take_notice(queue);
        insert(queue, message);
    }
    pthread_mutex_unlock(&ipc_lock);
    if (error)
        free(message);
    mqueue_signal(task, &notice);
    return error;
}

long syscall_mq_timedreceive(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    struct mqueue *queue = mqueue_of(file);
    int64_t deadline;
    long result = clock_deadline(task, arg[4], CLOCK_REALTIME, true, &deadline);
    if (result || !queue || (file->flags & O_ACCMODE) == O_WRONLY)
        return result ?: -EBADF;
    if (arg[2] < queue->largest)
        return -EMSGSIZE;
    pthread_mutex_lock(&ipc_lock);
    queue->receivers++;
    result = await_other_than(task, file, 0, deadline);
    queue->receivers--;
    struct mqueue_message *message = result ? NULL : queue->messages;
    if (message) {
        queue->messages = message->next;
        queue->count--;
    }
    pthread_mutex_unlock(&ipc_lock);
    if (message && arg[3])
        result = copy_out(task, arg[3], &message->priority, sizeof message->priority);
    result = result ?: copy_out(task, arg[1], message->text, message->size) ?: (long)message->size;
    free(message);
    return result;
}

long syscall_mq_getsetattr(struct task *task, const uint64_t *arg)
{
    struct file *file = file_get(task, arg[0]);
    struct mqueue *queue = mqueue_of(file);
    struct mq_attr wanted = {0};
    if (arg[1] && copy_in(task, &wanted, arg[1], sizeof wanted))
        return -EFAULT;
    if (wanted.mq_flags & ~O_NONBLOCK)
        return -EINVAL;
    if (!queue)
        return -EBADF;
    pthread_mutex_lock(&ipc_lock);
    struct mq_attr old = {.mq_flags = file->flags & O_NONBLOCK, .mq_maxmsg = queue->capacity,
                          .mq_msgsize = queue->largest, .mq_curmsgs = queue->count};
    pthread_mutex_unlock(&ipc_lock);
    if (arg[1])
        file->flags = (file->flags & ~O_NONBLOCK) | wanted.mq_flags;
    return arg[2] ? copy_out(task, arg[2], &old, sizeof old) : 0;
}
