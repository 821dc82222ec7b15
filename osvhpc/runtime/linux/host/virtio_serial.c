/* The guest's byte streams to the host, which are virtio-serial ports. */
#include <glob.h>
#include <poll.h>
#include <stdio.h>

#include "guest.h"

#define WAIT_MILLISECONDS 10000

int port_open(unsigned number)
{
    char pattern[32];
    snprintf(pattern, sizeof pattern, "/dev/vport*p%u", number);
    int fd = -1;
    for (int waited = 0; waited < WAIT_MILLISECONDS && fd < 0; waited++) { /* ports appear one by one */
        glob_t found;
        if (!glob(pattern, 0, NULL, &found))
            fd = open(found.gl_pathv[0], O_RDWR | O_CLOEXEC);
        globfree(&found);
        if (fd < 0 && errno == EBUSY)
            break;
        if (fd < 0)
            usleep(1000);
    }
    return fd;
}

bool port_await_host(int port)
{
    for (int waited = 0; waited < WAIT_MILLISECONDS; waited++) {
        struct pollfd state = {.fd = port};
        if (!poll(&state, 1, 0)) /* it shows a hang-up until the host connects */
            return true;
        usleep(1000);
    }
    return false;
}

bool write_all(int fd, const void *data, size_t size)
{
    for (ssize_t part; size && (part = write(fd, data, size)) > 0; size -= part)
        data = (const char *)data + part;
    return !size;
}
