/* System V semaphores, which OSv lacks. Whoever changes a set also completes the operations that
 * waited for the change, so a wait for zero succeeds even if the value is zero only for a moment. */
#include <sys/sem.h>

#include "ipc/ipc.h"
#include "mm/mm.h"

#define MOST_SETS 32000 /* Linux's defaults */
#define MOST_IN_SET 32000
#define MOST_OPERATIONS 500
#define HIGHEST_VALUE 32767
#define STAT_ANY 20 /* SEM_STAT_ANY, which older headers lack */
#define MUST_WAIT 1

struct semop {
    struct semop *next;
    struct rank *rank;
    struct sembuf *operations, *blocked_at;
    size_t count;
    long result;
};

/* What to add to each semaphore when a process ends. */
struct undo {
    struct undo *next;
    struct rank *rank;
    short amounts[];
};

struct set {
    struct ipc_object object;
    struct semid_ds status;
    struct semop *waiting; /* oldest first */
    struct undo *undos;
    struct { int value, pid; } members[];
};

static long open_set(struct task *task, uint64_t count, int flags, struct ipc_object **object)
{
    struct set *set = (struct set *)*object;
    (void)task, (void)flags;
    if (set || !count)
        return set && count <= set->status.sem_nsems ? 0 : -EINVAL;
    set = allocate(sizeof *set + count * sizeof *set->members);
    set->object.permissions = &set->status.sem_perm;
    set->status.sem_nsems = count;
    set->status.sem_ctime = ipc_date();
    *object = &set->object;
    return 0;
}

static struct ipc_table sets = {.limit = MOST_SETS, .open = open_set};

long syscall_semget(struct task *task, const uint64_t *arg)
{
    return (unsigned)arg[1] > MOST_IN_SET ? -EINVAL : ipc_get(task, &sets, arg[0], (unsigned)arg[1], arg[2]);
}

static short *undo_amounts(struct set *set, struct rank *rank)
{
    struct undo **slot = &set->undos;
    while (*slot && (*slot)->rank != rank)
        slot = &(*slot)->next;
    if (!*slot)
        (*slot = allocate(sizeof **slot + set->status.sem_nsems * sizeof(short)))->rank = rank;
    return (*slot)->amounts;
}

static void apply(struct set *set, struct rank *rank, const struct sembuf *operation, int sign)
{
    set->members[operation->sem_num].value += sign * operation->sem_op;
    if (operation->sem_flg & SEM_UNDO)
        undo_amounts(set, rank)[operation->sem_num] -= sign * operation->sem_op;
}

static long obstacle(struct set *set, struct rank *rank, const struct sembuf *operation)
{
    int value = set->members[operation->sem_num].value + operation->sem_op;
    int undo = operation->sem_flg & SEM_UNDO ? undo_amounts(set, rank)[operation->sem_num] - operation->sem_op : 0;
    if (operation->sem_op ? value < 0 : value)
        return operation->sem_flg & IPC_NOWAIT ? -EAGAIN : MUST_WAIT;
    return value > HIGHEST_VALUE || undo != (short)undo ? -ERANGE : 0;
}

/* Does all of a request's operations, or none. */
static long attempt(struct set *set, struct semop *request)
{
    struct sembuf *next = request->operations, *end = next + request->count;
    long result = 0;
    while (next < end && !(result = obstacle(set, request->rank, next)))
        apply(set, request->rank, next++, 1);
    request->blocked_at = next;
    while (next-- > request->operations) {
        if (result)
            apply(set, request->rank, next, -1);
        else
            set->members[next->sem_num].pid = request->rank->pid;
    }
    if (!result)
        set->status.sem_otime = ipc_date();
    return result;
}

static bool alters(const struct semop *request)
{
    size_t zeros = 0;
    while (zeros < request->count && !request->operations[zeros].sem_op)
        zeros++;
    return zeros < request->count;
}

/* Completes the oldest waiting request that can go on. False if none can. */
static bool complete_one(struct set *set, bool altering)
{
    for (struct semop **slot = &set->waiting, *request; (request = *slot); slot = &request->next) {
        if (alters(request) == altering && (request->result = attempt(set, request)) != MUST_WAIT) {
            *slot = request->next;
            ipc_wake(request);
            return true;
        }
    }
    return false;
}

