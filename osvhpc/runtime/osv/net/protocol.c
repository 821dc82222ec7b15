/* OSv's TCP stack copies each byte three times, and takes an interrupt for each message. This is the
 * protocol that stands in for it between OSv guests. net/stream.h says how it differs. */
#include "net/protocol.h"

#include "fs/local/local.h"

#define FIRST_TIMEOUT 20U /* in ticks. It doubles three times */
#define TRIES_TO_OPEN 8
#define TRIES_WHEN_CLOSED 40
#define MOST_UNACCEPTED 8192
/* A packet may come in the middle of one round. Its owner sees it in the next, and may then read only
 * a message's header. */
#define ROUNDS_IN_RING 3

_Atomic uint8_t listener_queues[1 << 16];

static void append(struct segments *list, segment *added)
{
    added->next = NULL;
    *(list->first ? &list->last->next : &list->first) = added;
    list->last = added;
}

segment *segment_create(struct queue *queue, uint32_t size, bool in_chunk)
{
    segment *made = resize(NULL, sizeof *made + (in_chunk ? 0 : size));
    *made = (segment){.size = size, .chunk = in_chunk ? __builtin_ctz(queue->free_chunks) : -1};
    made->data = in_chunk ? queue->memory->chunks[made->chunk] : (char *)(made + 1);
    if (in_chunk)
        queue->free_chunks &= ~(1U << made->chunk);
    return made;
}

void segment_free(struct queue *queue, segment *freed)
{
    if (freed->chunk >= 0)
        queue->free_chunks |= 1U << freed->chunk;
    free(freed);
}

void segments_drop_first(struct stream *stream, struct segments *list)
{
    segment *first = list->first;
    list->first = first->next;
    if (stream->unsent == first)
        stream->unsent = first->next;
    segment_free(stream->queue, first);
}

void segments_drop_all(struct stream *stream, struct segments *list)
{
    while (list->first)
        segments_drop_first(stream, list);
}

struct stream *stream_create(struct queue *queue, enum state state, int fd, uint16_t port)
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

void stream_leave_listener(struct stream *stream)
{
    struct stream **place = &stream->listener->next_unaccepted;
    while (*place != stream)
        place = &(*place)->next_unaccepted;
    *place = stream->next_unaccepted;
    stream->listener->unaccepted_count--;
    stream->listener = NULL;
}

void stream_destroy(struct stream *stream)
{
    if (stream->listener)
        stream_leave_listener(stream);
    segments_drop_all(stream, &stream->unacknowledged);
    segments_drop_all(stream, &stream->unread);
    stream->queue->streams[(uint32_t)stream->header.from_id] = NULL;
    free(stream);
}

void stream_wake(struct stream *stream)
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

void stream_send_segment(struct stream *stream, segment *added)
{
    added->sequence = stream->written;
    stream->written += added->size ?: 1;
    append(&stream->unacknowledged, added);
    stream->unsent = stream->unsent ?: added;
    send_unsent(stream);
    queue_start_timer(stream->queue);
}

/* Whether it waits for something from its peer, which may have been lost. */
static bool is_owed_an_answer(const struct stream *stream)
{
    return stream->state == OPENING || stream->state == ACCEPTING ||
           (stream->state == CONNECTED && (stream->unacknowledged.first || !(has_room(stream) || stream->has_ended)));
}

void stream_send_again(struct stream *stream)
{
    stream->ticks = 0;
    if ((stream->unsent = stream->unacknowledged.first))
        send_unsent(stream);
    else
        send_packet(stream, stream->state == OPENING ? PACKET_OPEN : stream->state == ACCEPTING ? PACKET_ACCEPT : PACKET_PROBE, NULL);
}

/* The switch looks at a queue whenever it brings a large packet. So this needs no doorbell while the
 * peer has room enough to cause another acknowledgement, which rings if this one is still there. */
static void acknowledge_quietly(struct stream *stream)
{
    struct queue *queue = stream->queue;
    bool must_ring = queue->has_sent || queue_has_unsent(queue);
    uint32_t room = stream->told_limit - stream->received;
    queue_start_timer(queue); /* which rings if nothing else does */
    if (send_packet(stream, PACKET_DATA, NULL))
        queue->has_sent = must_ring || room < queue_bytes_arrived(queue) + ACKNOWLEDGED_EVERY;
}

void stream_acknowledge_if_due(struct stream *stream)
{
    if (stream->state != CONNECTED)
        return;
    if (stream->received - stream->told_received >= ACKNOWLEDGED_EVERY ||
        limit_of_window(stream) - stream->told_limit >= ACKNOWLEDGED_EVERY)
        acknowledge_quietly(stream);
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
    stream_wake(stream);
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
        struct stream *stream = stream_create(queue, ACCEPTING, -1, packet->to_port), **place = &listener->next_unaccepted;
        stream->header.to = packet->from;
        stream->header.to_queue = packet->from_queue;
        stream->header.to_port = packet->from_port;
        stream->header.to_id = packet->from_id;
        stream->listener = listener;
        while (*place)
            place = &(*place)->next_unaccepted;
        *place = stream;
        listener->unaccepted_count++;
        stream_send_again(stream);
        queue_start_timer(queue);
    }
}

