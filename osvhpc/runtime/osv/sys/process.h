/* The tree of a guest's processes, with their groups and sessions. It is wholly the guest's, so it
 * is saved with the guest. The host forks a proxy for each only to give it its descriptors. */
#pragma once

#include "sys/rank.h"

/* sys/pids.c. The lock guards the list, and the fields of struct rank that say so. */
extern pthread_mutex_t process_lock;
extern struct rank *processes; /* newest first, until each has been waited for */
struct rank *process_with_pid(int pid); /* under the lock */
void process_remove(struct rank *rank); /* likewise */
void process_add(struct rank *rank, struct rank *parent); /* a child gets its pid here */
/* Gives a list that ends with NULL, and holds each. */
struct rank **processes_where(bool (*matches)(const struct rank *, const void *), const void *argument);
void processes_put(struct rank **list);
int pid_unused(void); /* for a thread */
bool pid_was_reaped(int pid); /* so lately that the host may still have its proxy */
int pid_on_host(int pid);        /* another's pid stays as it is */
int pid_from_host(int host_pid); /* 0 for another's */

/* sys/wait.c. Each expects the process's own lock. */
void process_report(struct rank *rank, int status); /* to its parent, that it stopped or went on */
void process_end(struct rank *rank);                /* it gives up the lock */

/* sys/groups.c */
void process_ask_for_group(struct task *task); /* of a process that a launcher started */

/* sys/pidfd.c: the process that a descriptor refers to, or NULL. It is good until the call returns. */
struct rank *pidfd_process(struct task *task, int fd);
long pidfd_add(struct task *task, struct rank *process, int flags);

/* sys/kill.c */
long process_signal(struct task *sender, struct rank *target, int tid, const siginfo_t *info);

/* sys/fork.c */
char **list_duplicate(char **list);
long process_fork(struct task *task, const uint64_t *clone_arguments);
long vfork_serve(struct task *task, uint64_t number, const uint64_t *arg); /* a call before its execve */
void vfork_end(struct rank *child); /* it no longer uses its parent's memory */
