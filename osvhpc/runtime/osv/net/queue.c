/* A frame through OSv's virtio driver costs an exit, an interrupt and two threads' turns. These
 * queues cost none of that while a rank polls, as MPI does. The doorbell, for a side that sleeps, is
 * the second serial port. */
#include "net/queue.h"

#include <sys/io.h>
#include <unistd.h>

#include "compat/kernel.h"
#include "mm/mm.h"
#include "net/stream.h"

#define TICK_MICROSECONDS 10000
#define POLLS_OF_A_SPINNER 32 /* with no sleep between them */

enum { UART_DATA = 0x2f8, UART_INTERRUPTS, UART_MODEM = 0x2fc, UART_STATUS, UART_IRQ = 3 };
enum { DATA_HAS_COME = 1, INTERRUPT_LINE_ON = 8 };

uint32_t own_number;
static struct queue queues[MOST_QUEUES];
static atomic_int queue_count;

struct queue *queue_for(const struct rank *rank)
{
    return queue_count ? &queues[rank->home_cpu % queue_count] : NULL;
}

bool queue_is_intact(const struct queue *queue)
{
    atomic_thread_fence(memory_order_acquire);
    return queue->memory->generation == queue->generation;
}

bool queue_has_news(const struct queue *queue)
{
    return queue->memory->receive.head != queue->receive_tail || !queue_is_intact(queue) || queue->is_stalled;
}

static void ring_doorbell(void)
{
    outb(0, UART_DATA);
}

static void start_afresh(struct queue *queue)
{
    struct queue_memory *memory = queue->memory;
    queue->generation = memory->generation;
    memory->send.head = memory->send.tail = queue->send_head = 0;
    memory->receive.head = memory->receive.tail = queue->receive_tail = 0;
    memory->doorbell_for_frames = memory->doorbell_for_room = false;
    memory->interrupt_for_frames = queue->interrupts;
    memory->accepted = queue->generation;
    streams_send_again(queue);
    ring_doorbell();
}

void queue_lock(struct queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    if (!queue_is_intact(queue))
        start_afresh(queue);
}

static bool claim(_Atomic uint32_t *flag)
{
    return *flag && atomic_exchange(flag, false);
}

void queue_unlock(struct queue *queue)
{
    bool rings = queue->has_sent && claim(&queue->memory->doorbell_for_frames);
    rings |= queue->has_taken && claim(&queue->memory->doorbell_for_room);
    queue->has_sent = queue->has_taken = false;
    pthread_mutex_unlock(&queue->lock);
    if (rings)
        ring_doorbell();
}

bool queue_send(struct queue *queue, const struct packet *packet, const void *data, int chunk, uint32_t size)
{
    struct queue_memory *memory = queue->memory;
    uint32_t in_ring = sizeof *packet + (data ? size : 0);
    struct record *record = ring_reserve(memory->send_data, SEND_RING_BYTES, &queue->send_head, memory->send.tail, in_ring);
    if (!record)
        return false;
    *record = (struct record){in_ring, chunk, data ? 0 : size, 0};
    *(struct packet *)(record + 1) = *packet;
    if (data)
        memcpy((char *)(record + 1) + sizeof *packet, data, size);
    memory->send.head = queue->send_head;
    return queue->has_sent = true;
}

bool queue_peek(struct queue *queue, struct arrival *arrival)
{
    while (queue->memory->receive.head != queue->receive_tail) {
        uint32_t at = queue->receive_tail % RECEIVE_RING_BYTES, left = RECEIVE_RING_BYTES - at;
        const struct record *record = (void *)(queue->memory->receive_data + at);
        uint32_t size = *(const volatile uint32_t *)&record->size;
        bool is_packet = size >= sizeof arrival->packet && size <= left - sizeof *record;
        if (is_packet)
            *arrival = (struct arrival){*(struct packet *)(record + 1), (char *)(record + 1) + sizeof arrival->packet,
                                        size - sizeof arrival->packet};
        if (!queue_is_intact(queue))
            start_afresh(queue);
        else if (is_packet)
            return true;
        else
            queue->receive_tail += left;
    }
    return false;
}

