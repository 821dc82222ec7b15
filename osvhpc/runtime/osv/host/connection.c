/* OSv cannot write to the host's files. A rank's proxy can, so calls are sent to it: through rings
 * in shared memory while it is awake, and otherwise through a serial port. */
#include <sys/stat.h>
#include <x86intrin.h>

#include "fs/local/local.h"
#include "host/line.h"
#include "mm/mm.h"

#define SPIN_TICKS 1000000 /* about as long as an interrupt would take */
#define SMALL_CALL 1024    /* is put together on the stack */

struct pending {
    struct pending *next;
    struct task *task;
    uint32_t tag;
    atomic_bool answered;
    bool unpins;
    bool spins; /* so it needs no waking */
    long result;
    struct buffer data;
};

/* Whoever waits for the pin to go holds the rank's lock, so the caller cannot be the one to drop it. */
static void unpin(struct connection *connection, struct pending *call)
{
    if (call->unpins)
        connection->rank->memory_pins--;
    call->unpins = false;
}

/* These three are called under the connection's lock. */
static void handle_message(struct connection *connection, const struct wire_message *message, struct buffer *data)
{
    if (message->kind == MESSAGE_READY) {
        connection_note_ready(connection, message->subject, message->value);
    } else if (message->kind == MESSAGE_SIGNAL) {
        buffer_add(&connection->signals, data->data, data->size);
        task_wake(connection->rank->supervisor);
    } else if (message->kind == MESSAGE_RINGS) {
        connection->attached = connection->rings && (uint64_t)message->value == connection->token;
    } else if (message->kind == MESSAGE_REPLY) {
        for (struct pending *call = connection->pending; call; call = call->next) {
            if (call->tag != message->subject || call->answered)
                continue;
            call->result = message->value;
            call->data = *data;
            *data = (struct buffer){0};
            unpin(connection, call);
            call->answered = true;
            if (!call->spins)
                task_wake(call->task);
        }
    }
}

static void mark_broken(struct connection *connection)
{
    connection->broken = true;
    for (struct pending *call = connection->pending; call; call = call->next) {
        unpin(connection, call);
        task_wake(call->task);
    }
    if (connection->rank->supervisor)
        task_wake(connection->rank->supervisor);
}

static void empty_ring(struct connection *connection)
{
    struct ring *ring = connection->attached ? &connection->rings->messages : NULL;
    struct wire_message message;
    for (size_t used; ring && !connection->broken && (used = ring_used(ring));) {
        if (used < sizeof message || (ring_take(ring, &message, sizeof message), !message_is_well_formed(&message)) ||
            message.size > used - sizeof message) {
            mark_broken(connection);
            return;
        }
        struct buffer data = {message.size ? resize(NULL, message.size) : NULL, message.size, message.size};
        if (data.size)
            ring_take(ring, data.data, data.size);
        handle_message(connection, &message, &data);
        if (data.data)
            buffer_free(&data);
    }
}

void connection_deliver(struct connection *connection, const struct wire_message *message, struct buffer *data)
{
    pthread_mutex_lock(&connection->lock);
    empty_ring(connection);
    if (connection->attached)
        connection->rings->messages.taken_from_port++;
    if (!connection->broken)
        handle_message(connection, message, data);
    pthread_mutex_unlock(&connection->lock);
}

void connection_break(struct connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    empty_ring(connection);
    mark_broken(connection);
    pthread_mutex_unlock(&connection->lock);
}

static struct connection *create(struct rank *rank)
{
    struct connection *connection = allocate(sizeof *connection);
    connection->rank = rank;
    pthread_mutex_init(&connection->sending, NULL);
    pthread_mutex_init(&connection->lock, NULL);
    return connection;
}

struct connection *connection_open(struct rank *rank, unsigned port)
{
    struct connection *connection = create(rank);
    if (!port || line_open(connection, port))
        return connection;
    free(connection);
    return NULL;
}

