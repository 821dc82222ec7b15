/* OSv keeps no account of a process, so a rank's use is added up from its tasks and regions. */
#include "mm/mm.h"
#include "routes.h"

struct rank_usage usage_of(struct rank *rank)
{
    struct rank_record *record = rank->record;
    return (struct rank_usage){clock_of_rank(rank),    region_total(rank),
                               record->read_bytes,     record->written_bytes,
                               record->received_bytes, record->sent_bytes};
}

struct rank_usage rank_usage(struct rank_record *record)
{
    struct rank *rank = record->rank;
    pthread_mutex_lock(&rank->lock);
    struct rank_usage usage = usage_of(rank);
    pthread_mutex_unlock(&rank->lock);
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
