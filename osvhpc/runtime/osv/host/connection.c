/* OSv cannot write to the host's files. A rank's proxy can, so calls are sent to it. */
#include "host/connection.h"

#include <sys/signalfd.h>
#include <sys/stat.h>
#include <x86intrin.h>

#include "fs/local/local.h"
#include "mm/mm.h"
#include "host/virtio_serial.h"

#define SPIN_TICKS 1000000 /* about as long as an interrupt would take */
#define LARGEST_MESSAGE (8 << 20) /* six buffers of 1 MiB, and a struct stat */
#define MOST_HOST_DESCRIPTORS (1 << 20)

struct pending {
    struct pending *next;
    struct task *task;
    uint32_t tag;
    bool answered;
    long result;
    struct buffer data;
};

struct readiness {
    short events;
    unsigned changes;
    uint64_t latest;
};

struct arriving {
    struct wire_message message;
    size_t header_size;
    struct buffer data;
};

struct connection {
    struct rank *rank;
    unsigned port;
    uint32_t last_tag; /* under the rank's lock, as all sending is */
    bool mailbox_taken; /* likewise */

    struct arriving arriving; /* only the interrupt thread uses this */

    pthread_mutex_t lock; /* the interrupt thread takes this one, and never the rank's */
    bool broken;
    struct pending *pending;
    struct task *pollers;
    struct buffer signals;
    struct readiness *ready;
    size_t ready_count;
};

static void wake_pollers(struct connection *connection)
{
    for (struct task *task = connection->pollers; task; task = task->next_poller)
        task_wake(task);
}

static void note_ready(struct connection *connection, size_t host, uint64_t report)
{
    if (host >= connection->ready_count) {
        size_t count = 2 * host + 16;
        connection->ready = resize(connection->ready, count * sizeof *connection->ready);
        memset(connection->ready + connection->ready_count, 0,
               (count - connection->ready_count) * sizeof *connection->ready);
        connection->ready_count = count;
    }
    /* The mailbox and the serial port can overtake each other, so this report may be outdated. */
    if (report < connection->ready[host].latest)
        return;
    connection->ready[host] = (struct readiness){report, connection->ready[host].changes + 1, report};
    wake_pollers(connection);
}

/* Takes the data. */
static void handle_message(struct connection *connection, const struct wire_message *message, struct buffer *data)
{
    pthread_mutex_lock(&connection->lock);
    if (message->kind == MESSAGE_READY) {
        note_ready(connection, message->subject, message->value);
    } else if (message->kind == MESSAGE_SIGNAL) {
        buffer_add(&connection->signals, data->data, data->size);
        task_wake(connection->rank->supervisor);
    } else {
        for (struct pending *call = connection->pending; call; call = call->next) {
            if (call->tag != message->subject || call->answered)
                continue;
            call->answered = true;
            call->result = message->value;
            call->data = *data;
            *data = (struct buffer){0};
            task_wake(call->task);
        }
    }
    pthread_mutex_unlock(&connection->lock);
    buffer_free(data);
}

static bool is_well_formed(const struct wire_message *message)
{
    if (message->kind == MESSAGE_READY)
        return !message->size && (uint64_t)message->subject < MOST_HOST_DESCRIPTORS;
    if (message->kind == MESSAGE_SIGNAL)
        return message->size == sizeof(struct signalfd_siginfo);
    return message->kind == MESSAGE_REPLY && message->size <= LARGEST_MESSAGE;
}

static void mark_broken(struct connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    connection->broken = true;
    for (struct pending *call = connection->pending; call; call = call->next)
        task_wake(call->task);
    task_wake(connection->rank->supervisor);
    pthread_mutex_unlock(&connection->lock);
}

/* False once a malformed message has come, since the start of the next one is then unknown. */
static bool parse_messages(struct connection *connection, struct arriving *next, const char *data, size_t size)
{
    for (size_t part; size; size -= part, data += part) {
        if (next->header_size < sizeof next->message) {
            part = LESSER(size, sizeof next->message - next->header_size);
            memcpy((char *)&next->message + next->header_size, data, part);
            if ((next->header_size += part) < sizeof next->message)
                continue;
            if (!is_well_formed(&next->message)) {
                next->header_size = 0;
                return false;
            }
            next->data.capacity = next->message.size + 1;
            next->data.data = resize(NULL, next->data.capacity);
        } else {
            part = LESSER(size, next->message.size - next->data.size);
            buffer_add(&next->data, data, part);
        }
        if (next->data.size == next->message.size) {
            handle_message(connection, &next->message, &next->data);
            next->header_size = 0;
        }
    }
    return true;
}