static void on_answer_to_open(struct stream *stream, const struct packet *packet)
{
    if (packet->kind == PACKET_REFUSE) {
        give_way(stream);
    } else if (packet->kind == PACKET_REDIRECT) {
        stream->header.to_queue = packet->from_queue;
        stream_send_again(stream);
    } else if (packet->kind == PACKET_ACCEPT) {
        stream->header.to_queue = packet->from_queue;
        stream->header.to_id = packet->from_id;
        stream->state = CONNECTED;
        stream->ticks = stream->tries = 0;
        send_packet(stream, PACKET_DATA, NULL);
        stream_wake(stream);
    }
}

static void on_reset(struct stream *stream)
{
    if (stream->is_closed || stream->state == ACCEPTING) {
        stream_destroy(stream);
        return;
    }
    stream->state = BROKEN;
    stream->error = stream->peer_has_ended ? 0 : ECONNRESET;
    segments_drop_all(stream, &stream->unacknowledged);
    stream_wake(stream);
}

void stream_on_acknowledgement(struct stream *stream, const struct packet *packet)
{
    if (stream->state == ACCEPTING) {
        stream->state = CONNECTED;
        stream->ticks = stream->tries = 0;
        stream_wake(stream->listener);
    }
    for (segment *first; (first = stream->unacknowledged.first) && is_before(first->sequence, packet->received) &&
                         !is_before(packet->received, first->sequence + first->size);) {
        segments_drop_first(stream, &stream->unacknowledged);
        stream->ticks = stream->tries = 0;
    }
    if (is_before(stream->peer_limit, packet->limit)) {
        bool had_room = has_room(stream);
        stream->peer_limit = packet->limit;
        if (!had_room)
            stream_wake(stream);
    }
}

struct stream *stream_of_packet(struct queue *queue, const struct packet *packet)
{
    struct stream *stream = (uint32_t)packet->to_id < queue->stream_places ? queue->streams[(uint32_t)packet->to_id] : NULL;
    if (!stream || packet->kind == PACKET_OPEN || stream->header.from_id != packet->to_id ||
        mac_number(stream->header.to) != mac_number(packet->from))
        return NULL;
    bool is_its_peer = (stream->state == ACCEPTING || stream->state == CONNECTED) && stream->header.to_id == packet->from_id;
    return is_its_peer || stream->state == OPENING ? stream : NULL;
}

/* How many of the packet's bytes come next in the stream. They are its last. */
uint32_t stream_new_bytes(const struct stream *stream, const struct arrival *arrival)
{
    uint32_t known = stream->received - arrival->packet.sequence;
    bool takes_bytes = stream->state == CONNECTED && !stream->peer_has_ended && stream->unread_bytes < 2 * WINDOW;
    return takes_bytes && arrival->packet.kind == PACKET_DATA && known < arrival->size ? arrival->size - known : 0;
}

static void on_bytes(struct stream *stream, const struct arrival *arrival)
{
    uint32_t size = stream_new_bytes(stream, arrival);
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
        stream_wake(stream);
    /* Bytes that come twice show that an acknowledgement was lost. */
    if (packet->kind != PACKET_DATA || (arrival->size && !size))
        send_packet(stream, PACKET_DATA, NULL);
    stream_acknowledge_if_due(stream);
}

void streams_on_packet(struct queue *queue, const struct arrival *arrival)
{
    const struct packet *packet = &arrival->packet;
    struct stream *stream = stream_of_packet(queue, packet);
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
        stream_on_acknowledgement(stream, packet);
        on_bytes(stream, arrival);
        if (stream->is_closed && !stream->unacknowledged.first)
            stream_destroy(stream);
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
        streams_on_packet(queue, &arrival);
    send_stalled(queue);
}

static bool has_patience(struct stream *asker)
{
    if (asker->waits_behind != asker->queue->receive_tail)
        asker->rounds_waited = 0;
    asker->waits_behind = asker->queue->receive_tail;
    return asker->rounds_waited++ < ROUNDS_IN_RING;
}

/* A large packet stays in the ring for a few rounds of polls, so that a read can take it from there
 * with one copy less. Gives the stream that it is for. */
struct stream *streams_drain_for_poll(struct stream *asker)
{
    struct queue *queue = asker->queue;
    send_stalled(queue);
    for (struct arrival arrival; queue_peek(queue, &arrival); streams_on_packet(queue, &arrival)) {
        struct stream *owner = arrival.size < LARGE ? NULL : stream_of_packet(queue, &arrival.packet);
        if (owner && owner->fd >= 0 && stream_new_bytes(owner, &arrival) && has_patience(asker)) {
            stream_wake(owner);
            return owner;
        }
    }
    return NULL;
}

void streams_send_again(struct queue *queue)
{
    EACH_STREAM(stream, queue)
        if (is_owed_an_answer(stream))
            stream_send_again(stream);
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
            stream_destroy(stream);
        else
            stream_send_again(stream);
    }
    return needs_more;
}
