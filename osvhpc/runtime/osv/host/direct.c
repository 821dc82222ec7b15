/* On Linux a read or write copies its data once. So it does here, if the proxy has mapped the guest's
 * RAM: it is told which pages hold the rank's buffer, and those stay in place until it answers. */
#include "fs/file.h"
#include "host/line.h"
#include "mm/page_table.h"

#define MOST_PIECES 512 /* their list must fit the ring */
#define LARGEST_TRANSFER (8 << 20)

struct pieces {
    size_t count;
    struct ram_piece list[MOST_PIECES];
};

/* The pages of a mapped file come and go without regard to pins. And an emulator would not notice
 * that the host has replaced code which it has translated. */
static bool is_suitable(const struct region *region, int access)
{
    return region && !region->shared && !region->past_end && !region_cache(region) &&
           !(access == PROT_WRITE && (region->was_code || region->protection & PROT_EXEC));
}

/* Adds the accessible pages from START on that one page table has, and gives where they end. */
static uint64_t add_pieces(struct pieces *pieces, struct rank *rank, uint64_t start, uint64_t end, int access)
{
    const uint64_t *entry = page_table_entries(rank->page_table, start);
    end = LESSER(end, ROUND_DOWN(start, HUGE_PAGE) + HUGE_PAGE);
    for (; start < end && entry_allows(*entry, access) && pieces->count < MOST_PIECES; entry++) {
        uint64_t within = start & (entry_size(*entry) - 1), size = LESSER(end - start, entry_size(*entry) - within);
        uint64_t physical = (*entry & ENTRY_ADDRESS) + within;
        struct ram_piece *next = &pieces->list[pieces->count];
        if (pieces->count && next[-1].physical + next[-1].size == physical)
            next[-1].size += size;
        else
            pieces->list[pieces->count++] = (struct ram_piece){physical, size};
        start += size;
    }
    return start;
}

/* Gives how many bytes the pieces hold. No page is made past the first EXPECTED bytes. */
static size_t list_pieces(struct pieces *pieces, struct rank *rank, uint64_t address, size_t size, size_t expected,
                          int access)
{
    uint64_t at = address;
    while (at < address + size && pieces->count < MOST_PIECES) {
        const struct region *region = region_at(rank, at);
        if (!is_suitable(region, access) ||
            !(at - address < expected ? memory_span : memory_present)(rank, at, &(size_t){1}, access))
            break;
        at = add_pieces(pieces, rank, at, LESSER(address + size, region->end), access);
    }
    return at - address;
}

bool direct_exchange(struct task *task, struct file *file, uint64_t address, size_t *size, long offset, bool out,
                     long *result)
{
    struct rank *rank = task->rank;
    struct pieces pieces;
    size_t wanted = LESSER(*size, LARGEST_TRANSFER), expected = out ? wanted : (size_t)file->status.st_size;
    pieces.count = 0;
    size_t listed = rank->lender ? 0 : list_pieces(&pieces, rank, address, wanted, expected, out ? PROT_READ : PROT_WRITE);
    /* The bounce buffer would not split a transfer of this size, and an append must stay whole. */
    if (listed < LESSER(wanted, BOUNCE_SLOT_SIZE))
        return false;
    *size = listed;
    rank->memory_pins++;
    *result = connection_call(task, &(struct host_call){
        .number = out ? CALL_WRITE_RAM : CALL_READ_RAM, .unpins = true,
        .arg = {VALUE(file->host), INPUT(pieces.list, pieces.count * sizeof *pieces.list), VALUE(offset)}});
    return true;
}
