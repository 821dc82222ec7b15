/* What each kind of guest gives a debugger. abi/debug.py describes the operations. */
#pragma once

#include <signal.h>

#include "routes.h"

/* Both give a negative errno on failure. DATA has the command's size, unless it is DEBUG_READ. */
long debug_list(struct rank_record *record, struct buffer *output);
long debug_perform(const struct debug_command *command, const void *data, struct buffer *output);

/* A thread that is being debugged stops for these. It takes all others as it always does. */
static inline bool debug_stops_for(int number)
{
    return number == SIGTRAP || number == SIGSEGV || number == SIGBUS || number == SIGILL || number == SIGFPE ||
           number == SIGABRT;
}
