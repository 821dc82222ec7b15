/* What System V's semaphores, messages and segments share: keys, ids, permissions and waiting. */
#include "ipc/ipc.h"

#include "mm/mm.h"

#define INDEX_BITS 15 /* the rest of an id is a sequence number, so that a stale id finds nothing */
#define SPREAD 4099

struct sleeper {
    struct sleeper *next;
    struct task *task;
    const void *subject;
};

pthread_mutex_t ipc_lock = PTHREAD_MUTEX_INITIALIZER;
static struct sleeper *sleepers;

struct ipc_object *ipc_at(struct ipc_table *table, int index)
{
    index &= (1 << INDEX_BITS) - 1;
    return index < table->end ? table->objects[index] : NULL;
}

struct ipc_object *ipc_find(struct ipc_table *table, int id)
{
    struct ipc_object *object = ipc_at(table, id);
    return object && object->id == id ? object : NULL;
}

static struct ipc_object *find_key(struct ipc_table *table, key_t key)
{
    for (int index = 0; key != IPC_PRIVATE && index < table->end; index++)
        if (table->objects[index] && table->objects[index]->permissions->__key == key)
            return table->objects[index];
    return NULL;
}

static void add(struct rank *rank, struct ipc_table *table, struct ipc_object *object, key_t key, int mode)
{
    int index = table->count++ == table->end ? table->end++ : 0;
    if (!table->objects) {
        table->objects = allocate(table->limit * sizeof *table->objects);
        table->sequence = rank->pid * SPREAD; /* so that an id from another guest finds nothing either */
    }
    while (table->objects[index])
        index++;
    table->objects[index] = object;
    object->id = table->sequence << INDEX_BITS | index;
    *object->permissions = (struct ipc_perm){.__key = key, .uid = rank->uid, .gid = rank->gid, .cuid = rank->uid,
                                             .cgid = rank->gid, .mode = mode, .__seq = table->sequence};
}

void ipc_remove(struct ipc_table *table, struct ipc_object *object)
{
    table->objects[object->id & ((1 << INDEX_BITS) - 1)] = NULL;
    table->count--;
    table->sequence++;
    while (table->end && !table->objects[table->end - 1])
        table->end--;
}

long ipc_get(struct task *task, struct ipc_table *table, key_t key, uint64_t size, int flags)
{
    long result;
    pthread_mutex_lock(&ipc_lock);
    struct ipc_object *object = find_key(table, key);
    if (object && flags & IPC_CREAT && flags & IPC_EXCL)
        result = -EEXIST;
    else if (object)
        result = table->open(task, size, flags, &object)
                     ?: ipc_check_access(task->rank, object, (flags >> 6 | flags >> 3 | flags) & 7);
    else if (key != IPC_PRIVATE && !(flags & IPC_CREAT))
        result = -ENOENT;
    else if (table->count == table->limit)
        result = -ENOSPC;
    else if (!(result = table->open(task, size, flags, &object)))
        add(task->rank, table, object, key, flags & 0777);
    result = result ?: object->id;
    pthread_mutex_unlock(&ipc_lock);
    return result;
}

long ipc_control(struct task *task, ipc_command *command, const uint64_t *arg, uint64_t address, size_t input_size)
{
    struct buffer data = {input_size ? allocate(input_size) : NULL, input_size, input_size};
    long result = (int)arg[0] < 0 ? -EINVAL : copy_in(task, data.data, address, input_size);
    if (!result) {
        pthread_mutex_lock(&ipc_lock);
        result = command(task->rank, arg, &data);
        pthread_mutex_unlock(&ipc_lock);
    }
    if (result >= 0 && !input_size)
        result = copy_out(task, address, data.data, data.size) ?: result;
    buffer_free(&data);
    return result;
}

/* A guest has one user, who therefore made every object and has the owner's rights to it. */
long ipc_check_access(struct rank *rank, const struct ipc_object *object, int access)
{
    if (!object)
        return -EINVAL;
    return rank->uid && access & ~(object->permissions->mode >> 6) ? -EACCES : 0;
}

long ipc_set_permissions(struct ipc_object *object, const struct ipc_perm *wanted)
{
    if (wanted->uid == (uid_t)-1 || wanted->gid == (gid_t)-1)
        return -EINVAL;
    object->permissions->uid = wanted->uid;
    object->permissions->gid = wanted->gid;
    object->permissions->mode = (object->permissions->mode & ~0777) | (wanted->mode & 0777);
    return 0;
}

time_t ipc_date(void)
{
    return (clock_now() + clock_date_offset) / BILLION;
}

bool ipc_sleep(struct task *task, const void *subject, int64_t deadline)
{
    struct sleeper sleeper = {NULL, task, subject}, **slot = &sleepers;
    while (*slot)
        slot = &(*slot)->next;
    *slot = &sleeper;
    pthread_mutex_unlock(&ipc_lock);
    bool in_time = task_sleep(task, deadline);
    pthread_mutex_lock(&ipc_lock);
    for (slot = &sleepers; *slot != &sleeper;)
        slot = &(*slot)->next;
    *slot = sleeper.next;
    return in_time;
}

void ipc_wake(const void *subject)
{
    for (struct sleeper *sleeper = sleepers; sleeper; sleeper = sleeper->next)
        if (sleeper->subject == subject)
            task_wake(sleeper->task);
}

void ipc_leave(struct rank *rank)
{
    pthread_mutex_lock(&ipc_lock);
    semaphores_undo(rank);
    mqueue_leave(rank);
    pthread_mutex_unlock(&ipc_lock);
}
