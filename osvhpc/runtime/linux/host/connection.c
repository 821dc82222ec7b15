/* A connection to a proxy on the host, which makes system calls there: a rank proxy, for the
 * launcher's descriptors, or the guest's file proxy. Records travel through a serial port, or through
 * rings in shared memory. ring.h says which, and how they keep their order. */
#include <semaphore.h>
#include <sys/signalfd.h>
#include <x86intrin.h>

#include "guest.h"
#include "ring.h"

#define HOLD_SECONDS 3
#define SPIN_TICKS 1000000 /* a third of a millisecond */
#define MOST_SKIPPED 64    /* calls for which it does not spin, once that has been in vain */

struct pending {
    struct pending *next;
    void *output;
    uint32_t room, tag;
    bool trimmed;
    atomic_bool answered;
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
    void (*before_sleep)(void);

    struct rings *rings;
    sem_t rings_answered;      /* the proxy has taken them up, or let go of them */
    atomic_bool sends_by_ring; /* SENDING guards changes to these two */
    uint32_t sent_by_port;
    pthread_mutex_t receiving; /* guards the ring of messages, and changes to these two */
    atomic_bool attached;
    unsigned listeners;
    atomic_int to_skip, penalty;
};

/* Takes the next SIZE bytes of a message. */
typedef bool source(struct connection *connection, void *to, size_t size);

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

static bool from_port(struct connection *connection, void *to, size_t size)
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

static bool from_ring(struct connection *connection, void *to, size_t size)
{
    struct ring *ring = &connection->rings->messages;
    bool is_whole = size <= ring_used(ring);
    if (is_whole && size)
        ring_take(ring, to, size);
    return is_whole;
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

static bool handle_message(struct connection *connection, struct wire_message message, source *take)
{
    struct signalfd_siginfo info;
    if (message.kind == MESSAGE_WAKE && connection->rings)
        return !message.size;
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

/* Under RECEIVING. */
static void empty_ring(struct connection *connection)
{
    struct wire_message message;
    while (connection->attached && ring_used(&connection->rings->messages))
        if (!from_ring(connection, &message, sizeof message) || !handle_message(connection, message, from_ring))
            die("a proxy has put nonsense in its ring");
}

static bool receive_one(struct connection *connection)
{
    struct wire_message message;
    if (!from_port(connection, &message, sizeof message))
        return false;
    pthread_mutex_lock(&connection->receiving);
    empty_ring(connection);
    bool is_about_rings = message.kind == MESSAGE_RINGS && connection->rings && !message.size;
    bool is_valid = is_about_rings || handle_message(connection, message, from_port);
    if (is_about_rings) {
        connection->attached = message.value;
        sem_post(&connection->rings_answered);
    } else if (connection->attached) {
        connection->rings->messages.taken_from_port++;
    }
    pthread_mutex_unlock(&connection->receiving);
    return is_valid;
}

void connection_before_sleep(struct connection *connection, void (*function)(void))
{
    connection->before_sleep = function;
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
                                      .sending = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER,
                                      .receiving = PTHREAD_MUTEX_INITIALIZER};
    sem_init(&connection->rings_answered, 0, 0);
    start_thread(receive, connection, -1);
    return connection;
}

/* These four are called under SENDING. If the port fails, receive() notices. */
static void send_by_port(struct connection *connection, const void *record, size_t size)
{
    connection->sent_by_port++;
    write_all(connection->port, record, size);
}

static void wake_proxy(struct connection *connection)
{
    send_by_port(connection, &(struct wire_call){.number = CALL_WAKE}, sizeof(struct wire_call));
}

static bool send_by_ring(struct connection *connection, const void *record, size_t size)
{
    struct ring *ring = connection->sends_by_ring ? &connection->rings->calls : NULL;
    if (!ring || !ring_accepts(ring, connection->sent_by_port, size))
        return false;
    ring_put(ring, 0, record, size);
    ring_publish(ring, size);
    atomic_thread_fence(memory_order_seq_cst);
    if (!ring->listens)
        wake_proxy(connection);
    return true;
}

static void send_cancel(struct connection *connection, const struct cancellation *cancellation)
{
    struct wire_call header = {.number = CALL_CANCEL, .value = {cancellation->tag}};
    if (cancellation->wanted && cancellation->tag)
        send_by_port(connection, &header, sizeof header);
}

void connection_use_rings(struct connection *connection, struct rings *rings, uint64_t place, uint64_t token)
{
    struct wire_call offer = {.number = CALL_RINGS, .value = {place, token}};
    pthread_mutex_lock(&connection->receiving);
    connection->rings = rings;
    if (token) {
        memset(rings, 0, sizeof *rings);
        rings->token = token;
    }
    pthread_mutex_unlock(&connection->receiving);
    pthread_mutex_lock(&connection->sending);
    connection->sends_by_ring = false;
    send_by_port(connection, &offer, sizeof offer);
    connection->sent_by_port = 0;
    pthread_mutex_unlock(&connection->sending);
    TEMP_FAILURE_RETRY(sem_wait(&connection->rings_answered));
    pthread_mutex_lock(&connection->sending);
    connection->sends_by_ring = connection->attached;
    pthread_mutex_unlock(&connection->sending);
}

void host_cancel(struct connection *connection, struct cancellation *cancellation)
{
    pthread_mutex_lock(&connection->sending);
    cancellation->wanted = true;
    send_cancel(connection, cancellation);
    pthread_mutex_unlock(&connection->sending);
}

static void send_call(struct connection *connection, const struct host_call *call, uint32_t tag, bool may_use_ring)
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
    if (!may_use_ring || !send_by_ring(connection, message.data, message.size))
        send_by_port(connection, message.data, message.size);
    if (call->cancellation) {
        call->cancellation->tag = tag;
        send_cancel(connection, call->cancellation);
    }
    pthread_mutex_unlock(&connection->sending);
    buffer_free(&message);
}

