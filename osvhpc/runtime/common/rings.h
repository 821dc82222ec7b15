/* What an OSv guest and its node's switch share: a queue for each vCPU, in a DIMM, and the packets
 * that cross it. While both sides poll, a packet costs neither an exit nor an interrupt. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define QUEUE_BYTES (2 << 20) /* osvhpc/vm/rings.py has this too */
#define MOST_QUEUES 64
#define SEND_RING_BYTES (256 << 10)
#define RECEIVE_RING_BYTES (1 << 20)
#define CHUNK_BYTES (64 << 10)
#define CHUNKS 11
#define LARGE 4096 /* bytes of a packet. From here on, a copy costs more than its bookkeeping */
#define OWN_LINE _Alignas(64)

/* Both count bytes, and wrap round. The producer writes HEAD, and the consumer TAIL. */
struct ring {
    OWN_LINE _Atomic uint32_t head;
    OWN_LINE _Atomic uint32_t tail;
};

/* An entry of a ring. SIZE bytes of a frame follow it. A record never wraps: one whose SIZE is zero
 * says that the next is at the ring's start. In the send ring, the frame goes on with the first
 * CHUNK_SIZE bytes of a chunk, where the guest keeps them until they are acknowledged. */
struct record {
    uint32_t size, chunk, chunk_size, unused;
};

static inline uint32_t record_span(uint32_t size)
{
    return (sizeof(struct record) + size + 63) & ~63U;
}

/* QEMU does not see the switch's stores, so a guest that was saved or moved cannot trust its rings.
 * Before it runs again it finds a new GENERATION. It then empties the rings and copies that number
 * to ACCEPTED, and only from then on does the switch use the queue. */
struct queue_memory {
    _Atomic uint32_t generation, accepted;
    /* Each is set by the side that is about to sleep, and cleared by the side that wakes it. After it has
     * brought a LARGE packet, the switch also looks at the send ring unasked. */
    OWN_LINE _Atomic uint32_t doorbell_for_frames;
    OWN_LINE _Atomic uint32_t doorbell_for_room;
    OWN_LINE _Atomic uint32_t interrupt_for_frames;
    struct ring send, receive;
    _Alignas(4096) char send_data[SEND_RING_BYTES];
    char receive_data[RECEIVE_RING_BYTES];
    char chunks[CHUNKS][CHUNK_BYTES];
};
_Static_assert(sizeof(struct queue_memory) <= QUEUE_BYTES, "a queue fits its share of the DIMM");

/* Where the producer can put a record with SIZE bytes, or NULL. *HEAD is moved past that place. */
static inline struct record *ring_reserve(char *data, uint32_t capacity, uint32_t *head, uint32_t tail,
                                          uint32_t size)
{
    uint32_t at = *head % capacity, span = record_span(size), used = *head - tail;
    uint32_t skipped = span > capacity - at ? capacity - at : 0;
    if (used > capacity || skipped + span > capacity - used)
        return NULL;
    if (skipped)
        ((struct record *)(data + at))->size = 0;
    *head += skipped + span;
    return (struct record *)(data + (skipped ? 0 : at));
}

/* A guest's MAC address is this prefix and its number, as in osvhpc/net/addresses.py. */
struct mac {
    uint8_t prefix[3], number[3];
};

static inline struct mac mac_of(uint32_t number)
{
    return (struct mac){{0x06, 0x6f, 0x73}, {number >> 16, number >> 8, number}};
}

static inline uint32_t mac_number(struct mac mac)
{
    return mac.number[0] << 16 | mac.number[1] << 8 | mac.number[2];
}

#define PACKET_TYPE 0xb588 /* the EtherType for local use, 0x88b5, as a little-endian CPU reads it */

enum packet_kind {
    PACKET_OPEN,     /* asks for a stream to TO_PORT */
    PACKET_REDIRECT, /* that port's listener is on the queue that answers */
    PACKET_REFUSE,   /* no stream can be had, so the caller is to try TCP */
    PACKET_ACCEPT,
    PACKET_DATA,  /* with no bytes, it only acknowledges */
    PACKET_PROBE, /* asks for an acknowledgement */
    PACKET_END,   /* the sender has no more to say. It takes one sequence number */
    PACKET_RESET, /* the sender has no such stream */
};

/* The Ethernet frame of a stream between two OSv guests. Its bytes follow. */
struct packet {
    struct mac to, from;
    uint16_t type;
    uint8_t kind, to_queue, from_queue, unused[3];
    uint16_t to_port, from_port;
    uint64_t to_id, from_id;
    /* In bytes of the stream: where these start, how many the sender has received, and how many it
     * has room for in all. */
    uint32_t sequence, received, limit, padding;
};

static inline struct packet packet_answer(const struct packet *asked, enum packet_kind kind)
{
    return (struct packet){.to = asked->from, .from = asked->to, .type = PACKET_TYPE, .kind = kind,
                           .to_queue = asked->from_queue, .from_queue = asked->to_queue,
                           .to_id = asked->from_id, .from_id = asked->to_id};
}
