/* Paths under /proc that concern one of the guest's processes. */
#pragma once

#include "fs/file.h"

struct proc_place {
    struct rank *rank; /* held */
    int tid;           /* 0 unless the path names a thread */
    const char *rest;  /* what follows, with its slash */
};

/* fs/proc.c. If the first is true, the task has the lock of the place's process instead of its own,
 * until the second. */
bool proc_enter(struct task *task, const char *path, struct proc_place *place);
void proc_leave(struct task *task, struct proc_place *place);

/* fs/proc_maps.c */
void maps_list(struct rank *rank, bool with_use, struct buffer *content);
void maps_sum(struct rank *rank, struct buffer *content);

/* fs/proc_process.c */
bool proc_describe(const struct proc_place *place, struct buffer *content);
