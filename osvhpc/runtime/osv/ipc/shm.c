/* OSv's System V segments count no attachments and belong to no process. These are Linux's. UCX
 * makes one as it loads, so many MPI libraries need them. */
#include <limits.h>
#include <sys/shm.h>

#include "ipc/ipc.h"
#include "mm/mm.h"

#define MOST_SEGMENTS 4096 /* Linux's defaults */
#define LARGEST (ULONG_MAX - (1UL << 24))
#define STAT_ANY 15 /* SHM_STAT_ANY, which older headers lack */

struct sysv {
    struct ipc_object object;
    struct memory_object *pages;
    struct shmid_ds status;
};

static long open_segment(struct task *task, uint64_t size, int flags, struct ipc_object **object)
{
    struct sysv *segment = (struct sysv *)*object;
    if (segment || !size || size > LARGEST)
        return segment && size <= segment->status.shm_segsz ? 0 : -EINVAL;
    if (size > memory_total() || flags & SHM_HUGETLB) /* as with no huge pages set aside */
        return flags & SHM_HUGETLB && task->rank->uid ? -EPERM : -ENOMEM;
    segment = allocate(sizeof *segment);
    *segment = (struct sysv){.object.permissions = &segment->status.shm_perm, .pages = object_anonymous(size),
                             .status = {.shm_segsz = size, .shm_cpid = task->rank->pid, .shm_ctime = ipc_date()}};
    *object = &segment->object;
    return 0;
}

static struct ipc_table segments = {.limit = MOST_SEGMENTS, .open = open_segment};

long syscall_shmget(struct task *task, const uint64_t *arg)
{
    return ipc_get(task, &segments, arg[0], arg[1], arg[2]);
}

static void free_if_done(struct sysv *segment)
{
    if (segment->status.shm_nattch || !(segment->status.shm_perm.mode & SHM_DEST))
        return;
    ipc_remove(&segments, &segment->object);
    object_put(segment->pages);
    free(segment);
}

void sysv_detach(struct task *task, struct sysv *segment)
{
    pthread_mutex_lock(&ipc_lock);
    segment->status.shm_nattch--;
    segment->status.shm_lpid = task->rank->pid;
    segment->status.shm_dtime = ipc_date();
    free_if_done(segment);
    pthread_mutex_unlock(&ipc_lock);
}

static void count_attachment(struct rank *rank, struct sysv *segment)
{
    segment->status.shm_nattch++;
    segment->status.shm_lpid = rank->pid;
    segment->status.shm_atime = ipc_date();
}

void sysv_attach(struct rank *rank, struct sysv *segment)
{
    pthread_mutex_lock(&ipc_lock);
    count_attachment(rank, segment);
    pthread_mutex_unlock(&ipc_lock);
}

long syscall_shmat(struct task *task, const uint64_t *arg)
{
    uint64_t wanted = arg[2] & SHM_RND ? ROUND_DOWN(arg[1], PAGE) : arg[1];
    int protection = PROT_READ | (arg[2] & SHM_RDONLY ? 0 : PROT_WRITE) | (arg[2] & SHM_EXEC ? PROT_EXEC : 0);
    if (wanted % PAGE || (!wanted && arg[2] & SHM_REMAP))
        return -EINVAL;
    pthread_mutex_lock(&ipc_lock);
    struct sysv *segment = (struct sysv *)ipc_find(&segments, arg[0]);
    long error = ipc_check_access(task->rank, (struct ipc_object *)segment, IPC_READ | (arg[2] & SHM_RDONLY ? 0 : IPC_WRITE));
    if (!error)
        count_attachment(task->rank, segment);
    pthread_mutex_unlock(&ipc_lock);
    if (error)
        return error;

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

static long describe_all(int command, struct buffer *out)
{
    struct shminfo limits = {.shmmax = LARGEST, .shmmin = 1, .shmmni = MOST_SEGMENTS, .shmseg = MOST_SEGMENTS,
                             .shmall = LARGEST};
    struct shm_info use = {.used_ids = segments.count};
    for (int index = 0; index < segments.end; index++)
        if (segments.objects[index])
            use.shm_tot += ROUND_UP(((struct sysv *)segments.objects[index])->status.shm_segsz, PAGE) / PAGE;
    if (command == IPC_INFO)
        buffer_add(out, &limits, sizeof limits);
    else
        buffer_add(out, &use, sizeof use);
    return GREATER(segments.end - 1, 0);
}

static long control(struct rank *rank, const uint64_t *arg, struct buffer *data)
{
    int command = arg[1];
    if (command == IPC_INFO || command == SHM_INFO)
        return describe_all(command, data);
    bool by_index = command == SHM_STAT || command == STAT_ANY;
    struct ipc_object *object = (by_index ? ipc_at : ipc_find)(&segments, arg[0]);
    struct sysv *segment = (struct sysv *)object;
    long error = ipc_check_access(rank, object, command == IPC_STAT || command == SHM_STAT ? IPC_READ : 0);
    if (error)
        return error;
    switch (command) {
    case IPC_STAT: case SHM_STAT: case STAT_ANY:
        buffer_add(data, &segment->status, sizeof segment->status);
        return by_index ? object->id : 0;
    case IPC_SET:
        segment->status.shm_ctime = ipc_date();
        return ipc_set_permissions(object, (struct ipc_perm *)data->data);
    case IPC_RMID:
        object->permissions->mode |= SHM_DEST;
        object->permissions->__key = IPC_PRIVATE;
        free_if_done(segment);
        return 0;
    case SHM_LOCK: case SHM_UNLOCK: /* a guest has no swap */
        object->permissions->mode = (object->permissions->mode & ~SHM_LOCKED) | (command == SHM_LOCK ? SHM_LOCKED : 0);
        return 0;
    default:
        return -EINVAL;
    }
}

long syscall_shmctl(struct task *task, const uint64_t *arg)
{
    return ipc_control(task, control, arg, arg[2], (int)arg[1] == IPC_SET ? sizeof(struct shmid_ds) : 0);
}

void segments_list(struct buffer *out)
{
    buffer_print(out, "       key      shmid perms                  size  cpid  lpid nattch   uid   gid  cuid  cgid"
                      "      atime      dtime      ctime                   rss                  swap\n");
    for (int index = 0; index < segments.end; index++) {
        struct sysv *segment = (struct sysv *)segments.objects[index];
        if (!segment)
            continue;
        const struct shmid_ds *status = &segment->status;
        const struct ipc_perm *owner = &status->shm_perm;
        buffer_print(out, "%10d %10d  %4o %21lu %5u %5u  %5lu %5u %5u %5u %5u %10lu %10lu %10lu %21u %21u\n",
                     owner->__key, segment->object.id, owner->mode, status->shm_segsz, status->shm_cpid,
                     status->shm_lpid, status->shm_nattch, owner->uid, owner->gid, owner->cuid, owner->cgid,
                     status->shm_atime, status->shm_dtime, status->shm_ctime, 0, 0);
    }
}
