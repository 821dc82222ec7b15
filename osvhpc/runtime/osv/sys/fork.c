/* OSv cannot fork. Here a child gets its parent's pages, to be copied when either stores to one, and
 * a fork of its parent's proxy. A child of vfork uses its parent's memory until it calls execve. */
#include <sched.h>

#include "fs/local/local.h"
#include "mm/mm.h"
#include "routes.h"
#include "sys/process.h"
#include "sys/timer.h"

#define GIVES_PIDFD 0x1000 /* CLONE_PIDFD, which older headers lack */
#define SERVED_FLAGS \
    (CSIGNAL | CLONE_VM | CLONE_VFORK | CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_SETTID | \
     CLONE_CHILD_CLEARTID | GIVES_PIDFD | CLONE_DETACHED | CLONE_UNTRACED | CLONE_PTRACE | CLONE_IO)
#define NAMESPACES (CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWPID | CLONE_NEWNET)
#define LEAST_FREE (16UL << 20) /* with less memory, a fork fails before the guest does */
#define TURN_NANOSECONDS 100000

char **list_duplicate(char **list)
{
    size_t count = 0;
    while (list[count])
        count++;
    char **copy = allocate((count + 1) * sizeof *copy);
    while (count--)
        copy[count] = duplicate(list[count]);
    return copy;
}

static struct view *duplicate_view(const struct view *view)
{
    struct view *copy = allocate(sizeof *copy);
    *copy = *view;
    copy->hostname = view->hostname ? duplicate(view->hostname) : NULL;
    if (view->image_folders) {
        copy->image_folders = list_duplicate(view->image_folders);
        copy->host_folders = list_duplicate(view->host_folders);
    }
    return copy;
}

/* The child may outlast its parent, so it gets copies of all that is freed with a process. */
static void inherit(struct rank *child, struct task *task)
{
    struct rank *parent = task->rank;
    child->uid = parent->uid;
    child->gid = parent->gid;
    child->program = duplicate(parent->program);
    child->argv = list_duplicate(parent->argv);
    child->envp = list_duplicate(parent->envp);
    child->redirects = list_duplicate(parent->redirects);
    child->node_shm = parent->node_shm ? duplicate(parent->node_shm) : NULL;
    child->view = parent->view ? duplicate_view(parent->view) : NULL;
    child->actions = memcpy(signal_default_actions(), parent->actions, SIGNAL_COUNT * sizeof *child->actions);
    memcpy(child->limits, parent->limits, sizeof child->limits);
    memcpy(child->auxiliary, parent->auxiliary, sizeof child->auxiliary);
    child->limits_known = parent->limits_known;
    child->stack_size = parent->stack_size;
    child->affinity = task->affinity;
    child->asked_for_tiles = parent->asked_for_tiles;
    child->gains_no_privileges = parent->gains_no_privileges;
    child->barriers = parent->barriers;
    child->undumpable = parent->undumpable;
    child->supervisor->blocked = task->blocked;
    child->nice = parent->nice;
    child->was_forked = true;
}

static bool is_running_child(const struct rank *rank, const void *parent)
{
    return rank->parent == parent && !rank->zombie;
}

/* A parent mostly waits for its only child, which so starts on the parent's CPU. The children of Open
 * MPI's daemon are ranks: each has a CPU, and an account, of its own. */
static void place(struct rank *child, struct task *task)
{
    struct rank *parent = task->rank, **others = processes_where(is_running_child, parent);
    child->home_cpu = *others || parent->is_daemon ? task_next_cpu(parent, task->affinity) : sched_getcpu();
    child->leader = parent->is_daemon ? child : parent->leader;
    child->first_group = parent->leader->first_group;
    child->record = parent->is_daemon ? allocate(sizeof *child->record) : parent->record;
    /* What the agent found on the host holds only until some process may have built a library. */
    child->stat_cache = parent->stat_cache = parent->is_daemon ? parent->stat_cache : NULL;
    processes_put(others);
}

