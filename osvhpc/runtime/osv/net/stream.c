/* OSv's TCP stack copies each byte three times, and takes an interrupt for each message. This is the
 * protocol that stands in for it between OSv guests. net/stream.h says how it differs. */
#include "net/stream.h"

#include <poll.h>

#include "fs/local/local.h"
#include "net/queue.h"

#define WINDOW (10 * CHUNK_BYTES)
#define ACKNOWLEDGED_EVERY (3 * CHUNK_BYTES) /* less waits for a reply to travel with, or a tick */
#define ANNOUNCED_EVERY (2 * CHUNK_BYTES) /* within one write, since the doorbell is an exit */
#define LARGE 4096 /* from here on, a copy costs more than its bookkeeping */
#define FIRST_TIMEOUT 20U /* in ticks. It doubles three times */
#define TRIES_TO_OPEN 8
#define TRIES_WHEN_CLOSED 40
#define MOST_UNACCEPTED 8192
#define ADDRESS_BASE 0x64400000U /* 100.64.0.0, as in osvhpc/net/addresses.py */
#define NUMBER_BITS 0x3fffffU

typedef struct segment_of_stream segment;

enum state { LISTENING, OPENING, ACCEPTING, CONNECTED, BROKEN, GAVE_WAY };

struct segments {
    segment *first, *last;
};

struct stream {
    struct queue *queue;
    _Atomic enum state state;
    int fd, error;
    struct packet header; /* what all its packets have in common */
    bool is_closed, is_awaited, has_ended, peer_has_ended, reads_no_more;
    unsigned ticks, tries; /* since the last sign of progress */

    struct segments unacknowledged;
    segment *unsent;
    uint32_t written, peer_limit, unannounced;

    struct segments unread;
    uint32_t received, unread_bytes, told_received, told_limit;
    uint32_t left_at; /* one more than the place in the ring at which it last left a packet */

    struct stream *listener, *next_unaccepted;
    unsigned unaccepted_count;
};

/* One more than the index of the queue that has each port's listener. */
static _Atomic uint8_t listener_queues[1 << 16];

static bool is_before(uint32_t one, uint32_t other)
{
    return (int32_t)(one - other) < 0;
}

static void append(struct segments *list, segment *added)
{
    added->next = NULL;
    *(list->first ? &list->last->next : &list->first) = added;
    list->last = added;
}

static segment *segment_create(struct queue *queue, uint32_t size, bool in_chunk)
{
    segment *made = resize(NULL, sizeof *made + (in_chunk ? 0 : size));
    *made = (segment){.size = size, .chunk = in_chunk ? __builtin_ctz(queue->free_chunks) : -1};
    made->data = in_chunk ? queue->memory->chunks[made->chunk] : (char *)(made + 1);
    if (in_chunk)
        queue->free_chunks &= ~(1U << made->chunk);
    return made;
}

static void segment_free(struct queue *queue, segment *freed)
{
    if (freed->chunk >= 0)
        queue->free_chunks |= 1U << freed->chunk;
    free(freed);
}

static void drop_first(struct stream *stream, struct segments *list)
{
    segment *first = list->first;
    list->first = first->next;
    if (stream->unsent == first)
        stream->unsent = first->next;
    segment_free(stream->queue, first);
}

static void drop_all(struct stream *stream, struct segments *list)
{
    while (list->first)
        drop_first(stream, list);
}

static struct stream *create(struct queue *queue, enum state state, int fd, uint16_t port)
{
    uint32_t place = 0;
    while (place < queue->stream_places && queue->streams[place])
        place++;
    if (place == queue->stream_places)
        queue->streams = resize(queue->streams, ++queue->stream_places * sizeof *queue->streams);
    struct stream *stream = queue->streams[place] = allocate(sizeof *stream);
    *stream = (struct stream){
        .queue = queue, .state = state, .fd = fd, .peer_limit = WINDOW, .told_limit = WINDOW,
        .header = {.type = PACKET_TYPE, .from_queue = queue->index, .from_port = port,
                   .from_id = (uint64_t)++queue->streams_made << 32 | place},
    };
    return stream;
}

static void leave_listener(struct stream *stream)
{
    struct stream **place = &stream->listener->next_unaccepted;
    while (*place != stream)
        place = &(*place)->next_unaccepted;
    *place = stream->next_unaccepted;
    stream->listener->unaccepted_count--;
    stream->listener = NULL;
}

