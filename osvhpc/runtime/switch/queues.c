/* The ports in an OSv guest's shared memory, which common/rings.h describes. The doorbell is a
 * socket that leads to a serial port of the guest's. A byte on it wakes the other side. */
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "switch.h"

#define BATCH 64 /* records, after which other ports get their turn */

struct queue {
    struct port port;
    struct queue_memory *memory;
    uint32_t generation, send_tail, receive_head;
    int doorbell;
    bool was_fed; /* with a large packet, since queues_serve_fed */
};

struct doorbell {
    struct port port;
    int fd;
    void *memory;
    bool has_more; /* a queue was left with records in it */
};

static bool any_was_fed;

static void interrupt(int doorbell)
{
    send(doorbell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); /* if it is full, one is on its way */
}

bool queue_is_ready(struct port *port)
{
    struct queue *queue = (struct queue *)port;
    return queue->memory->accepted == queue->generation;
}

static bool has_records(struct queue *queue)
{
    return !queue->port.broken && queue_is_ready(&queue->port) && queue->memory->send.head != queue->send_tail;
}

/* Gives the bytes that the record takes in the ring, or 0 if it is malformed. */
static uint32_t forward_record(struct queue *queue)
{
    uint32_t at = queue->send_tail % SEND_RING_BYTES;
    const char *start = queue->memory->send_data + at;
    struct record record = *(const volatile struct record *)start;
    struct frame frame = {.head_size = sizeof(struct packet)};
    if (!record.size)
        return SEND_RING_BYTES - at;
    if (record.size < frame.head_size || record.size > LARGEST_FRAME || record_span(record.size) > SEND_RING_BYTES - at ||
        (record.chunk_size && (record.size > frame.head_size || record.chunk >= CHUNKS || record.chunk_size > CHUNK_BYTES)))
        return 0;
    memcpy(frame.head.bytes, start + sizeof record, frame.head_size);
    atomic_signal_fence(memory_order_seq_cst); /* the compiler must use this copy, and not read again */
    frame.body = record.chunk_size ? queue->memory->chunks[record.chunk] : start + sizeof record + frame.head_size;
    frame.body_size = record.chunk_size ?: record.size - frame.head_size;
    forward(&queue->port, &frame);
    return record_span(record.size);
}

static bool receive(struct port *port)
{
    struct queue *queue = (struct queue *)port;
    int count = 0;
    for (; count < BATCH && has_records(queue); count++) {
        uint32_t waiting = queue->memory->send.head - queue->send_tail;
        uint32_t span = waiting <= SEND_RING_BYTES ? forward_record(queue) : 0;
        port->broken = !span || span > waiting;
        atomic_store_explicit(&queue->memory->send.tail, queue->send_tail += span, memory_order_release);
    }
    return count;
}

static size_t write_record(struct port *port, const struct iovec parts[2])
{
    struct queue *queue = (struct queue *)port;
    struct queue_memory *memory = queue->memory;
    uint32_t first = parts[0].iov_len - LENGTH_BYTES, size = first + parts[1].iov_len;
    if (!queue_is_ready(port))
        return 0;
    struct record *record = ring_reserve(memory->receive_data, RECEIVE_RING_BYTES, &queue->receive_head,
                                         memory->receive.tail, size);
    if (!record)
        return 0;
    *record = (struct record){.size = size};
    memcpy(record + 1, (char *)parts[0].iov_base + LENGTH_BYTES, first);
    if (parts[1].iov_len)
        memcpy((char *)(record + 1) + first, parts[1].iov_base, parts[1].iov_len);
    memory->receive.head = queue->receive_head;
    if (!is_polling && size >= sizeof(struct packet) + LARGE)
        any_was_fed = queue->was_fed = true;
    if (memory->interrupt_for_frames && atomic_exchange(&memory->interrupt_for_frames, 0))
        interrupt(queue->doorbell);
    return LENGTH_BYTES + size;
}

static void await_room(struct port *port, bool wanted)
{
    ((struct queue *)port)->memory->doorbell_for_room = wanted && !is_polling;
}

static const struct port_kind queue_kind = {receive, write_record, await_room, NULL, true};

bool queues_serve_fed(void)
{
    struct port *first = any_was_fed ? ports : NULL;
    any_was_fed = false;
    for (struct port *port = first; port; port = port->next) {
        struct queue *queue = (struct queue *)port;
        if (port->kind == &queue_kind && queue->was_fed) {
            queue->was_fed = false;
            port_serve(port);
        }
    }
    return any_was_fed;
}

/* A socket with room is always writable, so asking for that brings the poller back here. */
static void come_back(struct doorbell *doorbell, bool wanted)
{
    if (wanted != doorbell->has_more)
        port_ask_for_room(doorbell->fd, doorbell->has_more = wanted);
}

static bool answer_doorbell(struct port *port)
{
    struct doorbell *doorbell = (struct doorbell *)port;
    char bytes[256];
    ssize_t got = recv(doorbell->fd, bytes, sizeof bytes, MSG_DONTWAIT);
    if (!got || (got < 0 && errno != EAGAIN && errno != EINTR))
        port_break(port, doorbell->fd);
    bool has_more = false;
    for (unsigned i = 0; !is_polling && i < port->guest->queue_count; i++) {
        struct queue *queue = (struct queue *)port->guest->queues[i];
        port_serve(&queue->port);
        if (!queue->memory->doorbell_for_frames)
            queue->memory->doorbell_for_frames = true;
        has_more |= has_records(queue);
    }
    come_back(doorbell, has_more);
    return true;
}

static void release_doorbell(struct port *port)
{
    struct doorbell *doorbell = (struct doorbell *)port;
    port_unwatch(doorbell->fd);
    close(doorbell->fd);
    munmap(doorbell->memory, (size_t)port->guest->queue_count * QUEUE_BYTES);
}

void queues_attach(struct guest *guest, int fd, int memory, uint32_t generation, unsigned count)
{
    static const struct port_kind doorbell_kind = {.receive = answer_doorbell, .release = release_doorbell};
    char *start = mmap(NULL, (size_t)count * QUEUE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    if (start == MAP_FAILED)
        die("cannot map a guest's rings: %s", strerror(errno));
    close(memory);
    for (; guest->queue_count < count; guest->queue_count++) {
        struct queue *queue = port_create(&queue_kind, sizeof *queue, guest);
        queue->memory = (struct queue_memory *)(start + (size_t)guest->queue_count * QUEUE_BYTES);
        queue->generation = generation;
        queue->doorbell = fd;
        guest->queues[guest->queue_count] = &queue->port;
    }
    struct doorbell *doorbell = port_create(&doorbell_kind, sizeof *doorbell, guest);
    doorbell->memory = start;
    port_watch(&doorbell->port, doorbell->fd = fd);
    interrupt(fd); /* a guest that sleeps must notice the new generation */
}
