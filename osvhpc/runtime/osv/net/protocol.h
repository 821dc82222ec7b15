/* A stream's state, which net/protocol.c keeps and net/stream.c shows to sockets. All that is declared
 * here expects the lock of the stream's queue. */
#pragma once

#include "net/queue.h"
#include "net/stream.h"

#define WINDOW (10 * CHUNK_BYTES)
#define ACKNOWLEDGED_EVERY (3 * CHUNK_BYTES) /* less waits for a reply to travel with, or a tick */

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
    uint32_t waits_behind, rounds_waited; /* the place in the ring at which its polls last left a packet */

    struct stream *listener, *next_unaccepted;
    unsigned unaccepted_count;
};

static inline bool is_before(uint32_t one, uint32_t other)
{
    return (int32_t)(one - other) < 0;
}

static inline bool has_room(const struct stream *stream)
{
    return is_before(stream->written, stream->peer_limit);
}

/* One more than the index of the queue that has each port's listener. */
extern _Atomic uint8_t listener_queues[1 << 16];

segment *segment_create(struct queue *queue, uint32_t size, bool in_chunk);
void segment_free(struct queue *queue, segment *freed);
void segments_drop_first(struct stream *stream, struct segments *list);
void segments_drop_all(struct stream *stream, struct segments *list);
struct stream *stream_create(struct queue *queue, enum state state, int fd, uint16_t port);
void stream_leave_listener(struct stream *stream);
void stream_destroy(struct stream *stream);
void stream_wake(struct stream *stream);
void stream_send_segment(struct stream *stream, segment *added);
void stream_send_again(struct stream *stream);
void stream_acknowledge_if_due(struct stream *stream);
void stream_on_acknowledgement(struct stream *stream, const struct packet *packet);
struct stream *stream_of_packet(struct queue *queue, const struct packet *packet);
uint32_t stream_new_bytes(const struct stream *stream, const struct arrival *arrival);
void streams_on_packet(struct queue *queue, const struct arrival *arrival);
struct stream *streams_drain_for_poll(struct stream *asker);
