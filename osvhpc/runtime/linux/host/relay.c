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

struct pump {
    struct pumps *pumps;
    int guest, host;
    sem_t started;
    char data[BLOCK];
};

/* The launcher may have made its end non-blocking. */
static long patiently(struct connection *connection, struct host_call *call)
{
    long result;
    call->flags = CALL_BLOCKS;
    while ((result = host_call(connection, call)) == -EAGAIN || result == -EINTR)
        usleep(RETRY_MICROSECONDS);
    return result;
}

static long deliver(struct pump *pump, size_t size)
{
    for (long done = 0, part; size; size -= part, done += part) {
        part = patiently(pump->pumps->connection,
                         CALL(SYS_write, NUMBER(pump->host), INPUT(pump->data + done, size), NUMBER(size)));
        if (part < 0)
            return part;
    }
    return 0;
}

static void *to_host(void *argument)
{
    struct pump *pump = argument;
    struct pumps *pumps = pump->pumps;
    pthread_rwlock_rdlock(&pumps->writers);
    sem_post(&pump->started);
    long size, error = 0;
    for (long late = 0; !error && late <= LARGEST_PIPE;) {
        struct pollfd ready[] = {{pump->guest, POLLIN, 0}, {pumps->ending, POLLIN, 0}};
        MUST(poll(ready, COUNT(ready), -1));
        if (!ready[0].revents || (size = read(pump->guest, pump->data, BLOCK)) <= 0)
            break;
        error = deliver(pump, size);
        late += ready[1].revents ? size : 0;
    }
    if (error && error != -EPIPE && error != -ECONNRESET)
        pumps->error = -error;
    if (!shutdown(pump->guest, SHUT_RD))
        HOST(pumps->connection, SYS_shutdown, NUMBER(pump->host), NUMBER(SHUT_WR));
    close(pump->guest);
    pthread_rwlock_unlock(&pumps->writers);
    return NULL;
}

static void *to_guest(void *argument)
{
    struct pump *pump = argument;
    sem_post(&pump->started);
    for (;;) {
        long size = patiently(pump->pumps->connection,
                              CALL(SYS_read, NUMBER(pump->host), OUTPUT_UP_TO(pump->data, BLOCK), NUMBER(BLOCK)));
        /* A terminal can be read again after an end of input. */
        bool goes_on = size > 0 ? write_all(pump->guest, pump->data, size)
                                : !size && isatty(pump->guest) && write_all(pump->guest, END_OF_TEXT, 1);
        if (!goes_on)
            break;
    }
    shutdown(pump->guest, SHUT_WR);
    close(pump->guest);
    return NULL;
}

static void start(void *(*body)(void *), struct pumps *pumps, int guest, int host)
{
    struct pump *pump = resize(NULL, sizeof *pump);
    pump->pumps = pumps;
    pump->guest = guest;
    pump->host = host;
    MUST(guest);
    MUST(sem_init(&pump->started, 0, 0));
    start_thread(body, pump, -1);
    MUST(sem_wait(&pump->started));
}

void pump_to_host(struct pumps *pumps, int guest, int host)
{
    start(to_host, pumps, guest, host);
}

void pump_to_guest(struct pumps *pumps, int guest, int host)
{
    start(to_guest, pumps, guest, host);
}

void pumps_drain(struct pumps *pumps)
{
    MUST(eventfd_write(pumps->ending, 1));
    pthread_rwlock_wrlock(&pumps->writers);
}
