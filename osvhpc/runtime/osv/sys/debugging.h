/* Where a process's signals and threads meet a debugger and core files. */
#pragma once

#include "sys/rank.h"
#include "wire.h"

/* sys/debug.c */
struct debug_thread debug_describe(struct task *task);
size_t auxiliary_size(const struct rank *rank);
bool debug_wants(struct rank *rank, int number);
bool debug_intercepts(struct task *task, const siginfo_t *info); /* if so, debug_pause must follow */
void debug_pause(struct task *task, bool after_call);

/* sys/core_dump.c */
void core_end_by_signal(struct task *task, const siginfo_t *info); /* which may ask for a core */
void core_note_thread(struct task *task);                          /* as it ends */
void core_write(struct task *supervisor);                          /* once all have ended */
