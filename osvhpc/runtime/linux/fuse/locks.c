/* fcntl and flock locks, which the proxy takes on the host, so that they hold against other nodes.
 *
 * The proxy is one process for all owners in the guest. So each owner gets an open file description
 * of its own there, and fcntl locks become OFD locks. */
#include "fuse/server.h"

#include <sys/file.h>

struct lock_owner {
    struct lock_owner *next;
    uint64_t id; /* the kernel's, for a process or an open file */
    bool by_flock;
    struct handle *handle; /* the open file through which it last took a lock */
    struct descriptor *descriptor;
    unsigned calls; /* under way */
};

/* Keeps two threads of one process from each creating a lock_owner for it. */
static pthread_mutex_t making = PTHREAD_MUTEX_INITIALIZER;

static struct lock_owner *use_existing(struct node *node, const struct fuse_lk_in *in)
{
    bool by_flock = in->lk_flags & FUSE_LK_FLOCK;
    pthread_mutex_lock(&nodes_lock);
    struct lock_owner *owner = node->lock_owners;
    while (owner && (owner->id != in->owner || owner->by_flock != by_flock))
        owner = owner->next;
    if (owner) {
        owner->handle = HANDLE(in);
        owner->calls++;
    }
    pthread_mutex_unlock(&nodes_lock);
    return owner;
}

/* A process may go on to lock through a descriptor with more access, so this asks for all. If the
 * file's mode forbids opening it again, one owner can have the description that is open already. */
static struct descriptor *own_description(struct descriptor *opened, bool by_flock)
{
    int access = opened->flags & O_ACCMODE;
    struct descriptor *own = by_flock || access == O_RDWR ? NULL : descriptor_reopen(opened, O_RDWR);
    own = own ?: descriptor_reopen(opened, access);
    pthread_mutex_lock(&nodes_lock);
    if (!own && !opened->holds_locks)
        (own = opened)->users++;
    if (own)
        own->holds_locks = true;
    pthread_mutex_unlock(&nodes_lock);
    return own;
}

static struct lock_owner *use_owner(struct node *node, const struct fuse_lk_in *in)
{
    bool by_flock = in->lk_flags & FUSE_LK_FLOCK;
    pthread_mutex_lock(&making);
    struct lock_owner *owner = use_existing(node, in);
    struct descriptor *descriptor = owner ? NULL : own_description(HANDLE(in)->descriptor, by_flock);
    if (descriptor) {
        owner = allocate(sizeof *owner);
        pthread_mutex_lock(&nodes_lock);
        *owner = (struct lock_owner){node->lock_owners, in->owner, by_flock, HANDLE(in), descriptor, 1};
        node->lock_owners = owner;
        pthread_mutex_unlock(&nodes_lock);
    }
    pthread_mutex_unlock(&making);
    return owner;
}

static long finish_call(struct lock_owner *owner, long result)
{
    pthread_mutex_lock(&nodes_lock);
    owner->calls--;
    pthread_mutex_unlock(&nodes_lock);
    return result;
}

/* Unlocks all that OWNER holds, for a caller that has counted a call of its own. The owner stays if
 * another of its threads is waiting for a lock. */
static void drop(struct lock_owner *owner, bool waits)
{
    struct descriptor *descriptor = owner->descriptor;
    struct flock all = {.l_type = F_UNLCK};
    const struct host_call *call =
        owner->by_flock ? CALL(SYS_flock, NUMBER(descriptor->number), NUMBER(LOCK_UN))
                        : CALL(SYS_fcntl, NUMBER(descriptor->number), NUMBER(F_OFD_SETLK), INPUT(&all, sizeof all));
    if (waits)
        host_call(proxy, call);
    else
        host_tell(proxy, call);
    pthread_mutex_lock(&nodes_lock);
    struct lock_owner **slot = &descriptor->node->lock_owners;
    while (*slot != owner)
        slot = &(*slot)->next;
    bool is_idle = !--owner->calls;
    if (is_idle) {
        *slot = owner->next;
        descriptor->holds_locks = false;
    }
    pthread_mutex_unlock(&nodes_lock);
    if (is_idle) {
        descriptor_release(descriptor);
        free(owner);
    }
}

/* A process loses its fcntl locks on a file when it closes any descriptor for it. */
void locks_drop_owner(struct node *node, uint64_t id)
{
    struct lock_owner *owner = use_existing(node, &(struct fuse_lk_in){.owner = id});
    if (owner)
        drop(owner, true);
}

/* flock and OFD locks end with their open file. The kernel says nothing about the latter. */
void locks_drop_handle(struct handle *handle)
{
    for (;;) {
        pthread_mutex_lock(&nodes_lock);
        struct lock_owner *owner = handle->descriptor->node->lock_owners;
        while (owner && owner->handle != handle)
            owner = owner->next;
        if (owner) {
            owner->handle = NULL;
            owner->calls++;
        }
        pthread_mutex_unlock(&nodes_lock);
        if (!owner)
            return;
        drop(owner, false);
    }
}

static struct flock host_range(const struct fuse_file_lock *lock)
{
    return (struct flock){.l_type = lock->type, .l_whence = SEEK_SET, .l_start = lock->start,
                          .l_len = lock->end == INT64_MAX ? 0 : lock->end - lock->start + 1};
}

/* The holder's pid is given as 0, as for any process in another namespace. */
long do_getlk(struct operation *operation)
{
    const struct fuse_lk_in *in = operation->in;
    struct fuse_lk_out *out = operation->out;
    struct flock range = host_range(&in->lk);
    struct lock_owner *owner = use_owner(operation->node, in);
    if (!owner)
        return -ENOLCK;
    long error = PROXY(SYS_fcntl, NUMBER(owner->descriptor->number), NUMBER(F_OFD_GETLK),
                       {.input = &range, .output = &range, .size = sizeof range});
    out->lk = (struct fuse_file_lock){.type = range.l_type, .start = range.l_start,
                                      .end = range.l_len ? range.l_start + (range.l_len - 1) : INT64_MAX};
    return finish_call(owner, error ?: (long)sizeof *out);
}

static long set_lock(struct operation *operation, bool waits)
{
    const struct fuse_lk_in *in = operation->in;
    bool unlocks = in->lk.type == F_UNLCK;
    struct lock_owner *owner = (unlocks ? use_existing : use_owner)(operation->node, in);
    if (!owner)
        return unlocks ? 0 : -ENOLCK;
    /* As on NFS, a lock orders a mapping's stores with those of other nodes. */
    if (operation->node->shadow && unlocks)
        drop_cached_data(operation->node);
    operation->data_is_stale = operation->size_is_stale = !unlocks && !operation->volume->cached;
    struct flock range = host_range(&in->lk);
    int number = owner->descriptor->number, kind = unlocks ? LOCK_UN : in->lk.type == F_RDLCK ? LOCK_SH : LOCK_EX;
    struct host_call *call =
        owner->by_flock
            ? CALL(SYS_flock, NUMBER(number), NUMBER(kind | (waits ? 0 : LOCK_NB)))
            : CALL(SYS_fcntl, NUMBER(number), NUMBER(waits ? F_OFD_SETLKW : F_OFD_SETLK), INPUT(&range, sizeof range));
    if (!waits || unlocks)
        return finish_call(owner, host_call(proxy, call));
    call->cancellation = &operation->cancellation;
    return finish_call(owner, proxy_wait(call));
}

long do_setlk(struct operation *operation)
{
    return set_lock(operation, false);
}

long do_setlkw(struct operation *operation)
{
    return set_lock(operation, true);
}