void queue_take(struct queue *queue, const struct arrival *arrival)
{
    queue->receive_tail += record_span(sizeof arrival->packet + arrival->size);
    queue->memory->receive.tail = queue->receive_tail;
    queue->has_taken = true;
}

bool queue_has_unsent(const struct queue *queue)
{
    return queue->memory->send.tail != queue->send_head;
}

uint32_t queue_bytes_arrived(const struct queue *queue)
{
    return queue->memory->receive.head - queue->receive_tail;
}

/* The flag is set first, so a packet either is seen here or interrupts. */
static void drain_and_arm(struct queue *queue)
{
    do {
        streams_drain(queue);
        if (queue->interrupts)
            queue->memory->interrupt_for_frames = true;
    } while (queue->interrupts && queue->memory->receive.head != queue->receive_tail);
}

void queue_note_poll(struct queue *queue, bool will_sleep)
{
    if (will_sleep) {
        queue->polls_since_sleep = 0;
        queue->interrupts = true;
        drain_and_arm(queue);
    } else if (queue->interrupts && ++queue->polls_since_sleep > POLLS_OF_A_SPINNER) {
        queue->memory->interrupt_for_frames = queue->interrupts = false;
        queue_start_timer(queue);
    }
}

static void *tick(void *argument)
{
    for (struct queue *queue = argument;;) {
        usleep(TICK_MICROSECONDS);
        queue_lock(queue);
        if (!atomic_exchange(&queue->was_polled, false) && !queue->interrupts) {
            queue->interrupts = true;
            queue->polls_since_sleep = 0;
        }
        if (queue->interrupts) /* or else a rank is polling, and takes its packets with one copy less */
            drain_and_arm(queue);
        queue->is_ticking = streams_tick(queue) || !queue->interrupts;
        queue->has_sent |= queue_has_unsent(queue);
        queue_unlock(queue);
        pthread_mutex_lock(&queue->lock);
        while (!queue->is_ticking) /* a rank that only computes is left in peace */
            pthread_cond_wait(&queue->tick_wanted, &queue->lock);
        pthread_mutex_unlock(&queue->lock);
    }
    return NULL;
}

void queue_start_timer(struct queue *queue)
{
    if (queue->is_ticking)
        return;
    queue->is_ticking = true;
    if (!queue->has_timer)
        start_thread(tick, queue, queue->index);
    queue->has_timer = true;
    pthread_cond_signal(&queue->tick_wanted);
}

static uint32_t on_interrupt(void *unused)
{
    (void)unused;
    while (inb(UART_STATUS) & DATA_HAS_COME)
        inb(UART_DATA);
    for (struct queue *queue = queues; queue < queues + queue_count; queue++) {
        if (!queue_is_intact(queue) || (queue->interrupts && !queue->memory->interrupt_for_frames)) {
            queue_lock(queue);
            drain_and_arm(queue);
            queue_unlock(queue);
        }
    }
    return 0;
}

void queues_attach(uint64_t physical, uint32_t number)
{
    if (queue_count)
        return;
    char *memory = pages_map_dimm(physical, (uint64_t)cpu_count * QUEUE_BYTES);
    own_number = number;
    for (int i = 0; i < cpu_count; i++) {
        struct queue_memory *shared = (void *)(memory + (size_t)i * QUEUE_BYTES);
        /* Ids start anywhere, so that no packet for an earlier guest at this address fits one. */
        queues[i] = (struct queue){.lock = PTHREAD_MUTEX_INITIALIZER, .tick_wanted = PTHREAD_COND_INITIALIZER,
                                   .memory = shared, .index = i, .free_chunks = (1 << CHUNKS) - 1,
                                   .interrupts = true, .streams_made = shared->generation};
    }
    if (!kernel_handle_interrupt(UART_IRQ, on_interrupt))
        die("cannot take the doorbell's interrupt");
    queue_count = cpu_count;
    outb(INTERRUPT_LINE_ON, UART_MODEM);
    outb(DATA_HAS_COME, UART_INTERRUPTS);
    on_interrupt(NULL);
}
