/* poll shows what a descriptor is ready for, but not that more has arrived while it was ready. A
 * rank's edge-triggered epoll must know that, so the host's own epoll tells it. */
#include "edges.h"

#include <sys/epoll.h>

#include "proxy.h"

static int epoll = -1;

void edges_add(int fd, short events)
{
    struct epoll_event event = {(uint16_t)(events & ~READY_EDGE) | EPOLLET, {.fd = fd}};
    if (epoll < 0)
        epoll = descriptor_set_aside(epoll_create1(0));
    /* A device that epoll refuses is always ready, and an O_PATH descriptor never. Neither has edges. */
    if (epoll < 0 || (epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) && errno != EPERM && errno != EBADF &&
                      (errno != EEXIST || epoll_ctl(epoll, EPOLL_CTL_MOD, fd, &event))))
        proxy_fail("raise `ulimit -n`, or fs.epoll.max_user_watches", "the proxy cannot use epoll: %s", strerror(errno));
}

void edges_remove(int fd)
{
    epoll_ctl(epoll, EPOLL_CTL_DEL, fd, NULL);
}

void edges_forget(void)
{
    close(epoll);
    epoll = -1;
}

int edges_take(void)
{
    struct epoll_event event;
    return epoll >= 0 && epoll_wait(epoll, &event, 1, 0) > 0 ? event.data.fd : -1;
}

int edges_descriptor(void)
{
    return epoll;
}