static void destroy(struct stream *stream)
{
    if (stream->listener)
        leave_listener(stream);
    drop_all(stream, &stream->unacknowledged);
    drop_all(stream, &stream->unread);
    stream->queue->streams[(uint32_t)stream->header.from_id] = NULL;
    free(stream);
}

static void wake(struct stream *stream)
{
    if (stream->is_awaited)
        local_wake(stream->fd);
    stream->is_awaited = false;
}

static uint32_t limit_of_window(const struct stream *stream)
{
    return stream->received - stream->unread_bytes + WINDOW;
}

static bool send_packet(struct stream *stream, enum packet_kind kind, const segment *bytes)
{
    struct packet packet = stream->header;
    packet.kind = kind;
    packet.sequence = bytes ? bytes->sequence : 0;
    packet.received = stream->received;
    packet.limit = limit_of_window(stream);
    if (!queue_send(stream->queue, &packet, bytes && bytes->chunk < 0 ? bytes->data : NULL,
                    bytes ? bytes->chunk : 0, bytes ? bytes->size : 0))
        return false;
    stream->told_received = packet.received;
    stream->told_limit = packet.limit;
    return true;
}

static void send_unsent(struct stream *stream)
{
    while (stream->unsent && send_packet(stream, stream->unsent->size ? PACKET_DATA : PACKET_END, stream->unsent))
        stream->unsent = stream->unsent->next;
    stream->queue->is_stalled |= stream->unsent != NULL;
}

static void send_segment(struct stream *stream, segment *added)
{
    added->sequence = stream->written;
    stream->written += added->size ?: 1;
    append(&stream->unacknowledged, added);
    stream->unsent = stream->unsent ?: added;
    send_unsent(stream);
    queue_start_timer(stream->queue);
}

static bool has_room(const struct stream *stream)
{
    return is_before(stream->written, stream->peer_limit);
}

/* Whether it waits for something from its peer, which may have been lost. */
static bool is_owed_an_answer(const struct stream *stream)
{
    return stream->state == OPENING || stream->state == ACCEPTING ||
           (stream->state == CONNECTED && (stream->unacknowledged.first || !(has_room(stream) || stream->has_ended)));
}

static void send_again(struct stream *stream)
{
    stream->ticks = 0;
    if ((stream->unsent = stream->unacknowledged.first))
        send_unsent(stream);
    else
        send_packet(stream, stream->state == OPENING ? PACKET_OPEN : stream->state == ACCEPTING ? PACKET_ACCEPT : PACKET_PROBE, NULL);
}

static void acknowledge_if_due(struct stream *stream)
{
    if (stream->state != CONNECTED)
        return;
    if (stream->received - stream->told_received >= ACKNOWLEDGED_EVERY ||
        limit_of_window(stream) - stream->told_limit >= ACKNOWLEDGED_EVERY)
        send_packet(stream, PACKET_DATA, NULL);
    if (stream->received != stream->told_received)
        queue_start_timer(stream->queue);
}

static void answer(struct queue *queue, const struct packet *asked, enum packet_kind kind, unsigned from_queue)
{
    struct packet packet = packet_answer(asked, kind);
    packet.from_queue = from_queue;
    queue_send(queue, &packet, NULL, 0, 0);
}

static void give_way(struct stream *stream)
{
    struct sockaddr_in peer = stream_address(stream, true);
    bool has_failed = connect(stream->fd, (void *)&peer, sizeof peer) && errno != EINPROGRESS;
    stream->error = has_failed ? errno : 0;
    stream->state = has_failed ? BROKEN : GAVE_WAY;
    wake(stream);
}

static void on_open(struct queue *queue, const struct packet *packet)
{
    unsigned where = listener_queues[packet->to_port];
    struct stream *listener = NULL;
    for (uint32_t i = 0; where == queue->index + 1 && i < queue->stream_places; i++)
        if (queue->streams[i] && queue->streams[i]->state == LISTENING && queue->streams[i]->header.from_port == packet->to_port)
            listener = queue->streams[i];
    if (!listener) {
        answer(queue, packet, where && where != queue->index + 1 ? PACKET_REDIRECT : PACKET_REFUSE, where - 1);
    } else if (listener->unaccepted_count < MOST_UNACCEPTED) {
        /* A call that was repeated makes a second stream, which the caller resets. */
        struct stream *stream = create(queue, ACCEPTING, -1, packet->to_port), **place = &listener->next_unaccepted;
        stream->header.to = packet->from;
        stream->header.to_queue = packet->from_queue;
        stream->header.to_port = packet->from_port;
        stream->header.to_id = packet->from_id;
        stream->listener = listener;
        while (*place)
            place = &(*place)->next_unaccepted;
        *place = stream;
        listener->unaccepted_count++;
        send_again(stream);
        queue_start_timer(queue);
    }
}

