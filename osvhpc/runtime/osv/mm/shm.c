/* OSv's System V segments count no attachments and belong to no rank. These are Linux's, for the
 * ranks of one guest. UCX makes one as it loads, so many MPI libraries need them. A segment with
 * a key would be the whole host's, and is refused. */
#include <sys/shm.h>
#include <time.h>
#include <unistd.h>

#include "mm/mm.h"

#define SERIAL_BITS 9 /* the rest of an id is its creator's pid, so guests' ids differ */

struct sysv {
    struct sysv *next;
    int id, pages; /* the second is OSv's descriptor */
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
    if (id < 0 || rank_find(id >> SERIAL_BITS))
        return -EINVAL;
    return rank_refuse(task->rank, "%s on a segment from outside its guest", call);
}

static void free_if_done(struct sysv *segment)
{
    if (segment->status.shm_nattch || !(segment->status.shm_perm.mode & SHM_DEST))
        return;
    *find(segment->id) = segment->next;
    close(segment->pages);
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
    int pages = id < 0 ? -1 : shmget(IPC_PRIVATE, ROUND_UP(arg[1], HUGE_PAGE), 0);
    if (pages >= 0) {
        struct sysv *segment = allocate(sizeof *segment);
        *segment = (struct sysv){all, id, pages, {
            .shm_perm = {.uid = rank->uid, .gid = rank->gid, .cuid = rank->uid, .cgid = rank->gid,
                         .mode = arg[2] & 0777},
            .shm_segsz = arg[1], .shm_cpid = rank->pid, .shm_ctime = time(NULL)}};
        all = segment;
    }
    pthread_mutex_unlock(&lock);
    return pages < 0 ? -ENOSPC : id;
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

/* Always populated at once: OSv's shared memory has no lock against two faults at a time. And in
 * halves of a huge page, so that it gets none: OSv aborts on one whose address and offset differ. */
static void map_pages(int pages, uint64_t address, uint64_t size, int protection)
{
    for (uint64_t done = 0; done < size; done += HUGE_PAGE / 2)
        if (mmap((void *)(address + done), LESSER(HUGE_PAGE / 2, size - done), protection,
                 MAP_SHARED | MAP_POPULATE | MAP_FIXED, pages, done) == MAP_FAILED)
            die("cannot map shared memory: %s", strerror(errno));
}

long syscall_shmat(struct task *task, const uint64_t *arg)
{
    uint64_t wanted = arg[2] & SHM_RND ? ROUND_DOWN(arg[1], PAGE) : arg[1];
    int protection = PROT_READ | (arg[2] & SHM_RDONLY ? 0 : PROT_WRITE) | (arg[2] & SHM_EXEC ? PROT_EXEC : 0);
    if (wanted % PAGE || (!wanted && arg[2] & SHM_REMAP))
        return -EINVAL;
    pthread_mutex_lock(&lock);
    struct sysv *segment = *find(arg[0]);
    if (segment) {
        segment->status.shm_nattch++;
        segment->status.shm_lpid = task->rank->pid;
        segment->status.shm_atime = time(NULL);
    }
    pthread_mutex_unlock(&lock);
    if (!segment)
        return not_found(task, arg[0], "shmat");

    struct attachment *attachment = allocate(sizeof *attachment);
    *attachment = (struct attachment){.sysv = segment};
    uint64_t size = ROUND_UP(segment->status.shm_segsz, PAGE);
    int how = !wanted ? 0 : arg[2] & SHM_REMAP ? MAP_FIXED : MAP_FIXED_NOREPLACE;
    long address = memory_map(task, wanted, size, PROT_NONE, how | MAP_PRIVATE | MAP_ANONYMOUS, NULL, 0);
    if (address < 0) {
        attachment_release(task, attachment);
        return address == -EEXIST ? -EINVAL : address;
    }
    pthread_mutex_lock(&lock);
    map_pages(segment->pages, address, size, protection);
    pthread_mutex_unlock(&lock);
    region_add(task, (struct region){.start = address, .end = address + size, .shared = true,
                                     .read_only = arg[2] & SHM_RDONLY,
                                     .protection = protection, .attachment = attachment});
    return address;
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
            region_remove(task, region->start, at, true);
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
