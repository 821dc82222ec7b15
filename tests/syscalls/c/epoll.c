/* When an edge-triggered epoll reports a descriptor, and the rules of EPOLLEXCLUSIVE. */
#include "case.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

static int control(int epoll, int operation, int fd, unsigned events)
{
    return epoll_ctl(epoll, operation, fd, &(struct epoll_event){.events = events});
}

static unsigned reported(int epoll, int milliseconds)
{
    struct epoll_event event = {0};
    epoll_wait(epoll, &event, 1, milliseconds);
    return event.events;
}

CASE(each_arrival_is_an_edge_and_a_read_is_none)
{
    for (int is_socket = 0; is_socket < 2; is_socket++) {
        int ends[2], epoll = epoll_create1(0);
        char byte;
        TRY(is_socket ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends));
        TRY(control(epoll, EPOLL_CTL_ADD, ends[0], EPOLLIN | EPOLLET));
        SHOW(write(ends[1], "ab", 2)), SHOW(reported(epoll, 0)), SHOW(reported(epoll, 0));
        SHOW(read(ends[0], &byte, 1)), SHOW(reported(epoll, 0));
        if (!fork()) /* it was readable already */
            _exit(write(ends[1], "c", 1));
        SHOW(reported(epoll, -1)), wait(NULL), SHOW(reported(epoll, 0));
        close(ends[1]), SHOW(reported(epoll, -1));
        close(ends[0]), close(epoll);
    }
}

CASE(a_counter_has_an_edge_for_each_write)
{
    int epoll = epoll_create1(0), counter = eventfd(0, EFD_SEMAPHORE);
    TRY(control(epoll, EPOLL_CTL_ADD, counter, EPOLLIN | EPOLLET));
    eventfd_write(counter, 2), SHOW(reported(epoll, 0));
    eventfd_read(counter, &(eventfd_t){0}), SHOW(reported(epoll, 0));
    eventfd_write(counter, 1), SHOW(reported(epoll, 0));
    close(counter), close(epoll);
}

CASE(an_inner_epoll_has_an_edge_after_it_was_emptied)
{
    int outer = epoll_create1(0), inner = epoll_create1(0), counter = eventfd(0, 0);
    control(inner, EPOLL_CTL_ADD, counter, EPOLLIN | EPOLLET), control(outer, EPOLL_CTL_ADD, inner, EPOLLIN | EPOLLET);
    for (int turn = 0; turn < 2; turn++)
        eventfd_write(counter, 1), SHOW(reported(outer, 0)), SHOW(reported(inner, 0)), SHOW(reported(outer, 0));
    close(counter), close(inner), close(outer);
}

CASE(an_exclusive_interest_is_plain_and_cannot_be_changed)
{
    int epoll = epoll_create1(0), other = epoll_create1(0), counter = eventfd(1, 0);
    TRY(control(epoll, EPOLL_CTL_ADD, counter, EPOLLIN | EPOLLEXCLUSIVE | EPOLLONESHOT));
    TRY(control(epoll, EPOLL_CTL_ADD, other, EPOLLIN | EPOLLEXCLUSIVE));
    TRY(control(epoll, EPOLL_CTL_ADD, counter, EPOLLIN | EPOLLEXCLUSIVE)), SHOW(reported(epoll, 0));
    TRY(control(epoll, EPOLL_CTL_MOD, counter, EPOLLIN));
    close(counter), close(other), close(epoll);
}