static void on_answer_to_open(struct stream *stream, const struct packet *packet)
{
    if (packet->kind == PACKET_REFUSE) {
        give_way(stream);
    } else if (packet->kind == PACKET_REDIRECT) {
        stream->header.to_queue = packet->from_queue;
        send_again(stream);
    } else if (packet->kind == PACKET_ACCEPT) {
        stream->header.to_queue = packet->from_queue;
        stream->header.to_id = packet->from_id;
        stream->state = CONNECTED;
        stream->ticks = stream->tries = 0;
        send_packet(stream, PACKET_DATA, NULL);
        wake(stream);
    }
}

static void on_reset(struct stream *stream)
{
    if (stream->is_closed || stream->state == ACCEPTING) {
        destroy(stream);
        return;
    }
    stream->state = BROKEN;
    stream->error = stream->peer_has_ended ? 0 : ECONNRESET;
    drop_all(stream, &stream->unacknowledged);
    wake(stream);
}

static void on_acknowledgement(struct stream *stream, const struct packet *packet)
{
    if (stream->state == ACCEPTING) {
        stream->state = CONNECTED;
        stream->ticks = stream->tries = 0;
        wake(stream->listener);
    }
    for (segment *first; (first = stream->unacknowledged.first) && is_before(first->sequence, packet->received) &&
                         !is_before(packet->received, first->sequence + first->size);) {
        drop_first(stream, &stream->unacknowledged);
        stream->ticks = stream->tries = 0;
    }
    if (is_before(stream->peer_limit, packet->limit)) {
        bool had_room = has_room(stream);
        stream->peer_limit = packet->limit;
        if (!had_room)
            wake(stream);
    }
}

static struct stream *find(struct queue *queue, const struct packet *packet)
{
    struct stream *stream = (uint32_t)packet->to_id < queue->stream_places ? queue->streams[(uint32_t)packet->to_id] : NULL;
    if (!stream || packet->kind == PACKET_OPEN || stream->header.from_id != packet->to_id ||
        mac_number(stream->header.to) != mac_number(packet->from))
        return NULL;
    bool is_its_peer = (stream->state == ACCEPTING || stream->state == CONNECTED) && stream->header.to_id == packet->from_id;
    return is_its_peer || stream->state == OPENING ? stream : NULL;
}

/* How many of the packet's bytes come next in the stream. They are its last. */
static uint32_t new_bytes(const struct stream *stream, const struct arrival *arrival)
{
    uint32_t known = stream->received - arrival->packet.sequence;
    bool takes_bytes = stream->state == CONNECTED && !stream->peer_has_ended && stream->unread_bytes < 2 * WINDOW;
    return takes_bytes && arrival->packet.kind == PACKET_DATA && known < arrival->size ? arrival->size - known : 0;
}

static void on_bytes(struct stream *stream, const struct arrival *arrival)
{
    uint32_t size = new_bytes(stream, arrival);
    const struct packet *packet = &arrival->packet;
    if (size && !stream->is_closed) {
        segment *kept = segment_create(stream->queue, size, false);
        memcpy(kept->data, arrival->data + arrival->size - size, size);
        if (!queue_is_intact(stream->queue)) {
            segment_free(stream->queue, kept);
            return;
        }
        append(&stream->unread, kept);
        stream->unread_bytes += size;
    }
    stream->received += size;
    if (packet->kind == PACKET_END && packet->sequence == stream->received && !stream->peer_has_ended) {
        stream->received++;
        stream->peer_has_ended = true;
    }
    if (size || packet->kind == PACKET_END)
        wake(stream);
    /* Bytes that come twice show that an acknowledgement was lost. */
    if (packet->kind != PACKET_DATA || (arrival->size && !size))
        send_packet(stream, PACKET_DATA, NULL);
    acknowledge_if_due(stream);
}

