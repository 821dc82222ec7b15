/* QEMU moves a serial port's data 4 KiB at a time. So large reads and writes go through memory (a
 * DIMM) that the file proxy maps too. It is shut while the guest is saved. */
#include <sys/mman.h>
#include <time.h>

#include "fuse/server.h"

#define SLOTS (RINGS_AT / WIRE_MAX_DATA)
#define SMALLEST_TRANSFER 8192
#define SHUT_MILLISECONDS 3000

static char *buffer;
/* The runtime opens and shuts the buffer, and its FUSE server, which is another process, uses it. */
static struct {
    _Atomic uint64_t token; /* 0 while it is shut */
    atomic_bool in_use[SLOTS];
} *state;

/* The proxy finds the token in the buffer only if it has the same memory. */
void bounce_open(const struct request *request, struct response *response)
{
    struct timespec now;
    (void)request, (void)response;
    clock_gettime(CLOCK_REALTIME, &now);
    if (buffer)
        state->token = *(uint64_t *)(buffer + RINGS_AT) = now.tv_sec * 1000000000UL + now.tv_nsec;
}

/* A kernel without /dev/mem keeps to the serial port. */
void bounce_map(uint64_t physical)
{
    int memory = open("/dev/mem", O_RDWR | O_CLOEXEC);
    void *mapped = mmap(NULL, BOUNCE_BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, memory, physical);
    close(memory);
    state = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (mapped != MAP_FAILED && state != MAP_FAILED)
        buffer = mapped;
    bounce_open(NULL, NULL);
}

void bounce_shut(const struct request *request, struct response *response)
{
    int waited = 0;
    if (!buffer)
        return;
    state->token = 0;
    for (size_t slot = 0; slot < SLOTS; slot++)
        while (state->in_use[slot] && waited++ < SHUT_MILLISECONDS)
            usleep(1000);
    if (waited > SHUT_MILLISECONDS) {
        bounce_open(request, response);
        http_fail(response, 503, "a read or write on the host does not end");
    }
}

static long through_slot(size_t slot, int fd, char *data, size_t size, uint64_t offset, bool out)
{
    uint64_t token = state->token;
    char *staging = buffer + slot * WIRE_MAX_DATA;
    if (!token)
        return -ENOTCONN;
    if (out)
        memcpy(staging, data, size);
    long done = proxy_transfer(CALL(out ? CALL_WRITE_BOUNCE : CALL_READ_BOUNCE, NUMBER(fd), NUMBER(staging - buffer),
                                    NUMBER(size), NUMBER(offset), NUMBER(token)), size);
    if (!out && done > 0)
        memcpy(data, staging, LESSER((size_t)done, size));
    return done;
}

bool bounce_transfer(int fd, char *data, size_t size, uint64_t offset, bool out, long *result)
{
    for (size_t slot = 0; buffer && size >= SMALLEST_TRANSFER && size <= WIRE_MAX_DATA && slot < SLOTS; slot++) {
        if (atomic_exchange(&state->in_use[slot], true))
            continue;
        *result = through_slot(slot, fd, data, size, offset, out);
        state->in_use[slot] = false;
        return *result != -ENOTCONN;
    }
    return false;
}