static void complete_waiting(struct set *set)
{
    while (complete_one(set, false) || complete_one(set, true))
        continue;
}

static long await(struct task *task, struct set *set, struct semop *request, int64_t deadline)
{
    struct semop **slot = &set->waiting;
    while (*slot)
        slot = &(*slot)->next;
    *slot = request;
    bool in_time = true;
    while (request->result == MUST_WAIT && in_time && !task_interrupted(task))
        in_time = ipc_sleep(task, request, deadline);
    if (request->result != MUST_WAIT) /* the set may be gone */
        return request->result;
    for (slot = &set->waiting; *slot != request;)
        slot = &(*slot)->next;
    *slot = request->next;
    return in_time ? -ERESTART_IF_UNHANDLED : -EAGAIN;
}

static long operate(struct task *task, struct set *set, struct semop *request, int64_t deadline)
{
    for (size_t i = 0; set && i < request->count; i++)
        if (request->operations[i].sem_num >= set->status.sem_nsems)
            return -EFBIG;
    long error = ipc_check_access(task->rank, (struct ipc_object *)set, alters(request) ? IPC_WRITE : IPC_READ);
    if (error)
        return error;
    if (!(request->result = attempt(set, request)))
        complete_waiting(set);
    return request->result == MUST_WAIT ? await(task, set, request, deadline) : request->result;
}

long syscall_semtimedop(struct task *task, const uint64_t *arg)
{
    struct sembuf operations[MOST_OPERATIONS];
    struct semop request = {.rank = task->rank, .operations = operations, .count = (unsigned)arg[2]};
    int64_t deadline;
    if (!request.count || request.count > MOST_OPERATIONS)
        return request.count ? -E2BIG : -EINVAL;
    long result = copy_in(task, operations, arg[1], request.count * sizeof *operations)
                      ?: clock_deadline(task, arg[3], CLOCK_MONOTONIC, false, &deadline);
    if (result)
        return result;
    pthread_mutex_lock(&ipc_lock);
    result = operate(task, (struct set *)ipc_find(&sets, arg[0]), &request, task_deadline(task, deadline));
    pthread_mutex_unlock(&ipc_lock);
    return result;
}

long syscall_semop(struct task *task, const uint64_t *arg)
{
    return syscall_semtimedop(task, (uint64_t[]){arg[0], arg[1], arg[2], 0});
}

void semaphores_undo(struct rank *rank)
{
    for (int index = 0; index < sets.end; index++) {
        struct set *set = (struct set *)ipc_at(&sets, index);
        struct undo **slot = set ? &set->undos : &(struct undo *){NULL}, *undo;
        while ((undo = *slot) && undo->rank != rank)
            slot = &undo->next;
        if (!undo)
            continue;
        for (size_t i = 0; i < set->status.sem_nsems; i++) {
            int value = set->members[i].value + undo->amounts[i];
            set->members[i].value = GREATER(LESSER(value, HIGHEST_VALUE), 0);
            set->members[i].pid = undo->amounts[i] ? rank->pid : set->members[i].pid;
        }
        *slot = undo->next;
        free(undo);
        complete_waiting(set);
    }
}

static long destroy(struct set *set)
{
    for (struct semop *request = set->waiting; request; request = request->next) {
        request->result = -EIDRM;
        ipc_wake(request);
    }
    for (struct undo *undo; (undo = set->undos); free(undo))
        set->undos = undo->next;
    ipc_remove(&sets, &set->object);
    free(set);
    return 0;
}

static long assign(struct rank *rank, struct set *set, size_t first, const unsigned short *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (values[i] > HIGHEST_VALUE)
            return -ERANGE;
    for (size_t i = 0; i < count; i++) {
        set->members[first + i].value = values[i];
        set->members[first + i].pid = rank->pid;
        for (struct undo *undo = set->undos; undo; undo = undo->next)
            undo->amounts[first + i] = 0;
    }
    set->status.sem_ctime = ipc_date();
    complete_waiting(set);
    return 0;
}

static long count_waiting(struct set *set, unsigned member, bool for_zero)
{
    long count = 0;
    for (struct semop *request = set->waiting; request; request = request->next)
        count += request->blocked_at->sem_num == member && !request->blocked_at->sem_op == for_zero;
    return count;
}

