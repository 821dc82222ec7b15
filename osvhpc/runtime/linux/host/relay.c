/* Copies bytes between a descriptor in the guest and one of the rank proxy's. */
#include <poll.h>
#include <semaphore.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "guest.h"

#define BLOCK (64 * 1024)
/* No kernel buffer holds more. Further data comes from a child that outlives the rank. */
#define LARGEST_PIPE (1 << 20)
#define LARGEST_SOCKET (16 << 20)
#define SOCKET_LINGER_MILLISECONDS 250 /* a closed TCP socket may still be sending */
#define RETRY_MICROSECONDS 5000
#define END_OF_TEXT "\4"

/* A socket that was opened on the host for two relays, and that the last of them closes. */
struct host_socket {
    atomic_int users;
};

struct relay {
    struct relays *relays;
    int guest, host;
    struct host_socket *socket;
    sem_t *started;
    char data[BLOCK];
};

struct relays *relays_open(struct connection *connection)
{
    struct relays *relays = allocate(sizeof *relays);
    *relays = (struct relays){.connection = connection, .users = 1, .writers = PTHREAD_RWLOCK_INITIALIZER};
    MUST(relays->ending = eventfd(0, EFD_CLOEXEC));
    return relays;
}

struct relays *relays_hold(struct relays *relays)
{
    relays->users++;
    return relays;
}

void relays_release(struct relays *relays)
{
    if (--relays->users)
        return;
    close(relays->ending);
    connection_release(relays->connection);
    free(relays);
}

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

static void *finish(struct relay *relay)
{
    close(relay->guest);
    if (relay->socket && !--relay->socket->users) {
        host_tell(relay->relays->connection, CALL(CALL_CLOSE, NUMBER(relay->host)));
        free(relay->socket);
    }
    relays_release(relay->relays);
    free(relay);
    return NULL;
}

static void *to_host(void *argument)
{
    struct relay *relay = argument;
    struct relays *relays = relay->relays;
    pthread_rwlock_rdlock(&relays->writers);
    sem_post(relay->started);
    long size, error = 0;
    for (long late = 0; !error && late <= (relay->socket ? LARGEST_SOCKET : LARGEST_PIPE);) {
        struct pollfd ready[] = {{relay->guest, POLLIN, 0}, {relays->ending, POLLIN, 0}};
        MUST(poll(ready, COUNT(ready), -1));
        if (!ready[0].revents && relay->socket)
            MUST(poll(ready, 1, SOCKET_LINGER_MILLISECONDS));
        if (!ready[0].revents || (size = read(relay->guest, relay->data, BLOCK)) <= 0)
            break;
        error = deliver(relay, size);
        late += ready[1].revents ? size : 0;
    }
    if (error && error != -EPIPE && error != -ECONNRESET)
        relays->error = -error;
    if (!shutdown(relay->guest, SHUT_RD) || relay->socket)
        HOST(relays->connection, SYS_shutdown, NUMBER(relay->host), NUMBER(SHUT_WR));
    pthread_rwlock_unlock(&relays->writers);
    return finish(relay);
}

static void *to_guest(void *argument)
{
    struct relay *relay = argument;
    sem_post(relay->started);
    for (;;) {
        long size = call_blocking(relay->relays->connection, CALL(SYS_read, NUMBER(relay->host),
                                                                  OUTPUT_UP_TO(relay->data, BLOCK), NUMBER(BLOCK)));
        /* A terminal can be read again after an end of input. */
        bool goes_on = size > 0 ? write_all(relay->guest, relay->data, size)
                                : !size && isatty(relay->guest) && write_all(relay->guest, END_OF_TEXT, 1);
        if (!goes_on)
            break;
    }
    shutdown(relay->guest, SHUT_WR);
    return finish(relay);
}

static void start(void *(*body)(void *), struct relays *relays, int guest, int host, struct host_socket *socket)
{
    sem_t started;
    struct relay *relay = resize(NULL, sizeof *relay);
    relay->relays = relays_hold(relays);
    relay->guest = guest;
    relay->host = host;
    relay->socket = socket;
    relay->started = &started;
    MUST(guest);
    MUST(sem_init(&started, 0, 0));
    start_thread(body, relay, -1);
    MUST(sem_wait(&started));
}

void relay_to_host(struct relays *relays, int guest, int host)
{
    start(to_host, relays, guest, host, NULL);
}

void relay_to_guest(struct relays *relays, int guest, int host)
{
    start(to_guest, relays, guest, host, NULL);
}

void relay_socket(struct relays *relays, int guest, int host)
{
    struct host_socket *socket = allocate(sizeof *socket);
    socket->users = 2;
    start(to_host, relays, fcntl(guest, F_DUPFD_CLOEXEC, 0), host, socket);
    start(to_guest, relays, guest, host, socket);
}

void relays_drain(struct relays *relays)
{
    MUST(eventfd_write(relays->ending, 1));
    pthread_rwlock_wrlock(&relays->writers);
    pthread_rwlock_unlock(&relays->writers);
}
