/* What a socket does with a stream: opening, closing, polling, reading and writing. The packets that
 * carry it are net/protocol.c's. */
#include <poll.h>

#include "net/protocol.h"

#define ANNOUNCED_EVERY (2 * CHUNK_BYTES) /* within one write, since the doorbell is an exit */
#define ADDRESS_BASE 0x64400000U /* 100.64.0.0, as in osvhpc/net/addresses.py */
#define NUMBER_BITS 0x3fffffU

struct stream *stream_listen(struct rank *rank, int fd, uint16_t port)
{
    struct queue *queue = queue_for(rank);
    if (!queue || !atomic_compare_exchange_strong(&listener_queues[port], &(uint8_t){0}, queue->index + 1))
        return NULL;
    queue_lock(queue);
    struct stream *stream = stream_create(queue, LISTENING, fd, port);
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
    struct stream *stream = stream_create(queue, OPENING, fd, port);
    stream->header.to = mac_of(number);
    stream->header.to_port = ntohs(peer->sin_port);
    stream_send_again(stream);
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
        stream_leave_listener(stream);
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
        stream_send_segment(stream, segment_create(stream->queue, 0, false));
    stream->has_ended = true;
}

/* It stays until its peer has all that was written. */
static void close_locked(struct stream *stream)
{
    if (stream->listener)
        stream_leave_listener(stream);
    end_writing(stream);
    segments_drop_all(stream, &stream->unread);
    stream->unread_bytes = 0;
    stream->is_closed = true;
    stream->is_awaited = false;
    stream->fd = -1;
    if (!stream->unacknowledged.first)
        stream_destroy(stream);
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
    short found = (streams_drain_for_poll(stream) == stream ? POLLIN : 0);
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
    stream_wake(stream);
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
            segments_drop_first(stream, &stream->unread);
    }
    return done;
}

/* Only while nothing else is unread. A packet stays in the ring until all its bytes are taken. */
static size_t read_ring(struct stream *stream, struct sink *sink)
{
    struct queue *queue = stream->queue;
    size_t done = 0;
    for (struct arrival arrival; !stream->unread.first && queue_peek(queue, &arrival) && has_space(sink);) {
        uint32_t fresh = stream_of_packet(queue, &arrival.packet) == stream ? stream_new_bytes(stream, &arrival) : 0;
        if (!fresh) {
            streams_on_packet(queue, &arrival);
            continue;
        }
        struct sink before = *sink;
        uint32_t part = pour(sink, arrival.data + arrival.size - fresh, fresh);
        if (!queue_is_intact(queue)) {
            *sink = before;
            continue;
        }
        stream_on_acknowledgement(stream, &arrival.packet);
        stream->received += part;
        stream->rounds_waited = 0;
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
    stream_acknowledge_if_due(stream);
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
        stream_send_segment(stream, filled);
    else
        segment_free(queue, filled);
    if ((queue->has_sent = !may_wait || stream->unsent))
        stream->unannounced = 0;
    queue_unlock(queue);
}
