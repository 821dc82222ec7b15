/* QEMU moves a serial port's data 4 KiB at a time, and an interrupt takes longer than most calls. So
 * calls and large transfers go through memory (a DIMM) that the file proxy maps too. It is shut
 * while the guest is saved or moved. */
#include <poll.h>
#include <sys/mman.h>
#include <time.h>

#include "fuse/server.h"

#define UNIT (64 * 1024) /* of the room for transfers, which comes before the rings */
#define UNITS (RINGS_AT / UNIT)
#define SMALLEST_TRANSFER 8192
#define SHUT_MILLISECONDS 3000

static char *buffer;
/* The proxy finds this at the start of the rings only if it has the same memory. It is 0 while the
 * buffer is shut. */
static _Atomic uint64_t token;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t room_freed = PTHREAD_COND_INITIALIZER;
static bool in_use[UNITS];

/* The REST routes are the runtime's, and the FUSE server is another process. So they send it orders.
 * It answers each SHUT once that is done. */
enum { OPEN = 'o', SHUT = 's' };
enum { RUNTIME, SERVER };
static int ends[2];

/* A kernel without /dev/mem keeps to the serial port. */
void bounce_map(uint64_t physical)
{
    int memory = open("/dev/mem", O_RDWR | O_CLOEXEC);
    void *mapped = mmap(NULL, BOUNCE_BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, memory, physical);
    close(memory);
    if (mapped == MAP_FAILED)
        return;
    buffer = mapped;
    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    bounce_open(NULL, NULL);
}

static void tell(int end, char order)
{
    MUST(TEMP_FAILURE_RETRY(write(ends[end], &order, 1)));
}

static char hear(int end)
{
    char order = 0;
    MUST(TEMP_FAILURE_RETRY(read(ends[end], &order, 1)));
    return order;
}

void bounce_open(const struct request *request, struct response *response)
{
    (void)request, (void)response;
    if (buffer)
        tell(RUNTIME, OPEN);
}

void bounce_shut(const struct request *request, struct response *response)
{
    static unsigned unanswered; /* one that took too long is still answered in the end */
    struct pollfd answer = {ends[RUNTIME], POLLIN, 0};
    if (!buffer)
        return;
    tell(RUNTIME, SHUT);
    for (unanswered++; unanswered && TEMP_FAILURE_RETRY(poll(&answer, 1, SHUT_MILLISECONDS)) > 0; unanswered--)
        hear(RUNTIME);
    if (unanswered) {
        bounce_open(request, response);
        http_fail(response, 503, "a call on the host's files does not end");
    }
}

static void offer_rings(uint64_t with_token)
{
    connection_use_rings(proxy, (struct rings *)(buffer + RINGS_AT), RINGS_AT, with_token);
}

static void open_buffer(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t fresh = now.tv_sec * 1000000000UL + now.tv_nsec;
    offer_rings(fresh);
    token = fresh;
}

/* The proxy clears the token when it lets go of the rings, so transfers must end first. */
static void shut_buffer(void)
{
    pthread_mutex_lock(&lock);
    token = 0;
    while (memchr(in_use, true, sizeof in_use))
        pthread_cond_wait(&room_freed, &lock);
    pthread_mutex_unlock(&lock);
    offer_rings(0);
}

void bounce_serve(void)
{
    while (!buffer)
        pause();
    for (;;) {
        char order = hear(SERVER);
        if (order == OPEN && !token)
            open_buffer();
        if (order == SHUT && token)
            shut_buffer();
        if (order == SHUT)
            tell(SERVER, SHUT);
    }
}

static size_t units_for(size_t size)
{
    return (size + UNIT - 1) / UNIT;
}

/* The first of COUNT free units in a row, or -1. */
static long find_room(size_t count)
{
    for (size_t unit = 0, run = 0; unit < UNITS; unit++)
        if ((run = in_use[unit] ? 0 : run + 1) == count)
            return unit + 1 - count;
    return -1;
}

/* Waiting for room is quicker than the serial port. NULL if the buffer is shut. */
static char *take_room(size_t size, uint64_t *expected)
{
    long first = -1;
    pthread_mutex_lock(&lock);
    while ((*expected = token) && (first = find_room(units_for(size))) < 0) {
        hand_over();
        pthread_cond_wait(&room_freed, &lock);
    }
    if (first >= 0)
        memset(in_use + first, true, units_for(size));
    pthread_mutex_unlock(&lock);
    return first < 0 ? NULL : buffer + first * UNIT;
}

static void free_room(const char *room, size_t size)
{
    pthread_mutex_lock(&lock);
    memset(in_use + (room - buffer) / UNIT, false, units_for(size));
    pthread_cond_broadcast(&room_freed);
    pthread_mutex_unlock(&lock);
}

bool bounce_transfer(int fd, char *data, size_t size, uint64_t offset, bool out, long *result)
{
    uint64_t expected;
    char *room = size < SMALLEST_TRANSFER ? NULL : take_room(size, &expected);
    if (!room)
        return false;
    if (out)
        memcpy(room, data, size);
    *result = proxy_transfer(CALL(out ? CALL_WRITE_BOUNCE : CALL_READ_BOUNCE, NUMBER(fd), NUMBER(room - buffer),
                                  NUMBER(size), NUMBER(offset), NUMBER(expected)), size);
    if (!out && *result > 0)
        memcpy(data, room, LESSER((size_t)*result, size));
    free_room(room, size);
    return *result != -ENOTCONN;
}