static long describe_limits(int command, struct buffer *out)
{
    int total = MOST_SETS * MOST_IN_SET;
    struct seminfo info = {.semmap = total, .semmni = MOST_SETS, .semmns = total, .semmnu = total,
                           .semmsl = MOST_IN_SET, .semopm = MOST_OPERATIONS, .semume = MOST_OPERATIONS,
                           .semusz = 20, .semvmx = HIGHEST_VALUE, .semaem = HIGHEST_VALUE};
    if (command == SEM_INFO) {
        info.semusz = sets.count;
        info.semaem = 0;
        for (int index = 0; index < sets.end; index++)
            info.semaem += sets.objects[index] ? ((struct set *)sets.objects[index])->status.sem_nsems : 0;
    }
    buffer_add(out, &info, sizeof info);
    return GREATER(sets.end - 1, 0);
}

static long control_member(struct rank *rank, struct set *set, unsigned member, int command, unsigned value)
{
    if (member >= set->status.sem_nsems)
        return -EINVAL;
    if (command == SETVAL)
        return assign(rank, set, member, &(unsigned short){LESSER(value, HIGHEST_VALUE + 1)}, 1);
    if (command == GETVAL || command == GETPID)
        return command == GETVAL ? set->members[member].value : set->members[member].pid;
    return count_waiting(set, member, command == GETZCNT);
}

static long control(struct rank *rank, const uint64_t *arg, struct buffer *data)
{
    int command = arg[2];
    if (command == IPC_INFO || command == SEM_INFO)
        return describe_limits(command, data);
    bool by_index = command == SEM_STAT || command == STAT_ANY;
    bool is_free = command == IPC_RMID || command == IPC_SET || command == STAT_ANY;
    struct ipc_object *object = (by_index ? ipc_at : ipc_find)(&sets, arg[0]);
    struct set *set = (struct set *)object;
    long error = ipc_check_access(rank, object, is_free ? 0 : command == SETVAL || command == SETALL ? IPC_WRITE : IPC_READ);
    if (error)
        return error;
    switch (command) {
    case IPC_STAT: case SEM_STAT: case STAT_ANY:
        buffer_add(data, &set->status, sizeof set->status);
        return by_index ? object->id : 0;
    case IPC_SET:
        set->status.sem_ctime = ipc_date();
        return ipc_set_permissions(object, (struct ipc_perm *)data->data);
    case IPC_RMID:
        return destroy(set);
    case GETALL:
        for (size_t i = 0; i < set->status.sem_nsems; i++)
            buffer_add(data, &(unsigned short){set->members[i].value}, sizeof(short));
        return 0;
    case SETALL:
        return assign(rank, set, 0, (unsigned short *)data->data, LESSER(data->size / 2, set->status.sem_nsems));
    case GETVAL: case GETPID: case GETNCNT: case GETZCNT: case SETVAL:
        return control_member(rank, set, arg[1], command, arg[3]);
    default:
        return -EINVAL;
    }
}

static size_t input_size(int id, int command)
{
    if (command != SETALL)
        return command == IPC_SET ? sizeof(struct semid_ds) : 0;
    pthread_mutex_lock(&ipc_lock);
    struct set *set = (struct set *)ipc_find(&sets, id);
    size_t size = set ? set->status.sem_nsems * sizeof(short) : 0;
    pthread_mutex_unlock(&ipc_lock);
    return size;
}

long syscall_semctl(struct task *task, const uint64_t *arg)
{
    return ipc_control(task, control, arg, arg[3], input_size(arg[0], arg[2]));
}

void semaphores_list(struct buffer *out)
{
    buffer_print(out, "       key      semid perms      nsems   uid   gid  cuid  cgid      otime      ctime\n");
    for (int index = 0; index < sets.end; index++) {
        struct set *set = (struct set *)sets.objects[index];
        if (!set)
            continue;
        const struct ipc_perm *owner = &set->status.sem_perm;
        buffer_print(out, "%10d %10d  %4o %10lu %5u %5u %5u %5u %10lu %10lu\n", owner->__key, set->object.id,
                     owner->mode, set->status.sem_nsems, owner->uid, owner->gid, owner->cuid, owner->cgid,
                     set->status.sem_otime, set->status.sem_ctime);
    }
}
