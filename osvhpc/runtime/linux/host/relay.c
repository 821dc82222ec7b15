/* Copies bytes between a descriptor in the guest and one of the proxy's. */
#include <poll.h>
#include <semaphore.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "guest.h"

#define BLOCK (64 * 1024)
#define LARGEST_PIPE (1 << 20) /* past this, output comes from a child that outlives the rank */
#define RETRY_MICROSECONDS 5000
#define END_OF_TEXT "\4"

struct relay {
    struct relays *relays;
    int guest, host;
    sem_t started;
    char data[BLOCK];
};

/* The launcher may have made its end non-blocking. */
static long call_blocking(struct connection *connection, struct host_call *call)
{
    long result;
    call->flags = CALL_BLOCKS;
    while ((result = host_call(connection, call)) == -EAGAIN || result == -EINTR)
        usleep(RETRY_MICROSECONDS);
    return result;
}

static long deliver(struct relay *relay, size_t size)
{
    for (long done = 0, part; size; size -= part, done += part) {
        part = call_blocking(relay->relays->connection,
                         CALL(SYS_write, NUMBER(relay->host), INPUT(relay->data + done, size), NUMBER(size)));
        if (part < 0)
            return part;
    }
    return 0;
}

static void *to_host(void *argument)
{
    struct relay *relay = argument;
    struct relays *relays = relay->relays;
    pthread_rwlock_rdlock(&relays->writers);
    sem_post(&relay->started);
    long size, error = 0;
    for (long late = 0; !error && late <= LARGEST_PIPE;) {
        struct pollfd ready[] = {{relay->guest, POLLIN, 0}, {relays->ending, POLLIN, 0}};
        MUST(poll(ready, COUNT(ready), -1));
        if (!ready[0].revents || (size = read(relay->guest, relay->data, BLOCK)) <= 0)
            break;
        error = deliver(relay, size);
        late += ready[1].revents ? size : 0;
    }
    if (error && error != -EPIPE && error != -ECONNRESET)
        relays->error = -error;
    if (!shutdown(relay->guest, SHUT_RD))
        HOST(relays->connection, SYS_shutdown, NUMBER(relay->host), NUMBER(SHUT_WR));
    close(relay->guest);
    pthread_rwlock_unlock(&relays->writers);
    return NULL;
}

static void *to_guest(void *argument)
{
    struct relay *relay = argument;
    sem_post(&relay->started);
    for (;;) {
        long size = call_blocking(relay->relays->connection,
                              CALL(SYS_read, NUMBER(relay->host), OUTPUT_UP_TO(relay->data, BLOCK), NUMBER(BLOCK)));
        /* A terminal can be read again after an end of input. */
        bool goes_on = size > 0 ? write_all(relay->guest, relay->data, size)
                                : !size && isatty(relay->guest) && write_all(relay->guest, END_OF_TEXT, 1);
        if (!goes_on)
            break;
    }
    shutdown(relay->guest, SHUT_WR);
    close(relay->guest);
    return NULL;
}

static void start(void *(*body)(void *), struct relays *relays, int guest, int host)
{
    struct relay *relay = resize(NULL, sizeof *relay);
    relay->relays = relays;
    relay->guest = guest;
    relay->host = host;
    MUST(guest);
    MUST(sem_init(&relay->started, 0, 0));
    start_thread(body, relay, -1);
    MUST(sem_wait(&relay->started));
}

void relay_to_host(struct relays *relays, int guest, int host)
{
    start(to_host, relays, guest, host);
}

void relay_to_guest(struct relays *relays, int guest, int host)
{
    start(to_guest, relays, guest, host);
}

void relays_drain(struct relays *relays)
{
    MUST(eventfd_write(relays->ending, 1));
    pthread_rwlock_wrlock(&relays->writers);
}