/* Nobody looks whether the proxy has seen this in the ring, so only a call that can wait goes there. */
void host_tell(struct connection *connection, const struct host_call *call)
{
    pthread_rwlock_rdlock(&calls);
    send_call(connection, call, 0, call->number == CALL_CLOSE);
    pthread_rwlock_unlock(&calls);
}

/* The proxy answers through the ring only while some caller listens. */
static void listen_to_ring(struct connection *connection, bool listens)
{
    pthread_mutex_lock(&connection->receiving);
    connection->listeners += listens ? 1 : -1;
    if (connection->attached)
        connection->rings->messages.listens = connection->listeners > 0;
    atomic_thread_fence(memory_order_seq_cst);
    empty_ring(connection);
    pthread_mutex_unlock(&connection->receiving);
}

/* Watching the ring for a moment spares the guest an interrupt, and two changes of thread. */
static void spin_for_reply(struct connection *connection, const struct pending *call)
{
    struct rings *rings = connection->rings;
    uint64_t start = __rdtsc();
    for (unsigned turn = 1; !call->answered && rings->deferred != call->tag; turn++) {
        if (rings->messages.written != rings->messages.read) {
            pthread_mutex_lock(&connection->receiving);
            empty_ring(connection);
            pthread_mutex_unlock(&connection->receiving);
        }
        if (turn % 64 == 0 && __rdtsc() - start > SPIN_TICKS)
            break;
    }
    if (call->answered)
        connection->penalty = 0;
    else if (rings->deferred != call->tag)
        connection->to_skip = connection->penalty = LESSER(2 * connection->penalty + 1, MOST_SKIPPED);
    if (call->answered || !ring_used(&rings->calls))
        return;
    pthread_mutex_lock(&connection->sending);
    if (connection->sends_by_ring)
        wake_proxy(connection);
    pthread_mutex_unlock(&connection->sending);
}

/* Spinning only wastes time if the proxy must first wait for a CPU, or for a slow file system. */
static bool should_spin(struct connection *connection)
{
    if (!connection->sends_by_ring)
        return false;
    if (connection->to_skip <= 0)
        return true;
    connection->to_skip--;
    return false;
}

static void exchange(struct connection *connection, const struct host_call *call, const struct pending *pending)
{
    bool spins = should_spin(connection);
    if (spins)
        listen_to_ring(connection, true);
    send_call(connection, call, pending->tag, spins);
    if (spins) {
        spin_for_reply(connection, pending);
        listen_to_ring(connection, false);
    }
    if (!pending->answered && connection->before_sleep)
        connection->before_sleep();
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
        exchange(connection, call, &pending);
        pthread_mutex_lock(&connection->lock);
        while (!pending.answered)
            pthread_cond_wait(&pending.done, &connection->lock);
    }
    pthread_mutex_unlock(&connection->lock);
    pthread_rwlock_unlock(&calls);
    return pending.result;
}