static void on_packet(struct queue *queue, const struct arrival *arrival)
{
    const struct packet *packet = &arrival->packet;
    struct stream *stream = find(queue, packet);
    if (packet->kind == PACKET_OPEN) {
        on_open(queue, packet);
    } else if (!stream) {
        if (arrival->size || packet->kind == PACKET_ACCEPT || packet->kind == PACKET_PROBE || packet->kind == PACKET_END)
            answer(queue, packet, PACKET_RESET, queue->index);
    } else if (stream->state == OPENING) {
        on_answer_to_open(stream, packet);
    } else if (packet->kind == PACKET_RESET) {
        on_reset(stream);
    } else if (packet->kind >= PACKET_ACCEPT) {
        on_acknowledgement(stream, packet);
        on_bytes(stream, arrival);
        if (stream->is_closed && !stream->unacknowledged.first)
            destroy(stream);
    }
    queue_take(queue, arrival);
}

#define EACH_STREAM(stream, queue)                                                   \
    for (struct stream *stream, **place = (queue)->streams, **end = place + (queue)->stream_places; place < end; place++) \
        if ((stream = *place))

static void send_stalled(struct queue *queue)
{
    if (!queue->is_stalled)
        return;
    queue->is_stalled = false;
    EACH_STREAM(stream, queue)
        send_unsent(stream);
}

void streams_drain(struct queue *queue)
{
    for (struct arrival arrival; queue_peek(queue, &arrival);)
        on_packet(queue, &arrival);
    send_stalled(queue);
}

/* A large packet stays in the ring for one round of polls, so that a read can take it from there with
 * one copy less. Gives the stream that it is for. */
static struct stream *drain_for_poll(struct stream *asker)
{
    struct queue *queue = asker->queue;
    send_stalled(queue);
    for (struct arrival arrival; queue_peek(queue, &arrival); on_packet(queue, &arrival)) {
        struct stream *owner = arrival.size < LARGE ? NULL : find(queue, &arrival.packet);
        if (owner && owner->fd >= 0 && !owner->unread.first && new_bytes(owner, &arrival) &&
            asker->left_at != queue->receive_tail + 1) {
            asker->left_at = queue->receive_tail + 1;
            wake(owner);
            return owner;
        }
    }
    return NULL;
}

void streams_send_again(struct queue *queue)
{
    EACH_STREAM(stream, queue)
        if (is_owed_an_answer(stream))
            send_again(stream);
}

bool streams_tick(struct queue *queue)
{
    bool needs_more = false;
    EACH_STREAM(stream, queue) {
        if (stream->state == CONNECTED && stream->received != stream->told_received)
            needs_more |= !send_packet(stream, PACKET_DATA, NULL);
        if (!is_owed_an_answer(stream))
            continue;
        needs_more = true;
        if (++stream->ticks < FIRST_TIMEOUT << LESSER(stream->tries, 3U))
            continue;
        if (++stream->tries > TRIES_TO_OPEN && stream->state == OPENING)
            give_way(stream);
        else if (stream->tries > TRIES_WHEN_CLOSED && (stream->is_closed || stream->state == ACCEPTING))
            destroy(stream);
        else
            send_again(stream);
    }
    return needs_more;
}

struct stream *stream_listen(struct rank *rank, int fd, uint16_t port)
{
    struct queue *queue = queue_for(rank);
    if (!queue || !atomic_compare_exchange_strong(&listener_queues[port], &(uint8_t){0}, queue->index + 1))
        return NULL;
    queue_lock(queue);
    struct stream *stream = create(queue, LISTENING, fd, port);
    queue_unlock(queue);
    return stream;
}

struct stream *stream_connect(struct rank *rank, int fd, uint16_t port, const struct sockaddr_in *peer)
{
    struct queue *queue = queue_for(rank);
    uint32_t number = ntohl(peer->sin_addr.s_addr) - ADDRESS_BASE;
    if (!queue || number > NUMBER_BITS)
        return NULL;
    queue_lock(queue);
    struct stream *stream = create(queue, OPENING, fd, port);
    stream->header.to = mac_of(number);
    stream->header.to_port = ntohs(peer->sin_port);
    send_again(stream);
    queue_start_timer(queue);
    queue_unlock(queue);
    return stream;
}