static void receive(void *owner, const void *data, size_t size)
{
    struct connection *connection = owner;
    if (!data || connection_broken(connection) || !parse_messages(connection, &connection->arriving, data, size))
        mark_broken(connection);
}

struct connection *connection_open(struct rank *rank, unsigned port)
{
    struct connection *connection = allocate(sizeof *connection);
    connection->rank = rank;
    connection->port = port;
    pthread_mutex_init(&connection->lock, NULL);
    if (!port || port_open(port, receive, connection))
        return connection;
    free(connection);
    return NULL;
}

bool connection_has_proxy(struct connection *connection)
{
    return connection->port;
}

bool connection_await_host(struct connection *connection)
{
    return !connection->port || port_await_host(connection->port);
}

void connection_close(struct connection *connection)
{
    if (connection->port)
        port_close(connection->port);
    buffer_free(&connection->arriving.data);
    buffer_free(&connection->signals);
    pthread_mutex_destroy(&connection->lock);
    free(connection->ready);
    free(connection);
}

bool connection_broken(struct connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    bool broken = connection->broken;
    pthread_mutex_unlock(&connection->lock);
    return broken;
}

static void send_call(struct connection *connection, const struct host_call *call, uint32_t tag, int flags)
{
    struct wire_call header = {.tag = tag, .number = call->number, .trimmed = call->trimmed,
                               .flags = flags | call->flags | (call->opened ? CALL_OPENS : 0)};
    struct buffer message = {0};
    for (int i = 0; i < 6; i++) {
        header.value[i] = call->arg[i].value;
        header.input[i] = call->arg[i].input_size;
        header.output[i] = call->arg[i].output_size;
    }
    buffer_add(&message, &header, sizeof header);
    for (int i = 0; i < 6; i++)
        buffer_add(&message, call->arg[i].input, call->arg[i].input_size);
    port_write(connection->port, message.data, message.size);
    buffer_free(&message);
}

void host_tell(struct connection *connection, const struct host_call *call)
{
    if (connection->port)
        send_call(connection, call, 0, 0);
    else
        no_proxy_report(connection->rank, call);
}

static void read_mailbox(struct connection *connection, const struct mailbox *mailbox)
{
    struct arriving next = {0};
    uint32_t size = *(const volatile uint32_t *)&mailbox->head.size;
    if (!parse_messages(connection, &next, mailbox->messages, LESSER(size, sizeof mailbox->messages)) || next.header_size)
        mark_broken(connection);
    buffer_free(&next.data);
}

/* Spins on the mailbox for a moment. A later reply comes through the serial port. */
static void call_by_mailbox(struct connection *connection, const struct host_call *call, uint32_t tag,
                            struct mailbox *mailbox)
{
    volatile uint32_t *answered = &mailbox->head.tag;
    connection->mailbox_taken = true;
    *answered = 0; /* an earlier rank had this port, and the same tags */
    send_call(connection, call, tag, CALL_MAILBOX);
    pthread_mutex_unlock(&connection->rank->lock);
    for (uint64_t start = __rdtsc(); *answered != tag && __rdtsc() - start < SPIN_TICKS;)
        continue;
    pthread_mutex_lock(&connection->rank->lock);
    if (*answered == tag && bounce_mailbox(connection->rank, connection->port))
        read_mailbox(connection, mailbox);
    else
        host_tell(connection, &(struct host_call){.number = CALL_REPEAT, .arg = {VALUE(tag)}});
    connection->mailbox_taken = false;
}

