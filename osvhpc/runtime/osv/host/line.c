/* A guest has few serial ports, and may have thousands of processes. So a rank's port has channels,
 * and a record in each direction says which one the records after it belong to. */
#include "host/line.h"

#include <sys/signalfd.h>

#include "host/virtio_serial.h"

#define LARGEST_MESSAGE (8 << 20) /* six buffers of 1 MiB, and a struct stat */
#define MOST_HOST_DESCRIPTORS (1 << 20)

struct line {
    unsigned port;

    pthread_mutex_t sending;
    uint32_t calling;

    pthread_mutex_t lock;
    struct connection *connections;
    uint32_t last_channel;
    uint64_t answering;
    bool broken;
    struct wire_message message; /* the one that is arriving */
    size_t header_size;
    struct buffer data;
};

bool message_is_well_formed(const struct wire_message *message)
{
    switch (message->kind) {
    case MESSAGE_REPLY:
        return message->size <= LARGEST_MESSAGE;
    case MESSAGE_READY:
        return !message->size && (uint64_t)message->subject < MOST_HOST_DESCRIPTORS;
    case MESSAGE_SIGNAL:
        return message->size == sizeof(struct signalfd_siginfo);
    default:
        return message->kind <= MESSAGE_GONE && !message->size;
    }
}

static void deliver(struct line *line)
{
    bool is_gone = line->message.kind == MESSAGE_GONE;
    uint64_t channel = is_gone ? (uint64_t)line->message.subject : line->answering;
    struct connection *to = line->connections;
    while (to && to->channel != channel)
        to = to->next_on_line;
    if (line->message.kind == MESSAGE_CHANNEL)
        line->answering = line->message.subject;
    else if (to && is_gone)
        connection_break(to);
    else if (to)
        connection_deliver(to, &line->message, &line->data);
    buffer_free(&line->data);
}

/* False once a malformed message has come, since the start of the next one is then unknown. */
static bool parse_messages(struct line *line, const char *data, size_t size)
{
    for (size_t part; size; size -= part, data += part) {
        if (line->header_size < sizeof line->message) {
            part = LESSER(size, sizeof line->message - line->header_size);
            memcpy((char *)&line->message + line->header_size, data, part);
            if ((line->header_size += part) < sizeof line->message)
                continue;
            if (!message_is_well_formed(&line->message))
                return false;
            line->data.capacity = line->message.size + 1;
            line->data.data = resize(NULL, line->data.capacity);
        } else {
            part = LESSER(size, line->message.size - line->data.size);
            buffer_add(&line->data, data, part);
        }
        if (line->data.size == line->message.size) {
            deliver(line);
            line->header_size = 0;
        }
    }
    return true;
}

static void receive(void *owner, const void *data, size_t size)
{
    struct line *line = owner;
    pthread_mutex_lock(&line->lock);
    line->broken = line->broken || !data || !parse_messages(line, data, size);
    for (struct connection *each = line->connections; each && line->broken; each = each->next_on_line)
        connection_break(each);
    pthread_mutex_unlock(&line->lock);
}

static void free_line(struct line *line)
{
    buffer_free(&line->data);
    pthread_mutex_destroy(&line->sending);
    pthread_mutex_destroy(&line->lock);
    free(line);
}

bool line_open(struct connection *first, unsigned port)
{
    struct line *line = first->line = allocate(sizeof *line);
    line->port = port;
    line->connections = first;
    pthread_mutex_init(&line->sending, NULL);
    pthread_mutex_init(&line->lock, NULL);
    bool opened = port_open(port, receive, line);
    if (!opened)
        free_line(line);
    return opened;
}

void line_join(struct connection *parent, struct connection *child)
{
    struct line *line = child->line = parent->line;
    pthread_mutex_lock(&line->lock);
    child->channel = ++line->last_channel;
    child->next_on_line = line->connections;
    line->connections = child;
    pthread_mutex_unlock(&line->lock);
}

void line_leave(struct connection *connection)
{
    struct line *line = connection->line;
    pthread_mutex_lock(&line->lock);
    struct connection **place = &line->connections;
    while (*place != connection)
        place = &(*place)->next_on_line;
    *place = connection->next_on_line;
    bool was_last = !line->connections;
    pthread_mutex_unlock(&line->lock);
    if (was_last) {
        port_close(line->port);
        free_line(line);
    }
}

bool line_await_host(struct connection *connection)
{
    return port_await_host(connection->line->port);
}

void line_send(struct connection *connection, const void *data, size_t size)
{
    struct line *line = connection->line;
    struct buffer both = {0}; /* each write costs an exit */
    pthread_mutex_lock(&line->sending);
    if (line->calling != connection->channel) {
        struct wire_call change = {.number = CALL_CHANNEL, .value = {line->calling = connection->channel}};
        buffer_add(&both, &change, sizeof change);
        buffer_add(&both, data, size);
    }
    port_write(line->port, both.data ?: data, both.size ?: size);
    pthread_mutex_unlock(&line->sending);
    buffer_free(&both);
}
