/* When a thread ends, Linux marks the robust mutexes that it holds and wakes a waiter for each.
 * OSv has no such list, so this walks the one that glibc keeps for each thread. */
#include <linux/futex.h>

#include "mm/mm.h"

#define MOST_ENTRIES 2048 /* as on Linux, in case the list is circular */
#define ENTRY(link) ((uint64_t)(link) & ~1UL) /* the low bit marks priority inheritance */

long syscall_set_robust_list(struct task *task, const uint64_t *arg)
{
    if (arg[1] != sizeof(struct robust_list_head))
        return -EINVAL;
    task->robust_list = arg[0];
    return 0;
}

long syscall_get_robust_list(struct task *task, const uint64_t *arg)
{
    struct task *subject = (int)arg[0] ? task_find(task->rank, arg[0]) : task;
    if (!subject)
        return -ESRCH;
    return copy_out(task, arg[2], &(size_t){sizeof(struct robust_list_head)}, sizeof(size_t))
               ?: copy_out(task, arg[1], &subject->robust_list, sizeof subject->robust_list);
}

static void abandon(struct task *task, uint64_t address, bool pending)
{
    atomic_uint *word = address % 4 ? NULL : memory_span(task->rank, address, &(size_t){sizeof *word}, PROT_WRITE);
    if (!word)
        return;
    uint32_t value = *word;
    /* The thread ended between unlocking the mutex and waking a waiter. */
    if (pending && !(value & FUTEX_TID_MASK))
        futex_wake(task, address, 1, ~0U);
    do {
        if ((value & FUTEX_TID_MASK) != (uint32_t)task->tid)
            return;
    } while (!atomic_compare_exchange_weak(word, &value, (value & FUTEX_WAITERS) | FUTEX_OWNER_DIED));
    if (value & FUTEX_WAITERS)
        futex_wake(task, address, 1, ~0U);
}

void robust_list_abandon(struct task *task)
{
    struct robust_list_head head;
    if (!task->robust_list || copy_in(task, &head, task->robust_list, sizeof head))
        return;
    uint64_t entry = ENTRY(head.list.next), pending = ENTRY(head.list_op_pending), next;
    for (int count = 0; entry != task->robust_list && count < MOST_ENTRIES; count++, entry = ENTRY(next)) {
        if (copy_in(task, &next, entry, sizeof next)) /* first, since the next owner may unlink it */
            break;
        if (entry != pending)
            abandon(task, entry + head.futex_offset, false);
    }
    if (pending)
        abandon(task, pending + head.futex_offset, true);
}
