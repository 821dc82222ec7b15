/* OSv keeps no account of a process, so a rank's use is added up from its processes. */
#include "mm/mm.h"
#include "routes.h"
#include "sys/process.h"

struct rank_usage usage_of(struct rank *rank)
{
    struct rank_record *record = rank->record;
    return (struct rank_usage){clock_of_rank(rank) + rank->descendants_cpu_time,
                               rank->ending ? space_most_resident(rank) : space_resident(rank),
                               record->read_bytes, record->written_bytes, record->received_bytes, record->sent_bytes};
}

static bool descends(const struct rank *rank, const void *leader)
{
    return rank->leader == leader && rank != leader;
}

struct rank_usage rank_usage(struct rank_record *record)
{
    struct rank *rank = record->rank;
    pthread_mutex_lock(&rank->lock);
    struct rank_usage usage = usage_of(rank);
    pthread_mutex_unlock(&rank->lock);
    struct rank **others = processes_where(descends, rank);
    for (struct rank **each = others; *each; each++) {
        pthread_mutex_lock(&(*each)->lock);
        usage.cpu_nanoseconds += (*each)->finished ? 0 : clock_of_rank(*each);
        usage.memory_bytes += space_resident(*each);
        pthread_mutex_unlock(&(*each)->lock);
    }
    processes_put(others);
    return usage;
}

/* Lists a rank under /ranks that Open MPI's daemon in the guest started, and not the agent. */
void usage_list_child(struct rank *child)
{
    const char *slash = strrchr(child->program, '/'), *number = NULL;
    for (char **entry = child->envp; !number && *entry; entry++)
        number = after(*entry, "PMIX_RANK=");
    rank_list(child->record, number ?: "child", slash ? slash + 1 : child->program);
}