static long unpack_reply(struct task *task, const struct host_call *call, struct pending *reply)
{
    const char *from = reply->data.data, *end = from + reply->data.size;
    if (call->opened) {
        if (reply->data.size < sizeof *call->opened)
            return -EIO;
        memcpy(call->opened, from, sizeof *call->opened);
        from += sizeof *call->opened;
    }
    for (int i = 0; i < 6; i++) {
        const struct host_argument *arg = &call->arg[i];
        size_t size = arg->output_size;
        if (call->trimmed == i + 1)
            size = LESSER(size, (size_t)reply->result);
        if (size > (size_t)(end - from))
            return -EIO;
        if (arg->in_rank && copy_out(task, (uint64_t)arg->output, from, size))
            return -EFAULT;
        if (!arg->in_rank && size)
            memcpy(arg->output, from, size);
        from += size;
    }
    return reply->result;
}

long host_call(struct task *task, const struct host_call *call)
{
    return task->rank->view ? local_route(task, call) : connection_call(task, call);
}

long connection_call(struct task *task, const struct host_call *call)
{
    struct connection *connection = task->rank->connection;
    struct pending pending = {.task = task, .result = -EIO};
    bool cancelled = false, outlives_rank = !task->tid; /* the supervisor, or a helper task */
    while (!(pending.tag = ++connection->last_tag))
        continue;

    pthread_mutex_lock(&connection->lock);
    pending.next = connection->pending;
    connection->pending = &pending;
    pthread_mutex_unlock(&connection->lock);
    bool may_spin = !connection->mailbox_taken && !(call->flags & CALL_BLOCKS);
    struct mailbox *mailbox = may_spin ? bounce_mailbox(task->rank, connection->port) : NULL;
    if (mailbox)
        call_by_mailbox(connection, call, pending.tag, mailbox);
    else
        send_call(connection, call, pending.tag, 0);

    pthread_mutex_lock(&connection->lock);
    while (!pending.answered && !connection->broken && (!task->rank->ending || outlives_rank)) {
        pthread_mutex_unlock(&connection->lock);
        if (call->flags & CALL_BLOCKS && task_interrupted(task) && !cancelled) {
            host_tell(connection, &(struct host_call){.number = CALL_CANCEL, .arg = {VALUE(pending.tag)}});
            cancelled = true;
        }
        task_sleep(task, NEVER);
        pthread_mutex_lock(&connection->lock);
    }
    struct pending **place = &connection->pending;
    while (*place != &pending)
        place = &(*place)->next;
    *place = pending.next;
    pthread_mutex_unlock(&connection->lock);

    long result = pending.result < 0 ? pending.result : unpack_reply(task, call, &pending);
    buffer_free(&pending.data);
    return result == -EINTR ? -ERESTART_IF_ASKED : result;
}

bool connection_take_signal(struct connection *connection, siginfo_t *info)
{
    struct signalfd_siginfo from;
    pthread_mutex_lock(&connection->lock);
    bool found = connection->signals.size >= sizeof from;
    if (found) {
        memcpy(&from, connection->signals.data, sizeof from);
        buffer_drop(&connection->signals, sizeof from);
        *info = (siginfo_t){.si_signo = from.ssi_signo, .si_code = from.ssi_code};
        info->si_pid = from.ssi_pid;
        info->si_uid = from.ssi_uid;
        if (from.ssi_signo == SIGCHLD && from.ssi_code > 0)
            info->si_status = from.ssi_status;
        else
            info->si_ptr = (void *)from.ssi_ptr;
    }
    pthread_mutex_unlock(&connection->lock);
    return found;
}

short connection_events(struct connection *connection, int host, unsigned *changes)
{
    struct readiness ready = {0};
    pthread_mutex_lock(&connection->lock);
    if ((size_t)host < connection->ready_count)
        ready = connection->ready[host];
    pthread_mutex_unlock(&connection->lock);
    if (changes)
        *changes = ready.changes;
    return ready.events;
}

void connection_add_poller(struct task *task)
{
    struct connection *connection = task->rank->connection;
    pthread_mutex_lock(&connection->lock);
    task->next_poller = connection->pollers;
    connection->pollers = task;
    pthread_mutex_unlock(&connection->lock);
}

void connection_remove_poller(struct task *task)
{
    struct connection *connection = task->rank->connection;
    pthread_mutex_lock(&connection->lock);
    struct task **place = &connection->pollers;
    while (*place != task)
        place = &(*place)->next_poller;
    *place = task->next_poller;
    pthread_mutex_unlock(&connection->lock);
}

void connection_wake_pollers(struct connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    wake_pollers(connection);
    pthread_mutex_unlock(&connection->lock);
}
