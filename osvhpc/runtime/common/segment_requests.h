/* What preload/segments.c, in a rank of a Linux guest, asks of the runtime's fs/node_shm.c. */
#pragma once

#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>

#define SEGMENT_SERVER ((struct sockaddr_un){AF_UNIX, "\0osvhpc-segments"})

/* With a file's descriptor, VALUE is the end of the mapping that is wanted. The answer is 0 if that
 * is no segment, a negative errno, or the segment's place in the device that comes with it.
 * With no descriptor, VALUE is the place of a segment that was unmapped, and there is no answer. */
struct segment_message {
    int64_t value;
    struct iovec part;
    struct msghdr header;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

/* Readies it to be sent, with FD unless that is negative, or with an FD of 0 to be received. */
static inline struct msghdr *segment_message(struct segment_message *message, int64_t value, int fd)
{
    struct cmsghdr *rights = (struct cmsghdr *)message->control;
    message->value = value;
    message->part = (struct iovec){&message->value, sizeof message->value};
    message->header = (struct msghdr){.msg_iov = &message->part, .msg_iovlen = 1, .msg_control = fd < 0 ? NULL : rights,
                                      .msg_controllen = fd < 0 ? 0 : CMSG_LEN(sizeof fd)};
    *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    __builtin_memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    return &message->header;
}

/* The one that was received, or -1. */
static inline int segment_descriptor(struct segment_message *message)
{
    int fd = -1;
    if (message->header.msg_controllen)
        __builtin_memcpy(&fd, CMSG_DATA((struct cmsghdr *)message->control), sizeof fd);
    return fd;
}
