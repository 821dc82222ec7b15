/* System V and POSIX IPC. The objects are the guest's own, as a container's are: they are saved with
 * it, and end with it. */
#pragma once

#include <sys/ipc.h>

#include "sys/rank.h"

#define IPC_READ 4
#define IPC_WRITE 2

/* Guards every object. It comes after a rank's lock, so copy a rank's memory before or after. */
extern pthread_mutex_t ipc_lock;

/* Each System V object starts with this. */
struct ipc_object {
    int id;
    struct ipc_perm *permissions; /* in its status */
};

struct ipc_table {
    int limit;
    /* Gives a new object in *MADE, or checks SIZE against the existing object that is there. */
    long (*open)(struct task *task, uint64_t size, int flags, struct ipc_object **made);
    struct ipc_object **objects;
    int count, end; /* no object has an index from END on */
    unsigned short sequence;
};

/* ipc/objects.c. All but ipc_get, ipc_control and ipc_leave expect ipc_lock. */
long ipc_get(struct task *task, struct ipc_table *table, key_t key, uint64_t size, int flags);
/* Runs a ctl command under ipc_lock. DATA has the INPUT_SIZE bytes at ADDRESS or, if there are none,
 * takes what is to be stored there. */
typedef long ipc_command(struct rank *rank, const uint64_t *arg, struct buffer *data);
long ipc_control(struct task *task, ipc_command *command, const uint64_t *arg, uint64_t address, size_t input_size);
struct ipc_object *ipc_find(struct ipc_table *table, int id);
struct ipc_object *ipc_at(struct ipc_table *table, int index);
void ipc_remove(struct ipc_table *table, struct ipc_object *object);
/* A NULL object gives EINVAL. */
long ipc_check_access(struct rank *rank, const struct ipc_object *object, int access);
long ipc_set_permissions(struct ipc_object *object, const struct ipc_perm *wanted);
time_t ipc_date(void);
/* Sleeps, without ipc_lock, until SUBJECT is woken. False if the deadline has passed. */
bool ipc_sleep(struct task *task, const void *subject, int64_t deadline);
void ipc_wake(const void *subject);
/* A process has ended. */
void ipc_leave(struct rank *rank);

/* ipc/semaphores.c, ipc/messages.c, ipc/shm.c, ipc/mqueue.c */
void semaphores_undo(struct rank *rank);
void semaphores_list(struct buffer *out); /* as /proc/sysvipc does */
void messages_list(struct buffer *out);
void segments_list(struct buffer *out);
void mqueue_leave(struct rank *rank);
