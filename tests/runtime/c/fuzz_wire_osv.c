/* The input is what a proxy says to an OSv rank that has made one call, with tag 1, before it hangs
 * up. The first byte chooses the call's shape, and whether the rest comes through the ring. */
#include "fuzz.h"
#include "host/line.h"

enum { TRIMMED = 1, OPENS = 2, RING = 4, BYTEWISE = 8 };
#define OUTPUT_SIZE 16

static port_receiver *receiver;
static void *owner;
static const char *input;
static size_t input_size;
static int shape;
static struct rings rings;

bool port_open(unsigned number, port_receiver *its_receiver, void *its_owner)
{
    receiver = its_receiver;
    owner = its_owner;
    return number;
}

void port_close(unsigned number)
{
    (void)number;
}

void port_write(unsigned number, const void *data, size_t size)
{
    (void)number, (void)data, (void)size;
    if (shape & RING) {
        ring_put(&rings.messages, 0, input, LESSER(input_size, RING_ROOM - 1));
        ring_publish(&rings.messages, LESSER(input_size, RING_ROOM - 1));
    }
    for (size_t at = 0, part = shape & BYTEWISE ? 1 : input_size; !(shape & RING) && at < input_size; at += part)
        receiver(owner, input + at, part);
    receiver(owner, NULL, 0);
}

void parse(const char *data, size_t size, struct buffer *description)
{
    char output[OUTPUT_SIZE] = "";
    struct stat status;
    siginfo_t info;
    if (!size)
        return;
    shape = *data;
    input = data + 1;
    input_size = size - 1;
    struct task *task = fake_rank_start();
    rings = (struct rings){.messages.read = RING_ROOM - 30, .messages.written = RING_ROOM - 30};
    task->rank->connection->rings = &rings;
    task->rank->connection->attached = shape & RING;
    long result = host_call(task, &(struct host_call){
        .number = SYS_read, .trimmed = shape & TRIMMED ? 2 : 0, .opened = shape & OPENS ? &status : NULL,
        .arg = {VALUE(0), OUTPUT(output, sizeof output)}});
    buffer_print(description, "%ld [%.*s]", result, OUTPUT_SIZE, output);
    while (connection_take_signal(task->rank->connection, &info)) {
        buffer_print(description, " signal %d", info.si_signo);
        signal_send(task->rank, NULL, &info);
    }
    if (connection_events(task->rank->connection, 3, NULL))
        buffer_print(description, " ready %d", connection_events(task->rank->connection, 3, NULL));
    task->rank->connection->rings = NULL;
    fake_rank_end(task);
}
