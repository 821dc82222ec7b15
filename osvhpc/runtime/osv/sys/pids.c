/* OSv has no processes. This is the table of a guest's, and the one place that relates their pids to
 * the host's. A pid is at first that of the process's proxy, so it is unique on the node and other
 * guests can signal it. From then on it is only a name: after a restore the proxy has another. */
#include "sys/process.h"

#include "host/connection.h"
#include "routes.h"

#define SHORTCUTS 256
#define REMEMBERED 256
#define PROXY_LINGERS (2 * BILLION) /* too short for the host to give the pid out again */
#define HIGHEST_PID (1 << 22) /* that Linux gives out */

pthread_mutex_t process_lock = PTHREAD_MUTEX_INITIALIZER;
struct rank *processes;

/* A leader is freed only long after it has left this table, so it can be found here with no lock.
 * MPI looks one up for each large message. */
static struct rank *_Atomic lasting[SHORTCUTS];
static atomic_int last_id = HIGHEST_PID;

/* Under process_lock. A proxy ends just after its process, and the host must not be asked about it meanwhile. */
static struct { int pid; int64_t until; } reaped[REMEMBERED];
static unsigned reaped_count;

bool pid_was_reaped(int pid)
{
    bool found = false;
    int64_t now = clock_now();
    pthread_mutex_lock(&process_lock);
    for (size_t i = 0; i < REMEMBERED; i++)
        found |= reaped[i].pid == pid && now < reaped[i].until;
    pthread_mutex_unlock(&process_lock);
    return found;
}

int pid_unused(void)
{
    return ++last_id;
}

struct rank *rank_hold(struct rank *rank)
{
    if (rank)
        rank->references++;
    return rank;
}

void rank_put(struct rank *rank)
{
    if (rank && !--rank->references) {
        pthread_mutex_destroy(&rank->lock);
        free(rank);
    }
}

struct rank *process_with_pid(int pid)
{
    struct rank *rank = processes;
    while (rank && rank->pid != pid)
        rank = rank->next;
    return rank;
}

struct rank *rank_find(int pid)
{
    struct rank *rank = lasting[(unsigned)pid % SHORTCUTS];
    if (rank && rank->pid == pid && !rank->ending)
        return rank_hold(rank);
    pthread_mutex_lock(&process_lock);
    rank = rank_hold(process_with_pid(pid));
    pthread_mutex_unlock(&process_lock);
    return rank;
}

static bool is_other(const struct rank *rank, const void *own)
{
    return rank != own;
}

struct rank *rank_of_thread(struct task *asker, int tid)
{
    struct rank *own = asker->rank, *found = task_find(own, tid) ? rank_hold(own) : rank_find(tid);
    if (found || tid <= HIGHEST_PID || tid > last_id)
        return found;
    struct rank **others = processes_where(is_other, own);
    for (struct rank **each = others; *each && !found; each++) {
        rank_visit(own, *each);
        found = task_find(*each, tid) ? rank_hold(*each) : NULL;
        rank_visit(*each, own);
    }
    processes_put(others);
    return found;
}

static bool is_in_use(int id)
{
    struct rank *rank = processes;
    while (rank && rank->pid != id && rank->group != id && rank->session != id)
        rank = rank->next;
    return rank;
}

void process_add(struct rank *rank, struct rank *parent)
{
    pthread_mutex_lock(&process_lock);
    if (parent) {
        rank->pid = rank->host_pid && !is_in_use(rank->host_pid) ? rank->host_pid : pid_unused();
        rank->group = parent->group;
        rank->session = parent->session;
        rank->executable = parent->executable;
    }
    rank->parent = parent;
    rank->next = processes;
    processes = rank_hold(rank);
    pthread_mutex_unlock(&process_lock);
    if (rank->leader == rank)
        lasting[(unsigned)rank->pid % SHORTCUTS] = rank_hold(rank); /* until rank_forget */
}

void process_remove(struct rank *rank)
{
    struct rank **slot = &processes;
    while (*slot != rank)
        slot = &(*slot)->next;
    *slot = rank->next;
    atomic_compare_exchange_strong(&lasting[(unsigned)rank->pid % SHORTCUTS], &(struct rank *){rank}, NULL);
    rank->parent = NULL;
    rank->reaped = true;
    reaped[reaped_count++ % REMEMBERED] = (typeof(*reaped)){rank->pid, clock_now() + PROXY_LINGERS};
    rank_put(rank);
}

/* Its descendants may outlive it, and they use its record. */
bool rank_forget(struct rank_record *record)
{
    struct rank *leader = record->rank;
    pthread_mutex_lock(&process_lock);
    bool is_needed = leader->references > 1;
    for (struct rank *each = processes; each && !is_needed; each = each->next)
        is_needed = each->leader == leader;
    pthread_mutex_unlock(&process_lock);
    if (!is_needed)
        rank_put(leader);
    return !is_needed;
}

struct rank **processes_where(bool (*matches)(const struct rank *, const void *), const void *argument)
{
    struct buffer found = {0};
    pthread_mutex_lock(&process_lock);
    for (struct rank *rank = processes; rank; rank = rank->next)
        if (matches(rank, argument))
            buffer_add(&found, &(struct rank *){rank_hold(rank)}, sizeof rank);
    pthread_mutex_unlock(&process_lock);
    buffer_add(&found, &(struct rank *){NULL}, sizeof(struct rank *));
    return (struct rank **)found.data;
}

void processes_put(struct rank **list)
{
    for (struct rank **each = list; *each; each++)
        rank_put(*each);
    free(list);
}

void processes_wake_pollers(void)
{
    pthread_mutex_lock(&process_lock);
    for (struct rank *rank = processes; rank; rank = rank->next)
        if (!rank->zombie)
            connection_wake_pollers(rank->connection);
    pthread_mutex_unlock(&process_lock);
}

int pid_on_host(int pid)
{
    pthread_mutex_lock(&process_lock);
    struct rank *rank = process_with_pid(pid);
    pid = rank ? rank->host_pid : pid;
    pthread_mutex_unlock(&process_lock);
    return pid;
}

int pid_from_host(int host_pid)
{
    pthread_mutex_lock(&process_lock);
    struct rank *rank = processes;
    while (rank && rank->host_pid != host_pid)
        rank = rank->next;
    int pid = rank ? rank->pid : 0;
    pthread_mutex_unlock(&process_lock);
    return pid;
}

void rank_visit(struct rank *own, struct rank *other)
{
    if (own == other)
        return;
    pthread_mutex_unlock(&own->lock);
    pthread_mutex_lock(&other->lock);
}
