/* What the runtime needs of OSv's descriptors, and OSv's libc does not offer. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define NFS_MAGIC 0x6969 /* what statfs gives for a mount of compat/nfs/ */

/* Gives the kernel's object for a socket, which stays valid until socket_release. */
void *socket_hold(int fd);
/* As poll with no timeout, but it allocates nothing, so a rank may call it in a tight loop. */
short socket_poll(void *socket, short events);
/* Call it just before the descriptor is closed. */
void socket_release(void *socket, int fd, bool listens);

/* As getdents64. */
long folder_read(int fd, void *entries, size_t size);
