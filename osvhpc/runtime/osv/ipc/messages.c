/* System V message queues, which OSv lacks. */
#include <limits.h>
#include <sys/msg.h>

#include "ipc/ipc.h"
#include "mm/mm.h"

#define MOST_QUEUES 32000 /* Linux's defaults */
#define LARGEST_MESSAGE 8192
#define QUEUE_BYTES 16384
#define STAT_ANY 13 /* MSG_STAT_ANY, which older headers lack */

struct message {
    struct message *next;
    size_t size;
    long type; /* the text follows it, as in struct msgbuf */
    char text[];
};

struct queue {
    struct ipc_object object;
    struct msqid_ds status;
    struct message *messages;
};

static long open_queue(struct task *task, uint64_t size, int flags, struct ipc_object **object)
{
    (void)task, (void)size, (void)flags;
    if (*object)
        return 0;
    struct queue *queue = allocate(sizeof *queue);
    queue->object.permissions = &queue->status.msg_perm;
    queue->status.msg_qbytes = QUEUE_BYTES;
    queue->status.msg_ctime = ipc_date();
    *object = &queue->object;
    return 0;
}

static struct ipc_table queues = {.limit = MOST_QUEUES, .open = open_queue};

long syscall_msgget(struct task *task, const uint64_t *arg)
{
    return ipc_get(task, &queues, arg[0], 0, arg[1]);
}

typedef long queue_step(struct rank *, struct queue *, const uint64_t *arg, struct message **);

/* Tries STEP until it gives other than EAGAIN or ENOMSG, if the flags allow waiting. */
static long keep_trying(struct task *task, queue_step *step, const uint64_t *arg, int flags, struct message **message)
{
    long result = -EINVAL;
    pthread_mutex_lock(&ipc_lock);
    for (struct queue *queue; (queue = (struct queue *)ipc_find(&queues, arg[0])); result = -EIDRM) {
        result = step(task->rank, queue, arg, message);
        if (!result)
            ipc_wake(queue);
        if ((result != -EAGAIN && result != -ENOMSG) || flags & IPC_NOWAIT)
            break;
        result = -ERESTART_IF_UNHANDLED;
        if (task_interrupted(task))
            break;
        ipc_sleep(task, queue, NEVER);
    }
    pthread_mutex_unlock(&ipc_lock);
    return result;
}

static long append(struct rank *rank, struct queue *queue, const uint64_t *arg, struct message **message)
{
    struct msqid_ds *status = &queue->status;
    struct message **slot = &queue->messages;
    if (ipc_check_access(rank, &queue->object, IPC_WRITE))
        return -EACCES;
    if (status->__msg_cbytes + arg[2] > status->msg_qbytes || status->msg_qnum >= status->msg_qbytes)
        return -EAGAIN;
    while (*slot)
        slot = &(*slot)->next;
    *slot = *message;
    *message = NULL;
    status->__msg_cbytes += arg[2];
    status->msg_qnum++;
    status->msg_lspid = rank->pid;
    status->msg_stime = ipc_date();
    return 0;
}

long syscall_msgsnd(struct task *task, const uint64_t *arg)
{
    if (arg[2] > LARGEST_MESSAGE)
        return -EINVAL;
    struct message *message = allocate(sizeof *message + arg[2]);
    message->size = arg[2];
    long result = copy_in(task, &message->type, arg[1], sizeof(long) + arg[2])
                      ?: message->type < 1 ? -EINVAL : keep_trying(task, append, arg, arg[3], &message);
    free(message);
    return result;
}

/* A negative TYPE asks for the lowest type that is no higher than its absolute value. */
static struct message **choose(struct queue *queue, long type, int flags)
{
    struct message **best = NULL;
    for (struct message **slot = &queue->messages; *slot; slot = &(*slot)->next) {
        long found = (*slot)->type;
        if (flags & MSG_COPY ? !type-- : !type || (type > 0 && (found == type) != !!(flags & MSG_EXCEPT)))
            return slot;
        if (!(flags & MSG_COPY) && type < 0 && -found >= type && (!best || found < (*best)->type))
            best = slot;
    }
    return best;
}

static long take(struct rank *rank, struct queue *queue, const uint64_t *arg, struct message **message)
{
    if (ipc_check_access(rank, &queue->object, IPC_READ))
        return -EACCES;
    struct message **slot = choose(queue, arg[3], arg[4]);
    if (!slot)
        return -ENOMSG;
    size_t size = (*slot)->size;
    if (size > arg[2] && !(arg[4] & MSG_NOERROR))
        return -E2BIG;
    if (arg[4] & MSG_COPY) {
        *message = memcpy(allocate(sizeof **slot + size), *slot, sizeof **slot + size);
        return size > arg[2] ? -EINVAL : 0;
    }
    *message = *slot;
    *slot = (*slot)->next;
    queue->status.__msg_cbytes -= size;
    queue->status.msg_qnum--;
    queue->status.msg_lrpid = rank->pid;
    queue->status.msg_rtime = ipc_date();
    return 0;
}

