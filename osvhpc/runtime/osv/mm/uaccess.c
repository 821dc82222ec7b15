/* The runtime cannot follow a process's pointers, since the CPU may have another process's page
 * tables. These copy through the pages' physical addresses, and give EFAULT as Linux does. */
#include "mm/mm.h"

static long copy(struct rank *rank, uint64_t address, char *ours, size_t size, int access)
{
    WITH_OWNER_OF_MEMORY(rank);
    if (address % PAGE + size > PAGE && !region_allows(rank, address, size, access))
        return -EFAULT;
    for (size_t part; size; size -= part, address += part, ours += part) {
        part = size;
        char *theirs = memory_span(rank, address, &part, access);
        if (!theirs)
            return -EFAULT;
        memcpy(access == PROT_WRITE ? theirs : ours, access == PROT_WRITE ? ours : theirs, part);
    }
    return 0;
}

long copy_in(struct task *task, void *to, uint64_t from, size_t size)
{
    return copy(task->rank, from, to, size, PROT_READ);
}

long copy_out(struct task *task, uint64_t to, const void *from, size_t size)
{
    return copy(task->rank, to, (char *)from, size, PROT_WRITE);
}

long copy_string(struct task *task, char *to, uint64_t from, size_t size)
{
    struct rank *rank = task->rank;
    WITH_OWNER_OF_MEMORY(rank);
    for (size_t part; size; size -= part, from += part) {
        part = size;
        const char *text = memory_span(rank, from, &part, PROT_READ);
        if (!text)
            return -EFAULT;
        for (const char *end = text + part; text < end;)
            if (!(*to++ = *text++))
                return 0;
    }
    return -ENAMETOOLONG;
}
