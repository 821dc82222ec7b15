/* Linux grows the first thread's stack up to RLIMIT_STACK, which the program may change. Here as
 * much as the limit allows is mapped. Pages still take memory only once they are touched. */
#include "mm/mm.h"

#define LARGEST (64UL << 30)
#define HEADROOM (128UL << 10) /* Linux starts a stack this large, whatever its limit */

static uint64_t bottom_for(struct rank *rank, uint64_t limit)
{
    return rank->stack.base - ROUND_UP(LESSER(limit, LARGEST), PAGE);
}

static void open_down_to(struct task *task, uint64_t bottom, int protection)
{
    static const char name[] = "[stack]";
    struct rank *rank = task->rank;
    if (!space_is_free(rank, bottom, rank->stack.bottom - bottom))
        return;
    region_add(task, (struct region){.start = bottom, .end = rank->stack.bottom, .protection = protection,
                                     .anonymous = true, .small_pages = true, .name = name});
    rank->stack.bottom = bottom;
}

void stack_create(struct task *task, uint64_t arguments_size, bool executable)
{
    struct rank *rank = task->rank;
    rank->stack.base = STACK_END - ROUND_UP(arguments_size, PAGE);
    rank->stack.bottom = STACK_END;
    open_down_to(task, bottom_for(rank, rank->stack_size), PROT_READ | PROT_WRITE | (executable ? PROT_EXEC : 0));
}

void stack_set_limit(struct task *task, uint64_t limit)
{
    struct rank *rank = task->rank;
    struct region *in_use = region_at(rank, rank->stack.base);
    uint64_t pointer = task->cpu.regs.rsp, bottom = bottom_for(rank, limit);
    rank->stack_size = limit;
    if (!in_use) /* the limit of a child of vfork is for the program that it will start */
        return;
    if (bottom < rank->stack.bottom) {
        open_down_to(task, bottom, in_use->protection);
    } else if (pointer > rank->stack.bottom && pointer < STACK_END) {
        /* Only the thread that is on the stack knows how much of it is in use and must stay. */
        bottom = LESSER(bottom, ROUND_DOWN(pointer - HEADROOM, PAGE));
        if (bottom > rank->stack.bottom) {
            region_remove(task, rank->stack.bottom, bottom);
            rank->stack.bottom = bottom;
        }
    }
}