static struct stream *first_acceptable(const struct stream *listener)
{
    struct stream *stream = listener->next_unaccepted;
    while (stream && stream->state == ACCEPTING)
        stream = stream->next_unaccepted;
    return stream;
}

struct stream *stream_accept(struct stream *listener)
{
    if (listener->state != LISTENING)
        return NULL;
    queue_lock(listener->queue);
    streams_drain(listener->queue);
    struct stream *stream = first_acceptable(listener);
    if (stream)
        leave_listener(stream);
    queue_unlock(listener->queue);
    return stream;
}

void stream_give(struct stream *stream, int fd)
{
    stream->fd = fd;
}

static void end_writing(struct stream *stream)
{
    if (stream->state == CONNECTED && !stream->has_ended)
        send_segment(stream, segment_create(stream->queue, 0, false));
    stream->has_ended = true;
}

/* It stays until its peer has all that was written. */
static void close_locked(struct stream *stream)
{
    if (stream->listener)
        leave_listener(stream);
    end_writing(stream);
    drop_all(stream, &stream->unread);
    stream->unread_bytes = 0;
    stream->is_closed = true;
    stream->is_awaited = false;
    stream->fd = -1;
    if (!stream->unacknowledged.first)
        destroy(stream);
}

void stream_close(struct stream *stream)
{
    struct queue *queue = stream->queue;
    queue_lock(queue);
    if (stream->state == LISTENING) {
        listener_queues[stream->header.from_port] = 0;
        while (stream->next_unaccepted)
            close_locked(stream->next_unaccepted);
    }
    close_locked(stream);
    queue_unlock(queue);
}

bool stream_is_carried(const struct stream *stream)
{
    return stream && stream->state != LISTENING && stream->state != GAVE_WAY;
}

bool stream_is_opening(const struct stream *stream)
{
    return stream->state == OPENING;
}

static short events_of(const struct stream *stream)
{
    if (stream->state == LISTENING)
        return first_acceptable(stream) ? POLLIN : 0;
    if (stream->state == BROKEN)
        return POLLIN | POLLOUT | POLLRDHUP | POLLHUP | (stream->error ? POLLERR : 0);
    if (stream->state != CONNECTED)
        return 0;
    bool is_at_end = stream->peer_has_ended || stream->reads_no_more;
    return (stream->unread.first ? POLLIN : 0) | (is_at_end ? POLLIN | POLLRDHUP : 0) |
           (has_room(stream) || stream->has_ended ? POLLOUT : 0) | (is_at_end && stream->has_ended ? POLLHUP : 0);
}

short stream_events(struct stream *stream, short events, bool will_sleep, bool *is_carried)
{
    struct queue *queue = stream->queue;
    events |= POLLHUP | POLLERR;
    atomic_store_explicit(&queue->was_polled, true, memory_order_relaxed);
    *is_carried = stream_is_carried(stream);
    /* A spinning rank takes no lock. What it misses now, it sees in its next round. */
    if (!will_sleep && !queue->interrupts && !queue_has_news(queue) && !stream->unaccepted_count)
        return events_of(stream) & events;
    queue_lock(queue);
    short found = (drain_for_poll(stream) == stream ? POLLIN : 0);
    found = (found | events_of(stream)) & events;
    queue_note_poll(queue, will_sleep && !found);
    found |= events_of(stream) & events;
    *is_carried = stream_is_carried(stream);
    stream->is_awaited |= will_sleep && !found;
    queue_unlock(queue);
    return found;
}

int stream_take_error(struct stream *stream)
{
    return __atomic_exchange_n(&stream->error, 0, __ATOMIC_SEQ_CST);
}

struct sockaddr_in stream_address(const struct stream *stream, bool of_peer)
{
    return (struct sockaddr_in){AF_INET, htons(of_peer ? stream->header.to_port : stream->header.from_port),
                                {htonl(ADDRESS_BASE + (of_peer ? mac_number(stream->header.to) : own_number))}, {0}};
}

long stream_shut(struct stream *stream, int how)
{
    if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR)
        return -EINVAL;
    queue_lock(stream->queue);
    bool is_connected = stream->state == CONNECTED;
    if (is_connected && how != SHUT_RD)
        end_writing(stream);
    stream->reads_no_more |= is_connected && how != SHUT_WR;
    wake(stream);
    queue_unlock(stream->queue);
    return is_connected ? 0 : -ENOTCONN;
}

