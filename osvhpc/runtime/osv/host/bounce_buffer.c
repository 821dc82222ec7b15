/* QEMU moves a serial port's data 4 KiB at a time, and an interrupt takes longer than most calls.
 * So calls and large transfers go through a bounce buffer: memory (a DIMM) that the guest and its
 * proxies all map. It has slots for data, and then a pair of rings for each connection.
 *
 * It is shut before the guest is saved or moved, and then holds nothing of value. */
#include <unistd.h>
#include <x86intrin.h>

#include "fs/local/local.h"
#include "host/line.h"
#include "mm/mm.h"
#include "routes.h"

#define SMALLEST_TRANSFER (RING_ROOM / 2)
#define SHUT_MILLISECONDS 3000

enum { FREE, IN_USE, LOST };
static atomic_int slots[BOUNCE_SLOTS];
static atomic_int direct_transfers;
static char *buffer;
static atomic_uint generation; /* grows when the buffer is opened or shut, and is odd while it is open */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* comes before a connection's */
static struct connection *holders[MOST_RINGS];

static struct rings *rings_at(size_t index)
{
    return (struct rings *)(buffer + RINGS_AT + index * RINGS_SIZE);
}

uint64_t bounce_place(const struct rings *rings)
{
    return (const char *)rings - buffer;
}

bool bounce_is_open(void)
{
    return generation % 2;
}

void bounce_generation(uint64_t physical)
{
    pthread_mutex_lock(&lock);
    buffer = buffer ?: pages_map_dimm(physical, BOUNCE_BUFFER_SIZE);
    generation |= 1;
    pthread_mutex_unlock(&lock);
}

void bounce_open(const struct request *request, struct response *response)
{
    (void)request, (void)response;
    if (buffer)
        generation |= 1;
}

/* Rings that a proxy has yet to let go of still have their token. */
static void offer_rings(struct connection *connection)
{
    size_t index = 0;
    while (index < MOST_RINGS && (holders[index] || rings_at(index)->token))
        index++;
    if (index == MOST_RINGS)
        return;
    struct rings *rings = rings_at(index);
    holders[index] = connection;
    memset(&rings->calls, 0, offsetof(struct ring, data));
    memset(&rings->messages, 0, offsetof(struct ring, data));
    rings->deferred = 0;
    rings->token = __rdtsc() | 1;
    pthread_mutex_lock(&connection->sending);
    connection_offer_rings(connection, rings, rings->token);
    pthread_mutex_unlock(&connection->sending);
}

static void forget_holder(const struct connection *connection)
{
    if (connection->rings && holders[(bounce_place(connection->rings) - RINGS_AT) / RINGS_SIZE] == connection)
        holders[(bounce_place(connection->rings) - RINGS_AT) / RINGS_SIZE] = NULL;
}

void bounce_attach(struct connection *connection)
{
    if (connection->generation == generation || !bounce_is_open() || connection->attached)
        return;
    pthread_mutex_lock(&lock);
    if (bounce_is_open()) {
        connection->generation = generation;
        forget_holder(connection);
        offer_rings(connection);
    }
    pthread_mutex_unlock(&lock);
}

void bounce_release(struct connection *connection)
{
    pthread_mutex_lock(&lock);
    forget_holder(connection);
    pthread_mutex_lock(&connection->lock);
    if (connection->broken && connection->rings && connection->rings->token == connection->token)
        connection->rings->token = 0; /* its proxy was killed */
    connection->attached = false;
    connection->rings = NULL;
    pthread_mutex_unlock(&connection->lock);
    pthread_mutex_unlock(&lock);
}

static bool is_in_use(void)
{
    bool found = direct_transfers;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < MOST_RINGS; i++)
        found |= holders[i] && holders[i]->attached && !connection_broken(holders[i]);
    pthread_mutex_unlock(&lock);
    for (int slot = 0; slot < BOUNCE_SLOTS; slot++)
        found |= slots[slot] == IN_USE;
    return found;
}

void bounce_shut(const struct request *request, struct response *response)
{
    pthread_mutex_lock(&lock);
    generation += bounce_is_open();
    for (size_t i = 0; i < MOST_RINGS; i++) {
        if (!holders[i])
            continue;
        pthread_mutex_lock(&holders[i]->sending);
        connection_offer_rings(holders[i], NULL, 0);
        pthread_mutex_unlock(&holders[i]->sending);
    }
    pthread_mutex_unlock(&lock);
    for (int waited = 0; is_in_use() && waited < SHUT_MILLISECONDS; waited++)
        usleep(1000);
    if (is_in_use()) {
        bounce_open(request, response);
        http_fail(response, 503, "a rank is stopped, or is in a call on the host that does not end");
    }
}

static int take_slot(struct connection *connection)
{
    for (int slot = 0; slot < BOUNCE_SLOTS && connection->attached; slot++) {
        if (!atomic_compare_exchange_strong(&slots[slot], &(int){FREE}, IN_USE))
            continue;
        if (bounce_is_open())
            return slot;
        slots[slot] = FREE;
        break;
    }
    return -1;
}

bool bounce_exchange(struct task *task, struct file *file, char *data, size_t *size, long offset,
                     bool out, long *result)
{
    struct rank *rank = task->rank;
    bool worthwhile = *size >= SMALLEST_TRANSFER && S_ISREG(file->status.st_mode) && !is_local(file->host);
    if (worthwhile && is_rank_address(data) && rank->connection->attached && rank->connection->rings->proxy_has_ram) {
        direct_transfers++;
        bool done = bounce_is_open() && direct_exchange(task, file, (uint64_t)data, size, offset, out, result);
        direct_transfers--;
        if (done)
            return true;
    }
    int slot = worthwhile ? take_slot(rank->connection) : -1;
    if (slot < 0)
        return false;
    char *staging = buffer + slot * BOUNCE_SLOT_SIZE;
    bool in_rank = is_rank_address(data);
    *size = LESSER(*size, BOUNCE_SLOT_SIZE);
    *result = out && in_rank ? copy_in(task, staging, (uint64_t)data, *size) : 0;
    if (out && !in_rank)
        memcpy(staging, data, *size);
    *result = *result ?: connection_call(task, &(struct host_call){
        .number = out ? CALL_WRITE_BOUNCE : CALL_READ_BOUNCE,
        .arg = {VALUE(file->host), VALUE(slot * BOUNCE_SLOT_SIZE), VALUE(*size), VALUE(offset)}});
    if (!out && *result > 0 && in_rank)
        *result = copy_out(task, (uint64_t)data, staging, *result) ?: *result;
    else if (!out && *result > 0)
        memcpy(data, staging, *result);
    /* A rank that is ending has not waited for its answer, so its proxy may yet write here. */
    slots[slot] = rank->ending && *result == -EIO ? LOST : FREE;
    return true;
}
