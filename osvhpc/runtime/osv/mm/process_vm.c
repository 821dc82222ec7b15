/* OSv lacks process_vm_readv, with which MPI moves large messages in one copy.
 * Ranks share an address space, so here it is a checked memcpy. */
#include <limits.h>
#include <sys/uio.h>

#include "mm/mm.h"

pthread_rwlock_t foreign_memory_lock = PTHREAD_RWLOCK_INITIALIZER;

static bool owns_all(struct rank *rank, const struct iovec *vector, size_t count, int protection)
{
    bool owns = true;
    for (size_t i = 0; owns && i < count; i++)
        owns = rank_owns(rank, (uint64_t)vector[i].iov_base, vector[i].iov_len, protection);
    return owns;
}

static long copy_vectors(struct iovec *to, size_t to_count, struct iovec *from, size_t from_count)
{
    long total = 0;
    for (size_t t = 0, f = 0; t < to_count && f < from_count;) {
        size_t size = LESSER(to[t].iov_len, from[f].iov_len);
        memcpy(to[t].iov_base, from[f].iov_base, size);
        to[t] = (struct iovec){(char *)to[t].iov_base + size, to[t].iov_len - size};
        from[f] = (struct iovec){(char *)from[f].iov_base + size, from[f].iov_len - size};
        t += !to[t].iov_len;
        f += !from[f].iov_len;
        total += size;
    }
    return total;
}

static long transfer(struct task *task, const uint64_t *arg, bool writing)
{
    struct iovec local[IOV_MAX], remote[IOV_MAX];
    struct rank *peer = rank_find(arg[0]);
    if (arg[2] > IOV_MAX || arg[4] > IOV_MAX || arg[5])
        return -EINVAL;
    if (!peer)
        return -ESRCH;
    if (copy_in(task, local, arg[1], arg[2] * sizeof *local) ||
        copy_in(task, remote, arg[3], arg[4] * sizeof *remote) ||
        !owns_all(task->rank, local, arg[2], writing ? PROT_READ : PROT_WRITE))
        return -EFAULT;

    pthread_mutex_unlock(&task->rank->lock);
    pthread_rwlock_rdlock(&foreign_memory_lock);
    pthread_mutex_lock(&peer->lock);
    long result = peer->finished ? -ESRCH : 0;
    if (!result && !owns_all(peer, remote, arg[4], writing ? PROT_WRITE : PROT_READ))
        result = -EFAULT;
    pthread_mutex_unlock(&peer->lock);
    if (!result)
        result = writing ? copy_vectors(remote, arg[4], local, arg[2])
                         : copy_vectors(local, arg[2], remote, arg[4]);
    pthread_rwlock_unlock(&foreign_memory_lock);
    pthread_mutex_lock(&task->rank->lock);
    return result;
}

long syscall_process_vm_readv(struct task *task, const uint64_t *arg)
{
    return transfer(task, arg, false);
}

long syscall_process_vm_writev(struct task *task, const uint64_t *arg)
{
    return transfer(task, arg, true);
}
