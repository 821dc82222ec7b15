/* OSv looks for free addresses by walking all the guest's mappings, so N of them cost N squared. The
 * runtime therefore chooses the addresses in RANK_SPACE itself. It keeps the used ranges of all
 * ranks, and joins those that touch, so the list stays short. */
#include "mm/mm.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* no other is taken under it */
static struct range {
    uint64_t start, end;
} *used; /* sorted */
static size_t count, capacity;

static size_t first_ending_after(uint64_t address)
{
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (used[middle].end <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Puts ADDED ranges in the place of REMOVED ones. */
static void replace(size_t at, size_t removed, const struct range *ranges, size_t added)
{
    if (count + added > capacity)
        used = resize(used, (capacity = 2 * capacity + 16) * sizeof *used);
    if (added != removed)
        memmove(used + at + added, used + at + removed, (count - at - removed) * sizeof *used);
    memcpy(used + at, ranges, added * sizeof *used);
    if (!(count += added - removed)) {
        free(used);
        used = NULL;
        capacity = 0;
    }
}

uint64_t space_take(uint64_t wanted, uint64_t size, bool exactly)
{
    uint64_t alignment = size < HUGE_PAGE ? PAGE : HUGE_PAGE, start = wanted;
    pthread_mutex_lock(&lock);
    size_t next = first_ending_after(start);
    for (; next < count && used[next].start < start + size; next++)
        start = GREATER(start, ROUND_UP(used[next].end, alignment));
    if (start + size > RANK_SPACE_END || (exactly && start != wanted)) {
        start = 0;
    } else {
        bool joins_below = next && used[next - 1].end == start;
        bool joins_above = next < count && used[next].start == start + size;
        struct range range = {joins_below ? used[next - 1].start : start, joins_above ? used[next].end : start + size};
        replace(next - joins_below, joins_below + joins_above, &range, 1);
    }
    pthread_mutex_unlock(&lock);
    return start;
}

void space_release(uint64_t start, uint64_t end)
{
    pthread_mutex_lock(&lock);
    size_t at = first_ending_after(start), kept = 0;
    if (at < count && used[at].start <= start) {
        struct range rest[2];
        if (used[at].start < start)
            rest[kept++] = (struct range){used[at].start, start};
        if (end < used[at].end)
            rest[kept++] = (struct range){end, used[at].end};
        replace(at, 1, rest, kept);
    }
    pthread_mutex_unlock(&lock);
}
