/* OSv has no driver for virtio-serial, so this is one (legacy PCI interface, many ports).
 * It spares the guest a network, and the host a TCP port that other users could reach. */
#include "host/virtio_serial.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/io.h>
#include <unistd.h>

#include "compat/kernel.h"
#include "arch/pci.h"
#include "util.h"

#define PCI_ID 0x10031af4
#define FEATURE_MULTIPORT 2
#define NO_INTERRUPT 1
#define DEVICE_WRITES 2
#define RECEIVE_BUFFERS 72 /* enough for the largest reply */
#define SPIN_TURNS 20000
#define RECEIVE_SIZE 4096 /* QEMU reads no more at a time */
#define SEND_SIZE (128 * 1024)
#define CONTROL_SIZE 128

enum { GUEST_FEATURES = 4, QUEUE_PAGE = 8, QUEUE_SIZE = 12, QUEUE_SELECT = 14, QUEUE_NOTIFY = 16,
       STATUS = 18, INTERRUPT_STATUS = 19, MAX_PORTS = 24 };
enum { DEVICE_READY = 0, DEVICE_ADD = 1, PORT_READY = 3, PORT_OPEN = 6 };

struct queue {
    uint16_t number, size, seen;
    struct { uint64_t address; uint32_t size; uint16_t flags, next; } *descriptors;
    volatile struct { uint16_t flags, index, ring[]; } *available;
    volatile struct { uint16_t flags, index; struct { uint32_t id, size; } ring[]; } *used;
    char *memory;
    size_t buffer_size;
};

struct port {
    struct queue in, out;
    atomic_bool connected;
    port_receiver *receiver;
    void *owner;
};

struct control {
    uint32_t port;
    uint16_t event, value;
};

static uint16_t device;
static struct port *ports, control;
static unsigned port_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards all but the ports' out queues */

static void offer(struct queue *queue, uint16_t id)
{
    queue->available->ring[queue->available->index % queue->size] = id;
    atomic_thread_fence(memory_order_release);
    queue->available->index++;
}

static void notify(struct queue *queue)
{
    atomic_thread_fence(memory_order_seq_cst);
    outw(queue->number, device + QUEUE_NOTIFY);
}

/* Even queues receive and odd ones send. With no BUFFERS, the queue gets all that it can hold. */
static void set_up_queue(struct queue *queue, unsigned number, unsigned buffers, size_t buffer_size)
{
    bool receives = number % 2 == 0;
    outw(number, device + QUEUE_SELECT);
    uint16_t size = inw(device + QUEUE_SIZE);
    size_t used_offset = (18 * size + 6 + 4095) & ~4095, total = used_offset + 8 * size + 6;
    char *ring = memset(kernel_allocate_for_device(total), 0, total);
    buffers = buffers ? buffers : size;
    *queue = (struct queue){
        .number = number, .size = size, .buffer_size = buffer_size,
        .descriptors = (void *)ring, .available = (void *)(ring + 16 * size),
        .used = (void *)(ring + used_offset),
        .memory = kernel_allocate_for_device(buffers * buffer_size),
    };
    queue->available->flags = receives ? 0 : NO_INTERRUPT;
    for (unsigned id = 0; id < buffers; id++) {
        queue->descriptors[id].address = kernel_physical_address(queue->memory) + id * buffer_size;
        queue->descriptors[id].size = buffer_size;
        queue->descriptors[id].flags = receives ? DEVICE_WRITES : 0;
        if (receives)
            offer(queue, id);
    }
    outl(kernel_physical_address(ring) >> 12, device + QUEUE_PAGE);
}

/* QEMU takes the bytes during the notification, unless the host's socket is full. */
static void send(struct port *port, const void *data, size_t size)
{
    struct queue *queue = &port->out;
    memcpy(queue->memory, data, size);
    queue->descriptors[0].size = size;
    offer(queue, 0);
    notify(queue);
    while (queue->used->index != queue->available->index && port->connected)
        usleep(50);
}

static void send_control(uint32_t port, uint16_t event, uint16_t value)
{
    send(&control, &(struct control){port, event, value}, sizeof(struct control));
}

/* A full buffer is usually followed by another, and spinning costs less than an interrupt. */
static bool has_more(struct queue *queue, bool likely)
{
    for (int turn = likely ? SPIN_TURNS : 0; turn && queue->seen == queue->used->index;)
        turn--;
    return queue->seen != queue->used->index;
}