static bool has_space(struct sink *sink)
{
    return sink->room || (sink->more && sink->more(sink));
}

static size_t pour(struct sink *sink, const char *data, size_t size)
{
    size_t done = 0;
    for (size_t part; done < size && has_space(sink); done += part, sink->at += part, sink->room -= part)
        memcpy(sink->at, data + done, part = LESSER(size - done, sink->room));
    return done;
}

static size_t read_unread(struct stream *stream, struct sink *sink, bool peek)
{
    size_t done = 0;
    for (segment *each = stream->unread.first, *next; each && has_space(sink); each = next) {
        size_t part = pour(sink, each->data, each->size);
        bool is_whole = part == each->size;
        next = is_whole ? each->next : NULL;
        done += part;
        if (peek)
            continue;
        each->data += part;
        each->size -= part;
        stream->unread_bytes -= part;
        if (is_whole)
            drop_first(stream, &stream->unread);
    }
    return done;
}

/* Only while nothing else is unread. A packet stays in the ring until all its bytes are taken. */
static size_t read_ring(struct stream *stream, struct sink *sink)
{
    struct queue *queue = stream->queue;
    size_t done = 0;
    for (struct arrival arrival; !stream->unread.first && queue_peek(queue, &arrival) && has_space(sink);) {
        uint32_t fresh = find(queue, &arrival.packet) == stream ? new_bytes(stream, &arrival) : 0;
        if (!fresh) {
            on_packet(queue, &arrival);
            continue;
        }
        struct sink before = *sink;
        uint32_t part = pour(sink, arrival.data + arrival.size - fresh, fresh);
        if (!queue_is_intact(queue)) {
            *sink = before;
            continue;
        }
        on_acknowledgement(stream, &arrival.packet);
        stream->received += part;
        stream->left_at = 0;
        done += part;
        if (part == fresh)
            queue_take(queue, &arrival);
        if (stream->received - stream->told_received >= ACKNOWLEDGED_EVERY)
            break; /* the writer is waiting for that */
    }
    return done;
}

long stream_read(struct stream *stream, struct sink *sink, bool peek)
{
    queue_lock(stream->queue);
    if (peek)
        streams_drain(stream->queue);
    long done = read_unread(stream, sink, peek);
    if (!peek)
        done += read_ring(stream, sink);
    acknowledge_if_due(stream);
    bool is_at_end = stream->state == BROKEN || stream->peer_has_ended || stream->reads_no_more;
    if (!done && sink->room)
        done = -stream_take_error(stream) ?: is_at_end ? 0 : -EAGAIN;
    queue_unlock(stream->queue);
    return done;
}

size_t stream_unread(struct stream *stream)
{
    queue_lock(stream->queue);
    streams_drain(stream->queue);
    size_t size = stream->unread_bytes;
    queue_unlock(stream->queue);
    return size;
}

long stream_reserve(struct stream *stream, size_t size, segment **reserved)
{
    struct queue *queue = stream->queue;
    long result = -EAGAIN;
    queue_lock(queue);
    if (!has_room(stream) || (size >= LARGE && !queue->free_chunks))
        streams_drain(queue); /* for the acknowledgements */
    if (stream->state == BROKEN || stream->has_ended) {
        result = -(stream_take_error(stream) ?: EPIPE);
    } else if (stream->state == CONNECTED && has_room(stream)) {
        result = LESSER(LESSER(size, CHUNK_BYTES), stream->peer_limit - stream->written);
        if (result) {
            *reserved = segment_create(queue, result, result >= LARGE && queue->free_chunks);
            (*reserved)->is_followed = (size_t)result < size;
        }
    }
    queue->has_sent |= result < 0 && stream->unannounced;
    queue_unlock(queue);
    return result;
}

void stream_commit(struct stream *stream, segment *filled, bool is_filled)
{
    struct queue *queue = stream->queue;
    queue_lock(queue);
    bool is_sent = is_filled && stream->state == CONNECTED && !stream->has_ended;
    bool may_wait = is_sent && filled->is_followed && (stream->unannounced += filled->size) < ANNOUNCED_EVERY;
    if (is_sent)
        send_segment(stream, filled);
    else
        segment_free(queue, filled);
    if ((queue->has_sent = !may_wait || stream->unsent))
        stream->unannounced = 0;
    queue_unlock(queue);
}
