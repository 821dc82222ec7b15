/* QEMU moves a serial port's data 4 KiB at a time, and an interrupt takes longer than most calls.
 * Large transfers and quick replies go through a bounce buffer instead: memory (a DIMM) that the
 * guest and its rank proxies all map. It has slots for data, and then a mailbox for each port. */
#include <unistd.h>

#include "fs/local/local.h"
#include "mm/mm.h"
#include "routes.h"

#define SMALLEST_TRANSFER (16 * 1024)

enum { FREE, IN_USE, LOST };
static atomic_int slots[BOUNCE_SLOTS];
static atomic_uint generation = 1; /* grows when the guest gets a new buffer */
static char *buffer;

unsigned bounce_generation(uint64_t physical)
{
    buffer = buffer ?: pages_map_dimm(physical, BOUNCE_BUFFER_SIZE);
    return generation;
}

/* After a restore or a move the guest has a new buffer, which the proxies of the ranks that run
 * now have not mapped. Those ranks use only the serial port from here on. */
void bounce_shut(const struct request *request, struct response *response)
{
    (void)request, (void)response;
    generation++;
    for (int slot = 0; slot < BOUNCE_SLOTS; slot++)
        while (slots[slot] == IN_USE)
            usleep(1000);
}

struct mailbox *bounce_mailbox(struct rank *rank, unsigned port)
{
    return rank->bounce == generation ? (struct mailbox *)(buffer + MAILBOXES_AT) + port : NULL;
}

static int take_slot(struct rank *rank)
{
    for (int slot = 0; slot < BOUNCE_SLOTS; slot++) {
        if (!atomic_compare_exchange_strong(&slots[slot], &(int){FREE}, IN_USE))
            continue;
        if (rank->bounce == generation)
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
    int slot = worthwhile && rank->bounce ? take_slot(rank) : -1;
    if (slot < 0)
        return false;
    char *staging = buffer + slot * BOUNCE_SLOT_SIZE;
    bool in_rank = region_at(rank, (uint64_t)data);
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
