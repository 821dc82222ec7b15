/* Two rings in shared memory carry the same records as the serial port, with no exit from the guest.
 *
 * A writer uses its ring only while the reader listens, the record fits, and the reader has taken
 * all that went by the port. A reader empties its ring before it takes a record from the port. So
 * records keep their order.
 *
 * A reader may stop listening just as a record is written. So it looks once more when it has
 * stopped, and the writer looks again before it sleeps, and wakes the reader through the port.
 * QEMU leaves out fences when it emulates a single CPU, so the writer lets a moment pass first. */
#pragma once

#include <stdatomic.h>
#include <string.h>

#include "util.h"
#include "wire.h"

#define RING_ROOM (RINGS_SIZE / 2 - 192)

struct ring {
    _Alignas(64) volatile uint32_t written; /* where the next record will start */
    _Alignas(64) volatile uint32_t read;
    volatile uint32_t listens;
    volatile uint32_t taken_from_port; /* records, since the rings were attached */
    _Alignas(64) char data[RING_ROOM];
};

struct rings {
    volatile uint64_t token;    /* from CALL_RINGS. The proxy clears it when it lets go */
    volatile uint32_t deferred; /* the tag of the last call whose reply will come by the port */
    volatile uint32_t proxy_has_ram;
    struct ring calls, messages;
};
_Static_assert(sizeof(struct rings) <= RINGS_SIZE, "they fit their place");

/* Each of these reads a position once and reduces it, so the other side cannot lead it astray. */
static inline uint32_t ring_used(const struct ring *ring)
{
    uint32_t used = (ring->written % RING_ROOM + RING_ROOM - ring->read % RING_ROOM) % RING_ROOM;
    atomic_signal_fence(memory_order_acquire);
    return used;
}

static inline bool ring_accepts(const struct ring *ring, uint32_t sent_by_port, size_t size)
{
    return ring->listens && ring->taken_from_port == sent_by_port && size < RING_ROOM - ring_used(ring);
}

/* Copies to SKIP bytes after the last record. SKIP + SIZE is less than RING_ROOM. */
static inline void ring_put(struct ring *ring, size_t skip, const void *data, size_t size)
{
    size_t at = (ring->written + skip) % RING_ROOM, first = LESSER(size, RING_ROOM - at);
    if (first)
        memcpy(ring->data + at, data, first);
    if (first < size)
        memcpy(ring->data, (const char *)data + first, size - first);
}

static inline void ring_publish(struct ring *ring, size_t size)
{
    atomic_signal_fence(memory_order_release);
    ring->written = (ring->written + size) % RING_ROOM;
}

/* SIZE is at most what ring_used gave. */
static inline void ring_take(struct ring *ring, void *to, size_t size)
{
    size_t at = ring->read % RING_ROOM, first = LESSER(size, RING_ROOM - at);
    memcpy(to, ring->data + at, first);
    if (first < size)
        memcpy((char *)to + first, ring->data, size - first);
    atomic_signal_fence(memory_order_release);
    ring->read = (at + size) % RING_ROOM;
}
