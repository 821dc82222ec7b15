/* What a script runs on: Linux itself (on_linux.c), or the OSv runtime (on_runtime.c). */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdint.h>

void machine_start(void);
/* Makes a system call, and runs the handlers of the signals that its return delivers. */
long machine_call(long number, const uint64_t arg[6]);
/* Writes to memory as an instruction does, with a signal if that is not allowed. */
void machine_store(uint64_t address, uint64_t value);
/* Sends a signal from outside the process. Another thread calls this. */
void machine_signal(int number);
/* Goes on in another thread, which is made on first use. Only the runtime can do this. */
void machine_switch(int thread);
/* Gives the protection that a load and a store find at an address, and the VALUE that is there. */
int machine_probe(uint64_t address, uint64_t *value);
void machine_end(void);

/* script.c: a file in memory, the one signal handler, and the code that it returns to. */
extern int scratch;
void on_signal(int number, siginfo_t *info, void *context);
void return_from_signal(void);
