/* Linux grows the first thread's stack up to RLIMIT_STACK, which the program may change. OSv's
 * stacks have a fixed size. So addresses are reserved for the largest stack, and as much of them
 * as the limit allows is accessible. Pages still take memory only once they are touched. */
#include "mm/mm.h"

#define GUARD (1UL << 20)
#define LEAST_RESERVED (4UL << 30)
#define MOST_RESERVED (64UL << 30)
#define HEADROOM (128UL << 10) /* Linux starts a stack this large, whatever its limit */

static long open_down_to(struct task *task, uint64_t bottom, int protection)
{
    struct rank *rank = task->rank;
    long error = memory_protect(task, bottom, rank->stack.bottom - bottom, protection);
    if (!error) {
        region_at(rank, bottom)->name = "[stack]";
        rank->stack.bottom = bottom;
    }
    return error;
}

long stack_create(struct task *task, uint64_t arguments_size, bool executable)
{
    struct rank *rank = task->rank;
    uint64_t memory = memory_total(), extra = ROUND_UP(arguments_size, PAGE);
    uint64_t most = ROUND_UP(LESSER(GREATER(memory, LEAST_RESERVED), MOST_RESERVED), HUGE_PAGE);
    long start = memory_map(task, 0, GUARD + most + extra, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, NULL, 0);
    if (start < 0)
        return start;
    rank->stack.lowest = start + GUARD;
    rank->stack.base = rank->stack.lowest + most;
    uint64_t top = rank->stack.bottom = rank->stack.base + extra;
    uint64_t bottom = rank->stack.base - ROUND_UP(LESSER(rank->stack_size, most), PAGE);
    return open_down_to(task, bottom, PROT_READ | PROT_WRITE | (executable ? PROT_EXEC : 0)) ?: (long)top;
}

void stack_set_limit(struct task *task, uint64_t limit)
{
    struct rank *rank = task->rank;
    struct region *in_use = region_at(rank, rank->stack.base);
    uint64_t pointer = task->cpu.regs.rsp;
    rank->stack_size = limit;
    if (!in_use || rank->vfork_parent) /* a child's limit is for the program that it will start */
        return;
    uint64_t bottom = rank->stack.base - ROUND_UP(LESSER(limit, rank->stack.base - rank->stack.lowest), PAGE);
    if (bottom < rank->stack.bottom) {
        open_down_to(task, bottom, in_use->protection);
    } else if (pointer > rank->stack.bottom && region_at(rank, pointer) && pointer < in_use->end) {
        /* Only the thread that is on the stack knows how much of it is in use and must stay. */
        bottom = LESSER(bottom, ROUND_DOWN(pointer - HEADROOM, PAGE));
        if (bottom > rank->stack.bottom && !memory_protect(task, rank->stack.bottom, bottom - rank->stack.bottom, PROT_NONE))
            rank->stack.bottom = bottom;
    }
}