long syscall_msgrcv(struct task *task, const uint64_t *arg)
{
    struct message *message = NULL;
    if (arg[2] > LONG_MAX || (arg[4] & MSG_COPY && (arg[4] & MSG_EXCEPT || !(arg[4] & IPC_NOWAIT))))
        return -EINVAL;
    long result = keep_trying(task, take, arg, arg[4], &message);
    if (!result) {
        size_t size = LESSER(message->size, arg[2]);
        result = copy_out(task, arg[1], &message->type, sizeof(long) + size) ?: (long)size;
    }
    free(message);
    return result;
}

static long describe_limits(int command, struct buffer *out)
{
    struct msginfo info = {.msgpool = MOST_QUEUES * (QUEUE_BYTES / 1024), .msgmap = QUEUE_BYTES,
                           .msgmax = LARGEST_MESSAGE, .msgmnb = QUEUE_BYTES, .msgmni = MOST_QUEUES,
                           .msgssz = 16, .msgtql = QUEUE_BYTES, .msgseg = USHRT_MAX};
    if (command == MSG_INFO) { /* three fields then give what is in use */
        info.msgpool = queues.count;
        info.msgmap = info.msgtql = 0;
        for (int index = 0; index < queues.end; index++) {
            struct queue *queue = (struct queue *)queues.objects[index];
            info.msgmap += queue ? queue->status.msg_qnum : 0;
            info.msgtql += queue ? queue->status.__msg_cbytes : 0;
        }
    }
    buffer_add(out, &info, sizeof info);
    return GREATER(queues.end - 1, 0);
}

static long change(struct rank *rank, struct queue *queue, const struct msqid_ds *wanted)
{
    if (wanted->msg_qbytes > QUEUE_BYTES && rank->uid)
        return -EPERM;
    if (ipc_set_permissions(&queue->object, &wanted->msg_perm))
        return -EINVAL;
    queue->status.msg_qbytes = wanted->msg_qbytes;
    queue->status.msg_ctime = ipc_date();
    ipc_wake(queue);
    return 0;
}

static long destroy(struct queue *queue)
{
    for (struct message *message; (message = queue->messages); free(message))
        queue->messages = message->next;
    ipc_wake(queue);
    ipc_remove(&queues, &queue->object);
    free(queue);
    return 0;
}

static long control(struct rank *rank, const uint64_t *arg, struct buffer *data)
{
    int command = arg[1];
    if (command == IPC_INFO || command == MSG_INFO)
        return describe_limits(command, data);
    bool by_index = command == MSG_STAT || command == STAT_ANY;
    struct ipc_object *object = (by_index ? ipc_at : ipc_find)(&queues, arg[0]);
    struct queue *queue = (struct queue *)object;
    long error = ipc_check_access(rank, object, command == IPC_STAT || command == MSG_STAT ? IPC_READ : 0);
    if (error)
        return error;
    switch (command) {
    case IPC_STAT: case MSG_STAT: case STAT_ANY:
        buffer_add(data, &queue->status, sizeof queue->status);
        return by_index ? object->id : 0;
    case IPC_SET:
        return change(rank, queue, (struct msqid_ds *)data->data);
    case IPC_RMID:
        return destroy(queue);
    default:
        return -EINVAL;
    }
}

long syscall_msgctl(struct task *task, const uint64_t *arg)
{
    return ipc_control(task, control, arg, arg[2], (int)arg[1] == IPC_SET ? sizeof(struct msqid_ds) : 0);
}

void messages_list(struct buffer *out)
{
    buffer_print(out, "       key      msqid perms      cbytes       qnum lspid lrpid   uid   gid  cuid  cgid"
                      "      stime      rtime      ctime\n");
    for (int index = 0; index < queues.end; index++) {
        struct queue *queue = (struct queue *)queues.objects[index];
        if (!queue)
            continue;
        const struct msqid_ds *status = &queue->status;
        const struct ipc_perm *owner = &status->msg_perm;
        buffer_print(out, "%10d %10d  %4o  %10lu %10lu %5u %5u %5u %5u %5u %5u %10lu %10lu %10lu\n", owner->__key,
                     queue->object.id, owner->mode, status->__msg_cbytes, status->msg_qnum, status->msg_lspid,
                     status->msg_lrpid, owner->uid, owner->gid, owner->cuid, owner->cgid, status->msg_stime,
                     status->msg_rtime, status->msg_ctime);
    }
}
