/* A fuzz target gives an input to a parser, checks what must always hold, and describes the result. */
#pragma once

#include "runtime.h"

void parse(const char *data, size_t size, struct buffer *description);

/* untidy.c: for parsers that run once at boot, free nothing, and may end the guest. Calls BODY,
 * and frees what it left. If it dies, the message becomes the description. */
void run_untidy(void (*body)(const void *input, struct buffer *), const void *input, struct buffer *description);