long connection_fork(struct task *parent, struct rank *child)
{
    struct connection *connection = child->connection = create(child);
    if (!connection_has_proxy(parent->rank->connection))
        return 0;
    line_join(parent->rank->connection, connection);
    long pid = connection_call(parent, &(struct host_call){.number = CALL_FORK,
                                                           .arg = {VALUE(connection->channel), VALUE(true)}});
    if (pid < 0) {
        host_tell(connection, &(struct host_call){.number = CALL_EXIT}); /* the parent may just not have waited */
        connection_close(connection);
        child->connection = NULL;
    }
    return pid;
}

bool connection_has_proxy(struct connection *connection)
{
    return connection->line;
}

bool connection_await_host(struct connection *connection)
{
    return !connection->line || line_await_host(connection);
}

void connection_close(struct connection *connection)
{
    if (connection->line) {
        bounce_release(connection);
        line_leave(connection);
    }
    buffer_free(&connection->signals);
    pthread_mutex_destroy(&connection->sending);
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

/* These three are called under SENDING. */
static void send_by_port(struct connection *connection, const void *record, size_t size)
{
    connection->sent_by_port++;
    line_send(connection, record, size);
}

void connection_offer_rings(struct connection *connection, struct rings *rings, uint64_t token)
{
    struct wire_call offer = {.number = CALL_RINGS, .value = {rings ? bounce_place(rings) : 0, token}};
    if (rings) {
        pthread_mutex_lock(&connection->lock);
        connection->rings = rings;
        connection->token = token;
        connection->attached = false;
        pthread_mutex_unlock(&connection->lock);
    }
    send_by_port(connection, &offer, sizeof offer);
    if (rings)
        connection->sent_by_port = 0;
}

static void wake_proxy(struct connection *connection)
{
    send_by_port(connection, &(struct wire_call){.number = CALL_WAKE}, sizeof(struct wire_call));
}

static void send_record(struct connection *connection, const void *record, size_t size, bool may_use_ring)
{
    pthread_mutex_lock(&connection->sending);
    struct ring *ring = may_use_ring && connection->attached && bounce_is_open() ? &connection->rings->calls : NULL;
    if (ring && ring_accepts(ring, connection->sent_by_port, size)) {
        ring_put(ring, 0, record, size);
        ring_publish(ring, size);
        atomic_thread_fence(memory_order_seq_cst);
        if (!ring->listens)
            wake_proxy(connection);
    } else {
        send_by_port(connection, record, size);
    }
    pthread_mutex_unlock(&connection->sending);
}

/* TASK is needed only if some input is the rank's. */
static long send_call(struct connection *connection, struct task *task, const struct host_call *call, uint32_t tag,
                      bool may_use_ring)
{
    _Alignas(struct wire_call) char small[SMALL_CALL];
    size_t size = sizeof(struct wire_call);
    for (int i = 0; i < 6; i++)
        size += call->arg[i].input_size;
    struct wire_call *header = size <= sizeof small ? (void *)small : resize(NULL, size);
    char *to = (char *)(header + 1);
    long error = 0;
    header->tag = tag;
    header->number = call->number;
    header->flags = call->flags | (call->opened ? CALL_OPENS : 0);
    header->trimmed = call->trimmed;
    for (int i = 0; i < 6; to += call->arg[i++].input_size) {
        const struct host_argument *arg = &call->arg[i];
        header->value[i] = arg->value;
        header->input[i] = arg->input_size;
        header->output[i] = arg->output_size;
        if (arg->input_size && arg->in_rank)
            error = error ?: copy_in(task, to, (uint64_t)arg->input, arg->input_size);
        else if (arg->input_size)
            memcpy(to, arg->input, arg->input_size);
    }
    if (!error)
        send_record(connection, header, size, may_use_ring);
    if ((char *)header != small)
        free(header);
    return error;
}

/* Nobody looks whether the proxy has seen this in the ring, so only a call that can wait goes there. */
void host_tell(struct connection *connection, const struct host_call *call)
{
    if (connection->line)
        send_call(connection, NULL, call, 0, call->number == CALL_CLOSE);
    else
        no_proxy_report(connection->rank, call);
}

/* Under the connection's lock. The proxy uses the ring only while some call spins. */
static void set_spinning(struct connection *connection, struct rings *rings, struct pending *pending, bool spins)
{
    bool any = pending->spins = spins;
    for (struct pending *each = connection->pending; each && !any; each = each->next)
        any = each->spins;
    if (connection->attached && rings == connection->rings)
        rings->messages.listens = any;
    if (!any) {
        atomic_thread_fence(memory_order_seq_cst);
        empty_ring(connection);
    }
}

/* Watches the ring for a moment, which spares the guest an interrupt. */
static void spin_for_reply(struct connection *connection, struct rings *rings, struct pending *pending)
{
    pthread_mutex_unlock(&connection->rank->lock);
    uint64_t start = __rdtsc();
    for (unsigned turn = 1; !pending->answered && rings->deferred != pending->tag; turn++) {
        if (rings->messages.written != rings->messages.read) {
            pthread_mutex_lock(&connection->lock);
            empty_ring(connection);
            pthread_mutex_unlock(&connection->lock);
        }
        if (turn % 64 == 0 && __rdtsc() - start > SPIN_TICKS)
            break;
    }
    if (!pending->answered) {
        pthread_mutex_lock(&connection->sending);
        if (connection->attached && ring_used(&rings->calls))
            wake_proxy(connection);
        pthread_mutex_unlock(&connection->sending);
    }
    /* The rank's lock may be held by a thread that waits for this call's pin. So from here on the
     * reply must come by the port, since nobody would take it from the ring. */
    pthread_mutex_lock(&connection->lock);
    set_spinning(connection, rings, pending, false);
    pthread_mutex_unlock(&connection->lock);
    pthread_mutex_lock(&connection->rank->lock);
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
        if (size && arg->in_rank && copy_out(task, (uint64_t)arg->output, from, size))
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
    struct pending pending = {.task = task, .result = -EIO, .unpins = call->unpins};
    bool cancelled = false, outlives_rank = !task->tid || call->unpins; /* no tid: the supervisor, or a helper task */
    while (!(pending.tag = ++connection->last_tag))
        continue;
    bounce_attach(connection);

    pthread_mutex_lock(&connection->lock);
    pending.next = connection->pending;
    connection->pending = &pending;
    if (connection->broken)
        unpin(connection, &pending);
    struct rings *rings = connection->attached && bounce_is_open() ? connection->rings : NULL;
    if (rings)
        set_spinning(connection, rings, &pending, true);
    pthread_mutex_unlock(&connection->lock);
    long error = send_call(connection, task, call, pending.tag, rings);
    if (rings && !error)
        spin_for_reply(connection, rings, &pending);

    pthread_mutex_lock(&connection->lock);
    if (pending.spins) /* it could not be sent */
        set_spinning(connection, rings, &pending, false);
    while (!error && !pending.answered && !connection->broken && (!task->rank->ending || outlives_rank)) {
        pthread_mutex_unlock(&connection->lock);
        if (call->flags & CALL_BLOCKS && task_interrupted(task) && !cancelled) {
            host_tell(connection, &(struct host_call){.number = CALL_CANCEL, .arg = {VALUE(pending.tag)}});
            cancelled = true;
        }
        task->awaits_host = !(call->flags & CALL_BLOCKS);
        task_sleep(task, NEVER);
        task->awaits_host = false;
        pthread_mutex_lock(&connection->lock);
    }
    struct pending **place = &connection->pending;
    while (*place != &pending)
        place = &(*place)->next;
    *place = pending.next;
    pthread_mutex_unlock(&connection->lock);

    long result = error ?: pending.result < 0 ? pending.result : unpack_reply(task, call, &pending);
    if (pending.data.data)
        buffer_free(&pending.data);
    return result == -EINTR ? -ERESTART_IF_ASKED : result;
}
