/* Uses the flag that its argument names, in a way that OSv does not serve. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

int main(int argc, char **argv)
{
    if (argc > 1 && !strcmp(argv[1], "EPOLLEXCLUSIVE"))
        return epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, eventfd(0, 0),
                         &(struct epoll_event){.events = EPOLLIN | EPOLLET | EPOLLEXCLUSIVE});
    int fd = memfd_create("sealed", MFD_ALLOW_SEALING);
    mmap(NULL, 1, PROT_WRITE, MAP_SHARED, fd, 0);
    return fcntl(fd, F_ADD_SEALS, 0x10 /* F_SEAL_FUTURE_WRITE */);
}
