/* Signals that are read from a descriptor. */
#include "case.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>

CASE(blocked_signals_are_read_in_order)
{
    struct signalfd_siginfo got[4];
    sigset_t both = *only(SIGUSR1);
    sigaddset(&both, SIGRTMIN);
    sigprocmask(SIG_BLOCK, &both, NULL);
    int fd = signalfd(-1, only(SIGUSR1), SFD_NONBLOCK);
    struct pollfd ready = {fd, POLLIN | POLLOUT, 0};
    sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = 42});
    SHOW(poll(&ready, 1, 0)), TRY(read(fd, got, sizeof got));
    CHECK(signalfd(fd, &both, 0) == fd);
    kill(getpid(), SIGUSR1);
    SHOW(poll(&ready, 1, 0)), SHOW(ready.revents), TRY(read(fd, got, 127)), TRY(write(fd, got, 128));
    SHOW(read(fd, got, sizeof got));
    SHOW(got[0].ssi_signo), SHOW(got[0].ssi_code), CHECK(got[0].ssi_pid == (unsigned)getpid());
    SHOW(got[1].ssi_signo - SIGRTMIN), SHOW(got[1].ssi_code), SHOW(got[1].ssi_int);
    TRY(signalfd(1, &both, 0)), TRY(signalfd(999, &both, 0)), TRY(signalfd(-1, &both, 1));
    close(fd);
}

CASE(a_timers_signal_wakes_a_reader_and_epoll)
{
    struct signalfd_siginfo got;
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    sigprocmask(SIG_BLOCK, only(SIGALRM), NULL);
    int fd = signalfd(-1, only(SIGALRM), SFD_CLOEXEC), epoll = epoll_create1(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event);
    for (int round = 0; round < 3; round++) {
        ualarm(5000, 0);
        if (round)
            SHOW(epoll_wait(epoll, &event, 1, -1));
        SHOW(read(fd, &got, sizeof got)), SHOW(got.ssi_signo);
    }
    close(epoll), close(fd);
}
