/* sendmsg and recvmsg with ancillary data, as they travel between a guest and its proxy:
 *
 *     descriptor, data, its size, flags, struct message_head, ancillary data */
#pragma once

#include <errno.h>
#include <sys/socket.h>

#include "util.h"

struct message_head {
    uint32_t address_size, control_size, flags, unused;
    struct sockaddr_storage address;
};

/* The descriptors in an item of ancillary data that has been found to lie within its buffer. */
static inline size_t rights_count(const struct cmsghdr *item)
{
    bool has_rights = item->cmsg_level == SOL_SOCKET && item->cmsg_type == SCM_RIGHTS;
    return has_rights ? (item->cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
}

/* Calls VISIT for each descriptor, until that gives an error. Malformed data gives EINVAL. */
static inline long each_right(char *control, size_t size, long (*visit)(int *fd, void *state), void *state)
{
    long error = 0;
    for (size_t at = 0; !error && at + sizeof(struct cmsghdr) <= size;) {
        struct cmsghdr *item = (struct cmsghdr *)(control + at);
        if (item->cmsg_len < sizeof *item || item->cmsg_len > size - at)
            return -EINVAL;
        for (size_t i = 0; !error && i < rights_count(item); i++)
            error = visit((int *)CMSG_DATA(item) + i, state);
        at += CMSG_ALIGN(item->cmsg_len);
    }
    return error;
}
