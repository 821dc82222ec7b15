/* net/ancillary.c. MESSAGE is a copy of the process's, and SIZE is at most WIRE_MAX_DATA. */
#pragma once

#include <sys/socket.h>

#include "fs/local/local.h"

long ancillary_send(struct task *task, struct file *socket, const struct msghdr *message, char *data, size_t size,
                    int flags, int call_flags);
long ancillary_receive(struct task *task, struct file *socket, struct msghdr *message, size_t size, int flags,
                       int call_flags);
