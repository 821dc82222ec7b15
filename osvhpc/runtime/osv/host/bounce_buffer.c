/* QEMU moves a serial port's data 4 KiB at a time, and an interrupt takes longer than most calls.
 * Large transfers and quick replies go through a window instead: memory that the guest and its
 * proxies all map (a DIMM). Its first half has slots, and its second a box for each port. */
#include <unistd.h>

#include "fs/local/local.h"
#include "mm/mm.h"
#include "routes.h"

#define WORTH_IT (16 * 1024)

enum { FREE, IN_USE, LOST };
static atomic_int slots[BOUNCE_SLOTS];
static atomic_uint generation = 1; /* a rank's proxy has the window of its own generation */
static char *buffer;

unsigned bounce_generation(uint64_t physical)
{
    buffer = buffer ?: pages_map_dimm(physical, BOUNCE_BUFFER_SIZE);
    return generation;
}

/* The guest's next QEMU will have another window, so the ranks that run now must do without. */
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
    bool suits = *size >= WORTH_IT && S_ISREG(file->status.st_mode) && !is_local(file->host);
    int slot = suits && rank->bounce ? take_slot(rank) : -1;
    if (slot < 0)
        return false;
    char *room = buffer + slot * BOUNCE_SLOT_SIZE;
    bool in_rank = region_at(rank, (uint64_t)data);
    *size = LESSER(*size, BOUNCE_SLOT_SIZE);
    *result = out && in_rank ? copy_in(task, room, (uint64_t)data, *size) : 0;
    if (out && !in_rank)
        memcpy(room, data, *size);
    *result = *result ?: connection_call(task, &(struct host_call){
        .number = out ? CALL_WRITE_BOUNCE : CALL_READ_BOUNCE,
        .arg = {VALUE(file->host), VALUE(slot * BOUNCE_SLOT_SIZE), VALUE(*size), VALUE(offset)}});
    if (!out && *result > 0 && in_rank)
        *result = copy_out(task, (uint64_t)data, room, *result) ?: *result;
    else if (!out && *result > 0)
        memcpy(data, room, *result);
    /* A rank that is ending has not waited for its answer, so its proxy may yet write here. */
    slots[slot] = rank->ending && *result == -EIO ? LOST : FREE;
    return true;
}
