/* Linux answers a bad pointer in a system call with EFAULT, where OSv would abort the guest. So
 * the runtime checks a rank's pointers against its regions before it follows them. */
#include "mm/mm.h"

long copy_in(struct task *task, void *to, uint64_t from, size_t size)
{
    if (!rank_owns(task->rank, from, size, PROT_READ))
        return -EFAULT;
    if (size)
        memcpy(to, (void *)from, size);
    return 0;
}

long copy_out(struct task *task, uint64_t to, const void *from, size_t size)
{
    if (!rank_owns(task->rank, to, size, PROT_WRITE))
        return -EFAULT;
    if (size)
        memcpy((void *)to, from, size);
    return 0;
}

long copy_string(struct task *task, char *to, uint64_t from, size_t size)
{
    for (size_t i = 0; i < size; i++, from++) {
        if ((i == 0 || from % PAGE == 0) && !rank_owns(task->rank, from, 1, PROT_READ))
            return -EFAULT;
        if (!(to[i] = *(char *)from))
            return 0;
    }
    return -ENAMETOOLONG;
}
