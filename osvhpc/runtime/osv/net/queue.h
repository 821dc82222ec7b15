/* The guest's side of the queues that it shares with its node's switch (common/rings.h). */
#pragma once

#include "rings.h"
#include "sys/rank.h"

struct stream;

/* Its lock also guards its streams. */
struct queue {
    OWN_LINE pthread_mutex_t lock;
    struct queue_memory *memory;
    unsigned index;
    uint32_t generation, send_head, receive_tail;
    unsigned free_chunks;  /* a bit for each */
    bool has_sent, has_taken; /* since the doorbell was last thought of */

    /* While a rank polls the queue, interrupts are off, and a timer notices when it stops. */
    atomic_bool interrupts, was_polled;
    unsigned polls_since_sleep;
    bool is_ticking, has_timer;
    pthread_cond_t tick_wanted;

    struct stream **streams; /* by the low half of their ids */
    uint32_t stream_places, streams_made;
    bool is_stalled; /* a stream found the send ring full */
};

/* The first packet in the receive ring. Its bytes stay there. */
struct arrival {
    struct packet packet;
    const char *data;
    uint32_t size;
};

/* net/queue.c. All but the first four expect the queue's lock. */
extern uint32_t own_number;
struct queue *queue_for(const struct rank *rank); /* NULL if the guest has none */
bool queue_has_news(const struct queue *queue);
void queue_lock(struct queue *queue);
void queue_unlock(struct queue *queue); /* rings the doorbell if need be */
/* The packet's bytes are DATA or, if that is NULL, in a chunk. False if the ring is full. */
bool queue_send(struct queue *queue, const struct packet *packet, const void *data, int chunk, uint32_t size);
bool queue_peek(struct queue *queue, struct arrival *arrival);
/* False if the guest was saved or moved since queue_peek. What was read from the ring is then junk. */
bool queue_is_intact(const struct queue *queue);
void queue_take(struct queue *queue, const struct arrival *arrival);
bool queue_has_unsent(const struct queue *queue);
uint32_t queue_bytes_arrived(const struct queue *queue); /* with their records */
void queue_note_poll(struct queue *queue, bool will_sleep);
void queue_start_timer(struct queue *queue);

/* net/protocol.c */
void streams_drain(struct queue *queue);
void streams_send_again(struct queue *queue);
bool streams_tick(struct queue *queue); /* true if they need another */