/* Gives the child, which has a pid and does not yet run. */
static long make_child(struct task *task, uint64_t flags, struct rank **result)
{
    struct rank *parent = task->rank, *child = *result = allocate(sizeof *child);
    rank_prepare(child);
    struct inheritance files = {.child = child};
    descriptors_inherit(&files, parent);
    long host_pid = connection_fork(task, child);
    if (host_pid < 0) {
        inheritance_end(&files, task);
        rank_abandon(child);
        return host_pid == -ENOMEM ? host_pid : -EAGAIN;
    }
    child->pid = child->host_pid = host_pid;
    child->exit_signal = flags & CSIGNAL;
    inherit(child, task);
    place(child, task);
    if (flags & CLONE_VM)
        child->lender = parent->lender ?: parent;
    else
        space_fork(parent, &files);
    inheritance_end(&files, task);
    filemap_adopt(parent, child);
    process_add(child, parent);
    if (child->leader == child)
        *child->record = (struct rank_record){.pid = child->pid, .status = RUNNING, .rank = child};
    return 0;
}

static long check_flags(struct task *task, uint64_t flags)
{
    if ((flags & CLONE_SIGHAND && !(flags & CLONE_VM)) || (flags & CLONE_THREAD && !(flags & CLONE_SIGHAND)) ||
        (flags & CLONE_FS && flags & (CLONE_NEWNS | CLONE_NEWUSER)) || (flags & GIVES_PIDFD && flags & CLONE_PARENT_SETTID))
        return -EINVAL;
    if (flags & NAMESPACES && !(flags & CLONE_NEWUSER) && task->rank->uid)
        return -EPERM;
    if ((unsigned)flags & ~SERVED_FLAGS || (flags & CLONE_VM && !(flags & CLONE_VFORK)))
        return rank_refuse(task->rank, "clone with the flags %#x", (unsigned)flags);
    if (memory_free() < LEAST_FREE)
        file_content_forget_idle();
    return memory_free() < LEAST_FREE ? -ENOMEM : 0;
}

long process_fork(struct task *task, const uint64_t *arg)
{
    struct rank *parent = task->rank, *child;
    uint64_t flags = arg[0];
    long error = check_flags(task, flags);
    if (error)
        return error;
    while (parent->is_forking)
        task_sleep(task, clock_now() + TURN_NANOSECONDS);
    parent->is_forking = true;
    error = make_child(task, flags, &child);
    parent->is_forking = false;
    if (error)
        return error;

    int pid = child->pid;
    struct task *first = task_copy(task, child, pid, arg);
    first->signal_stack = task->signal_stack;
    first->tid_to_set = flags & CLONE_CHILD_SETTID ? arg[3] : 0;
    if (flags & (CLONE_PARENT_SETTID | GIVES_PIDFD))
        copy_out(task, arg[2], &(int){flags & GIVES_PIDFD ? pidfd_add(task, child, 0) : pid}, sizeof(int));
    task->in_vfork = flags & CLONE_VFORK;
    child->vfork_parent = task->in_vfork ? task : NULL;
    rank_run(child, first);
    while (task->in_vfork)
        task_sleep(task, NEVER);
    return pid;
}

long syscall_fork(struct task *task, const uint64_t *arg)
{
    (void)arg;
    return process_fork(task, (uint64_t[5]){SIGCHLD});
}

long syscall_vfork(struct task *task, const uint64_t *arg)
{
    (void)arg;
    return process_fork(task, (uint64_t[5]){CLONE_VM | CLONE_VFORK | SIGCHLD});
}

/* The calls on memory act on the process that has lent it. */
long vfork_serve(struct task *task, uint64_t number, const uint64_t *arg)
{
    struct rank *rank = task->rank;
    switch (number) {
    case SYS_mmap:
        if (!(arg[3] & MAP_ANONYMOUS))
            return rank_refuse(rank, "mmap of a file between vfork and execve");
        /* fall through */
    case SYS_munmap: case SYS_mprotect: case SYS_mremap: case SYS_brk: case SYS_madvise: case SYS_msync:
    case SYS_mincore: case SYS_mlock: case SYS_mlock2: case SYS_munlock: case SYS_shmat: case SYS_shmdt: {
        WITH_OWNER_OF_MEMORY(rank);
        WITH_HELPER_TASK(helper, rank);
        long result = syscall_serve(&helper, number, arg);
        task_release(&helper);
        return result;
    }
    default:
        return syscall_serve(task, number, arg);
    }
}

void vfork_end(struct rank *child)
{
    struct task *vfork_parent = child->vfork_parent;
    if (!vfork_parent)
        return;
    struct rank *parent = vfork_parent->rank;
    child->vfork_parent = NULL;
    child->lender = NULL;
    pthread_mutex_lock(&parent->lock);
    vfork_parent->in_vfork = false;
    task_wake(vfork_parent);
    pthread_mutex_unlock(&parent->lock);
}
