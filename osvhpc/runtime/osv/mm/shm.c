/* OSv's System V segments count no attachments and belong to no rank. These are Linux's, for the
 * ranks of one guest. UCX makes one as it loads, so many MPI libraries need them. A segment with
 * a key would be the whole host's, and is refused. */
#include <sys/shm.h>
#include <time.h>

#include "mm/mm.h"

#define SERIAL_BITS 9 /* the rest of an id is its creator's pid, so guests' ids differ */

struct sysv {
    struct sysv *next;
    int id;
    struct memory_object *pages;
    struct shmid_ds status;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* taken after a rank's */
static struct sysv *all;

static struct sysv **find(int id)
{
    struct sysv **slot = &all;
    while (*slot && (*slot)->id != id)
        slot = &(*slot)->next;
    return slot;
}

static long not_found(struct task *task, int id, const char *call)
{
    struct rank *creator = rank_find(id >> SERIAL_BITS);
    rank_put(creator);
    if (id < 0 || creator)
        return -EINVAL;
    return rank_refuse(task->rank, "%s on a segment from outside its guest", call);
}

static void free_if_done(struct sysv *segment)
{
    if (segment->status.shm_nattch || !(segment->status.shm_perm.mode & SHM_DEST))
        return;
    *find(segment->id) = segment->next;
    object_put(segment->pages);
    free(segment);
}

long syscall_shmget(struct task *task, const uint64_t *arg)
{
    static unsigned serial;
    struct rank *rank = task->rank;
    if ((key_t)arg[0] != IPC_PRIVATE)
        return rank_refuse(rank, "shmget with a key");
    if (!arg[1])
        return -EINVAL;
    if (arg[1] > memory_free() || arg[2] & SHM_HUGETLB) /* as with no huge pages set aside */
        return -ENOMEM;
    long id = -ENOSPC;
    pthread_mutex_lock(&lock);
    for (int tries = 1 << SERIAL_BITS; tries-- && id < 0;) {
        int candidate = rank->pid << SERIAL_BITS | serial++ % (1 << SERIAL_BITS);
        id = *find(candidate) ? id : candidate;
    }
    if (id >= 0) {
        struct sysv *segment = allocate(sizeof *segment);
        *segment = (struct sysv){all, id, object_anonymous(arg[1]), {
            .shm_perm = {.uid = rank->uid, .gid = rank->gid, .cuid = rank->uid, .cgid = rank->gid,
                         .mode = arg[2] & 0777},
            .shm_segsz = arg[1], .shm_cpid = rank->pid, .shm_ctime = time(NULL)}};
        all = segment;
    }
    pthread_mutex_unlock(&lock);
    return id;
}

void sysv_detach(struct task *task, struct sysv *segment)
{
    pthread_mutex_lock(&lock);
    segment->status.shm_nattch--;
    segment->status.shm_lpid = task->rank->pid;
    segment->status.shm_dtime = time(NULL);
    free_if_done(segment);
    pthread_mutex_unlock(&lock);
}

static void count_attachment(struct rank *rank, struct sysv *segment)
{
    segment->status.shm_nattch++;
    segment->status.shm_lpid = rank->pid;
    segment->status.shm_atime = time(NULL);
}

void sysv_attach(struct rank *rank, struct sysv *segment)
{
    pthread_mutex_lock(&lock);
    count_attachment(rank, segment);
    pthread_mutex_unlock(&lock);
}

long syscall_shmat(struct task *task, const uint64_t *arg)
{
    uint64_t wanted = arg[2] & SHM_RND ? ROUND_DOWN(arg[1], PAGE) : arg[1];
    int protection = PROT_READ | (arg[2] & SHM_RDONLY ? 0 : PROT_WRITE) | (arg[2] & SHM_EXEC ? PROT_EXEC : 0);
    if (wanted % PAGE || (!wanted && arg[2] & SHM_REMAP))
        return -EINVAL;
    pthread_mutex_lock(&lock);
    struct sysv *segment = *find(arg[0]);
    if (segment)
        count_attachment(task->rank, segment);
    pthread_mutex_unlock(&lock);
    if (!segment)
        return not_found(task, arg[0], "shmat");

    struct attachment *attachment = allocate(sizeof *attachment);
    *attachment = (struct attachment){.sysv = segment};
    uint64_t size = ROUND_UP(segment->status.shm_segsz, PAGE);
    int how = !wanted ? 0 : arg[2] & SHM_REMAP ? MAP_FIXED : MAP_FIXED_NOREPLACE;
    struct region region = {.start = wanted, .shared = true, .read_only = arg[2] & SHM_RDONLY,
                            .protection = protection, .object = segment->pages, .attachment = attachment};
    long address = memory_map_region(task, region, size, how);
    return address == -EEXIST ? -EINVAL : address;
}

long syscall_shmdt(struct task *task, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    struct attachment *attachment = NULL;
    /* mprotect or munmap may have cut it into pieces. */
    for (uint64_t at = arg[0];;) {
        struct region *region = region_after(rank, at);
        if (region == rank->regions + rank->region_count)
            return attachment ? 0 : -EINVAL;
        at = region->end;
        if (region->attachment && region->attachment->sysv && region->start - region->offset == arg[0] &&
            (!attachment || region->attachment == attachment)) {
            attachment = region->attachment;
            region_remove(task, region->start, at);
        }
    }
}

long syscall_shmctl(struct task *task, const uint64_t *arg)
{
    struct shmid_ds status;
    int command = arg[1];
    if (command != IPC_STAT && command != IPC_RMID)
        return rank_refuse(task->rank, "shmctl command %d", command);
    pthread_mutex_lock(&lock);
    struct sysv *segment = *find(arg[0]);
    bool found = segment;
    if (found)
        status = segment->status;
    if (found && command == IPC_RMID) {
        segment->status.shm_perm.mode |= SHM_DEST;
        free_if_done(segment);
    }
    pthread_mutex_unlock(&lock);
    if (!found)
        return not_found(task, arg[0], "shmctl");
    return command == IPC_STAT ? copy_out(task, arg[2], &status, sizeof status) : 0;
}
