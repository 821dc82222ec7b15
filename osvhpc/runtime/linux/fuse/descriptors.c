/* The proxy's descriptors. They are all the state that it has, apart from the locks on them. */
#include "fuse/server.h"

#include <stdio.h>

/* The flags that still matter after an open. Opens that agree in them can share a descriptor. */
#define STATUS_FLAGS (O_ACCMODE | O_SYNC | O_NOATIME | UNSHARED)

static void proc_path(const struct descriptor *descriptor, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "/proc/self/fd/%d", descriptor->number);
}

long locate(struct node *node, struct location *location)
{
    pthread_mutex_lock(&nodes_lock);
    /* A folder's node stands for its name, which the host may have given to another folder. */
    location->descriptor = S_ISDIR(node->type) && node->parent ? NULL : node->descriptors;
    if (location->descriptor)
        location->descriptor->users++;
    pthread_mutex_unlock(&nodes_lock);
    if (!location->descriptor)
        return node_path(node, NULL, location->path);
    proc_path(location->descriptor, location->path);
    return 0;
}

/* ESTALE makes the kernel look the name up again, and so find the right file or the right error. */
long location_done(struct location *location, long result)
{
    if (location->descriptor)
        descriptor_release(location->descriptor);
    return result == -ENOENT ? -ESTALE : result;
}

long proxy_open(const char *path, int flags, mode_t mode, struct stat *status)
{
    struct host_call *call = CALL(SYS_openat, NUMBER(AT_FDCWD), TEXT(path), NUMBER(flags), NUMBER(mode));
    call->flags = CALL_OPENS;
    call->opened = status;
    long number = host_call(proxy, call);
    return number == -EMFILE ? -ENFILE : number; /* the limit is the guest's, not the process's */
}

void proxy_close(int number)
{
    host_tell(proxy, CALL(CALL_CLOSE, NUMBER(number)));
}

static struct descriptor *share(struct node *node, int flags)
{
    struct descriptor *each = flags & UNSHARED ? NULL : node->descriptors;
    while (each && each->flags != (flags & STATUS_FLAGS))
        each = each->next;
    if (each)
        each->users++;
    return each;
}

struct descriptor *descriptor_find(struct node *node, int flags)
{
    pthread_mutex_lock(&nodes_lock);
    struct descriptor *descriptor = share(node, flags);
    pthread_mutex_unlock(&nodes_lock);
    return descriptor;
}

/* Takes over NUMBER. Gives NULL if its status is given, and is that of some other file. */
struct descriptor *descriptor_add(struct node *node, int number, int flags, const struct stat *status)
{
    pthread_mutex_lock(&nodes_lock);
    bool matches = !status || node_adopt(node, status);
    struct descriptor *descriptor = matches ? share(node, flags) : NULL;
    bool is_needed = matches && !descriptor;
    if (is_needed) {
        *(descriptor = allocate(sizeof *descriptor)) = (struct descriptor){
            .next = node->descriptors, .node = node, .number = number, .flags = flags & STATUS_FLAGS,
            .users = 1, .writing = PTHREAD_MUTEX_INITIALIZER, .appends = flags & O_APPEND};
        node->descriptors = descriptor;
        node->references++;
    }
    pthread_mutex_unlock(&nodes_lock);
    if (!is_needed)
        proxy_close(number);
    return descriptor;
}

/* A new open file description of the same file, or NULL. */
struct descriptor *descriptor_reopen(struct descriptor *descriptor, int flags)
{
    char path[PATH_MAX];
    struct stat status;
    proc_path(descriptor, path);
    long number = proxy_open(path, flags, 0, &status);
    return number < 0 ? NULL : descriptor_add(descriptor->node, number, flags | UNSHARED, NULL);
}

void descriptor_release(struct descriptor *descriptor)
{
    pthread_mutex_lock(&nodes_lock);
    bool is_last = !--descriptor->users;
    struct descriptor **slot = &descriptor->node->descriptors;
    while (*slot != descriptor)
        slot = &(*slot)->next;
    if (is_last)
        *slot = descriptor->next;
    pthread_mutex_unlock(&nodes_lock);
    if (!is_last)
        return;
    proxy_close(descriptor->number);
    node_release(descriptor->node, 1);
    free(descriptor);
}