static void drain(struct port *port)
{
    struct queue *queue = &port->in;
    while (queue->size && has_more(queue, false)) {
        queue->available->flags = NO_INTERRUPT;
        for (uint32_t size = 0; has_more(queue, size == RECEIVE_SIZE);) {
            atomic_thread_fence(memory_order_acquire);
            uint32_t id = queue->used->ring[queue->seen % queue->size].id;
            size = queue->used->ring[queue->seen++ % queue->size].size;
            if (port->receiver)
                port->receiver(port->owner, queue->memory + id * queue->buffer_size, size);
            offer(queue, id);
        }
        queue->available->flags = 0;
        notify(queue);
    }
}

static void on_control(void *unused, const void *data, size_t size)
{
    const struct control *message = data;
    (void)unused;
    if (size < sizeof *message || message->event != PORT_OPEN || message->port >= port_count)
        return;
    struct port *port = &ports[message->port];
    port->connected = message->value;
    if (!port->connected && port->receiver) {
        drain(port);
        port->receiver(port->owner, NULL, 0);
    }
}

static uint32_t on_interrupt(void *unused)
{
    (void)unused;
    inb(device + INTERRUPT_STATUS); /* acknowledges it, so that later data interrupts again */
    pthread_mutex_lock(&lock);
    drain(&control);
    for (unsigned number = 1; number < port_count; number++)
        drain(&ports[number]);
    pthread_mutex_unlock(&lock);
    return 0;
}

void ports_start(void)
{
    int slot = pci_find(PCI_ID);
    if (slot < 0)
        die("the guest has no virtio-serial device");
    device = pci_read(slot, 0x10) & ~3;
    pci_write(slot, PCI_COMMAND, PCI_IO | PCI_BUS_MASTER);
    outb(0, device + STATUS);
    outb(3, device + STATUS);
    outl(FEATURE_MULTIPORT, device + GUEST_FEATURES);

    port_count = inl(device + MAX_PORTS);
    ports = allocate(port_count * sizeof *ports);
    control.connected = true;
    control.receiver = on_control;
    set_up_queue(&control.in, 2, 0, CONTROL_SIZE);
    set_up_queue(&control.out, 3, 1, CONTROL_SIZE);
    outb(7, device + STATUS);
    /* The ports are known, so DEVICE_READY is not sent: QEMU would announce them all at once,
     * and drop what does not fit the control queue. */
    for (unsigned number = 1; number < port_count; number++) {
        send_control(number, PORT_READY, 1);
        drain(&control);
    }
    if (!kernel_handle_interrupt(pci_read(slot, 0x3c) & 0xff, on_interrupt))
        die("cannot take the virtio-serial interrupt");
    on_interrupt(NULL);
}

bool port_open(unsigned number, port_receiver *receiver, void *owner)
{
    pthread_mutex_lock(&lock);
    bool free = number > 0 && number < port_count && !ports[number].receiver;
    if (free && !ports[number].in.size) { /* most ports of a large guest are never used */
        set_up_queue(&ports[number].in, 2 * number + 2, RECEIVE_BUFFERS, RECEIVE_SIZE);
        set_up_queue(&ports[number].out, 2 * number + 3, 1, SEND_SIZE);
    }
    if (free) {
        ports[number].receiver = receiver;
        ports[number].owner = owner;
        send_control(number, PORT_OPEN, 1);
        notify(&ports[number].in);
    }
    pthread_mutex_unlock(&lock);
    return free;
}

void port_close(unsigned number)
{
    pthread_mutex_lock(&lock);
    send_control(number, PORT_OPEN, 0);
    ports[number].receiver = NULL;
    drain(&ports[number]);
    pthread_mutex_unlock(&lock);
}

bool port_await_host(unsigned number)
{
    for (int turn = 0; turn < 10000 && !ports[number].connected; turn++)
        usleep(500);
    return ports[number].connected;
}

void port_write(unsigned number, const void *data, size_t size)
{
    for (size_t done = 0; done < size && ports[number].connected; done += SEND_SIZE)
        send(&ports[number], (const char *)data + done, LESSER(size - done, SEND_SIZE));
}
