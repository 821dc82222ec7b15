/* A connection to a proxy on the host, which makes system calls there: a rank proxy, for the
 * launcher's descriptors, or the guest's file proxy. */
#include <sys/signalfd.h>

#include "guest.h"

#define HOLD_SECONDS 3

struct pending {
    struct pending *next;
    void *output;
    uint32_t room, tag;
    bool trimmed, answered;
    long result;
    pthread_cond_t done;
};

struct connection {
    int port;
    signal_receiver *receiver;
    readiness_receiver *_Atomic watcher;
    void *owner;
    atomic_int users; /* whoever opened it, and its receiving thread */
    pthread_mutex_t sending, lock;
    uint32_t last_tag;
    struct pending *pending;
    bool broken;
    char input[65536]; /* what has been read, from start to end */
    size_t start, end;
};

/* Every call holds this for reading, so that connections_hold can wait for all of them to end. */
static pthread_rwlock_t calls = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static bool held;

bool connections_hold(void)
{
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += HOLD_SECONDS;
    return held = held || !pthread_rwlock_timedwrlock(&calls, &limit);
}

void connections_release(void)
{
    if (held)
        pthread_rwlock_unlock(&calls);
    held = false;
}

static bool take(struct connection *connection, void *to, size_t size)
{
    for (size_t part; size; size -= part, to = (char *)to + part) {
        if (connection->start == connection->end) {
            ssize_t got = read(connection->port, connection->input, sizeof connection->input);
            if (got <= 0)
                return false;
            connection->start = 0;
            connection->end = got;
        }
        part = LESSER(size, connection->end - connection->start);
        memcpy(to, connection->input + connection->start, part);
        connection->start += part;
    }
    return true;
}

static void answer(struct connection *connection, struct pending *call, long result)
{
    pthread_mutex_lock(&connection->lock);
    struct pending **slot = &connection->pending;
    while (*slot != call)
        slot = &(*slot)->next;
    *slot = call->next;
    call->result = result;
    call->answered = true;
    pthread_cond_signal(&call->done);
    pthread_mutex_unlock(&connection->lock);
}

static bool receive_one(struct connection *connection)
{
    struct wire_message message;
    struct signalfd_siginfo info;
    if (!take(connection, &message, sizeof message))
        return false;
    if (message.kind == MESSAGE_SIGNAL) {
        if (message.size != sizeof info || !take(connection, &info, sizeof info) || info.ssi_signo - 1 >= 64)
            return false;
        connection->receiver(connection->owner, info.ssi_signo, info.ssi_code);
        return true;
    }
    if (message.kind == MESSAGE_READY && connection->watcher && !message.size) {
        connection->watcher(message.subject, message.value & UINT16_MAX);
        return true;
    }
    pthread_mutex_lock(&connection->lock);
    struct pending *call = connection->pending;
    while (call && call->tag != message.subject)
        call = call->next;
    pthread_mutex_unlock(&connection->lock);
    if (!call || message.kind != MESSAGE_REPLY || message.size > call->room ||
        (call->trimmed && call->room && message.value > message.size) || !take(connection, call->output, message.size))
        return false;
    answer(connection, call, message.value);
    return true;
}

void connection_watch(struct connection *connection, readiness_receiver *receiver)
{
    connection->watcher = receiver;
}

void connection_release(struct connection *connection)
{
    if (!--connection->users)
        free(connection);
}

static void *receive(void *argument)
{
    struct connection *connection = argument;
    while (receive_one(connection))
        continue;
    pthread_mutex_lock(&connection->lock);
    connection->broken = true;
    pthread_mutex_unlock(&connection->lock);
    connection->receiver(connection->owner, SIGKILL, SI_KERNEL);
    while (connection->pending)
        answer(connection, connection->pending, -EPIPE);
    pthread_mutex_lock(&connection->sending);
    close(connection->port); /* this frees the port for another rank */
    connection->port = -1;
    pthread_mutex_unlock(&connection->sending);
    connection_release(connection);
    return NULL;
}

struct connection *connection_open(int port, signal_receiver *receiver, void *owner)
{
    struct connection *connection = allocate(sizeof *connection);
    *connection = (struct connection){.port = port, .receiver = receiver, .owner = owner, .users = 2,
                                      .sending = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER};
    start_thread(receive, connection, -1);
    return connection;
}

static void send_cancel(struct connection *connection, const struct cancellation *cancellation)
{
    struct wire_call header = {.number = CALL_CANCEL, .value = {cancellation->tag}};
    if (cancellation->wanted && cancellation->tag)
        write_all(connection->port, &header, sizeof header);
}

void host_cancel(struct connection *connection, struct cancellation *cancellation)
{
    pthread_mutex_lock(&connection->sending);
    cancellation->wanted = true;
    send_cancel(connection, cancellation);
    pthread_mutex_unlock(&connection->sending);
}

static void send_call(struct connection *connection, const struct host_call *call, uint32_t tag)
{
    struct wire_call header = {.tag = tag, .number = call->number, .flags = call->flags};
    struct buffer message = {0};
    buffer_add(&message, &header, sizeof header);
    for (size_t i = 0; i < COUNT(call->arguments); i++) {
        const struct host_argument *argument = &call->arguments[i];
        header.value[i] = argument->value;
        header.input[i] = argument->input ? argument->size : 0;
        header.output[i] = argument->output ? argument->size : 0;
        if (argument->trimmed)
            header.trimmed = i + 1;
        buffer_add(&message, argument->input, header.input[i]);
    }
    memcpy(message.data, &header, sizeof header);
    pthread_mutex_lock(&connection->sending);
    write_all(connection->port, message.data, message.size); /* if this fails, receive() notices */
    if (call->cancellation) {
        call->cancellation->tag = tag;
        send_cancel(connection, call->cancellation);
    }
    pthread_mutex_unlock(&connection->sending);
    buffer_free(&message);
}

void host_tell(struct connection *connection, const struct host_call *call)
{
    pthread_rwlock_rdlock(&calls);
    send_call(connection, call, 0);
    pthread_rwlock_unlock(&calls);
}

long host_call(struct connection *connection, const struct host_call *call)
{
    struct pending pending = {.result = -EPIPE, .done = PTHREAD_COND_INITIALIZER};
    if (call->opened)
        pending.output = call->opened, pending.room = sizeof *call->opened;
    for (size_t i = 0; i < COUNT(call->arguments); i++) {
        if (call->arguments[i].output)
            pending.output = call->arguments[i].output, pending.room = call->arguments[i].size;
        pending.trimmed |= call->arguments[i].trimmed;
    }
    pthread_rwlock_rdlock(&calls);
    pthread_mutex_lock(&connection->lock);
    if (!connection->broken) {
        pending.tag = ++connection->last_tag ?: ++connection->last_tag;
        pending.next = connection->pending;
        connection->pending = &pending;
        pthread_mutex_unlock(&connection->lock);
        send_call(connection, call, pending.tag);
        pthread_mutex_lock(&connection->lock);
        while (!pending.answered)
            pthread_cond_wait(&pending.done, &connection->lock);
    }
    pthread_mutex_unlock(&connection->lock);
    pthread_rwlock_unlock(&calls);
    return pending.result;
}
