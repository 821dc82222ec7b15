"""The OSv runtime's descriptor table, eventfd, poll and epoll, with Linux as the oracle."""

import random
from errno import EAGAIN, EBADF, EEXIST, EFAULT, EINVAL, ELOOP, ENOENT, EPERM
from fcntl import F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_SETFL
from os import EFD_SEMAPHORE, O_CLOEXEC, O_NONBLOCK
from select import EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT, POLLIN, POLLOUT
from signal import SIGPIPE
from termios import FIOCLEX, FIONCLEX

import pytest

from tests.runtime.scripts import ARENA, BAD_ADDRESS, PAGE, call, pages, run, store

ADD, DELETE, MODIFY = 1, 2, 3
RANGE_ON_EXEC = 4
FULL = 2**64 - 2
IGNORE_SIGPIPE = call("rt_sigaction", SIGPIPE, [1, 0, 0, 0], 0, 8)


def control(epoll, operation, fd, events=EPOLLIN):
    return call("epoll_ctl", epoll, operation, fd, [events | fd << 32, 0])


def wait(epoll, most=32, milliseconds=0):
    return call("epoll_wait", epoll, [0] * 48, most, milliseconds)


def poll(fds, milliseconds=0):
    return call("poll", [fd | (POLLIN | POLLOUT) << 32 for fd in fds], len(fds), milliseconds)


def random_step(rng):
    """Descriptors 3 and 4 stay the two epolls. Nothing blocks."""
    fd, other, epoll = rng.randint(5, 13), rng.randint(5, 13), rng.choice([3, 4])
    on_exec = rng.choice([0, O_CLOEXEC])
    events = rng.choice([EPOLLIN, EPOLLOUT, EPOLLIN | EPOLLOUT]) | rng.choice([0, 0, EPOLLONESHOT])
    steps = {
        call(
            "eventfd2", rng.randrange(3), O_NONBLOCK | on_exec | rng.choice([0, EFD_SEMAPHORE])
        ): 2,
        call("pipe2", [0], O_NONBLOCK | on_exec): 1,
        call("close", fd): 4,
        call("close_range", max(fd, 9), 40, rng.choice([0, RANGE_ON_EXEC])): 2,
        call("dup", fd): 1,
        call("dup2", fd, other): 1,
        call("dup3", fd, other, on_exec): 1,
        call("fcntl", fd, rng.choice([F_DUPFD, F_DUPFD_CLOEXEC]), other): 1,
        call("fcntl", fd, F_SETFD, rng.randrange(2)): 1,
        call("ioctl", fd, rng.choice([FIOCLEX, FIONCLEX])): 1,
        call("fcntl", fd, F_GETFD): 5,
        call("read", fd, [0], 8): 4,
        call("write", fd, [rng.choice([0, 1, 2, FULL - 1, FULL, FULL + 1])], 8): 4,
        control(epoll, ADD, fd, events): 4,
        control(epoll, rng.choice([MODIFY, DELETE]), fd, events): 3,
        control(3, rng.choice([ADD, DELETE]), 4): 1,
        wait(epoll): 4,
        poll(range(3, 15)): 2,
    }
    return rng.choices(list(steps), list(steps.values()))[0]


@pytest.mark.parametrize("seed", range(20))
def test_random_calls_give_the_same_results(as_on_linux, seed):
    rng = random.Random(seed)
    script = [IGNORE_SIGPIPE, call("epoll_create1", 0), call("epoll_create", 1)]
    script += [random_step(rng) for _ in range(600)]
    assert len(as_on_linux(script)) == len(script)


def test_the_table_grows_and_gives_the_lowest_free_number(as_on_linux):
    script = [call("eventfd2", 0, 0), call("dup2", 3, 700), *[call("dup", 3)] * 200]
    script += [call("close", 70), call("dup", 700), call("fcntl", 3, F_DUPFD, 700)]
    assert as_on_linux(script)[-4:] == ["203", "0", "70", "701"]


def test_copies_share_their_flags_but_not_close_on_exec(as_on_linux):
    script = [call("eventfd2", 0, O_CLOEXEC), call("dup", 3), call("fcntl", 4, F_SETFL, O_NONBLOCK)]
    script += [call("read", 3, [0], 8), call("fcntl", 3, F_GETFD), call("fcntl", 4, F_GETFD)]
    assert as_on_linux(script)[-3:] == [f"{-EAGAIN} [0]", "1", "0"]


def test_an_interest_lasts_until_the_last_copy_is_closed(as_on_linux):
    script = [call("epoll_create1", 0), call("eventfd2", 1, 0), control(3, ADD, 4), call("dup", 4)]
    lines = as_on_linux([*script, call("close", 4), wait(3), call("close", 5), wait(3)])
    assert lines[-3:] == [f"[(4, {EPOLLIN})]", "0", "[]"]


@pytest.mark.parametrize("source", ["eventfd", "pipe"])
def test_an_edge_is_reported_once(as_on_linux, source):
    make, writer = (call("pipe2", [0], 0), 5) if source == "pipe" else (call("eventfd2", 0, 0), 4)
    edge = [call("write", writer, [1], 8), wait(3), wait(3), call("read", 4, [0], 8)]
    script = [call("epoll_create1", 0), make, control(3, ADD, 4, EPOLLIN | EPOLLET), *edge, *edge]
    assert as_on_linux(script)[3:] == ["8 [1]", f"[(4, {EPOLLIN})]", "[]", "8 [1]"] * 2


def test_events_that_do_not_fit_come_next(on_runtime):
    script = [call("epoll_create1", 0)]
    for fd in range(4, 10):
        script += [call("eventfd2", 1, 0), control(3, ADD, fd)]
    seen = "".join(run(on_runtime, [*script, *[wait(3, most=2)] * 3])[-3:])
    assert all(f"({fd}, " in seen for fd in range(4, 10))


def test_waiting_ends_at_its_timeout(as_on_linux):
    script = [call("epoll_create1", 0), wait(3, milliseconds=2), poll([3], milliseconds=2)]
    assert as_on_linux(script)[1] == "[]"


def test_select_reports_each_set(as_on_linux):
    both = 1 << 3 | 1 << 4
    script = [call("eventfd2", 0, 0), call("eventfd2", 1, 0)]
    script += [call("select", 5, [both], [both], [both], [0, 0])]
    script += [call("select", 6, [1 << 5], 0, 0, [0, 0])]
    assert as_on_linux(script)[2:] == [f"3 [16] [{both}] [0] [0,0]", f"{-EBADF} [32] [0,0]"]


def test_a_transfer_larger_than_one_wire_record_arrives_whole(as_on_linux):
    size, copy = 200 * PAGE, ARENA + 200 * PAGE
    script = [call("memfd_create", [0], 0), call("mmap", ARENA, 2 * size, 3, 0x32, -1, 0)]
    script += [store(ARENA + page * PAGE, page) for page in range(200)]
    script += [call("write", 3, ARENA, size), call("pread64", 3, copy, size, 0), pages(copy, 200)]
    assert as_on_linux(script)[-1].split() == [f"w{page}" for page in range(200)]


# Descriptors 3 to 5 are epolls, each in the one before. 6 is an eventfd in 5, and 7 is a file.
ERRORS = {
    "close twice": (call("close", 8), EBADF),
    "negative": (call("dup", -1), EBADF),
    "dup2 of nothing to itself": (call("dup2", 8, 8), EBADF),
    "dup2 too high": (call("dup2", 6, 2**31 - 1), EBADF),
    "dup3 to itself": (call("dup3", 6, 6, 0), EINVAL),
    "short read": (call("read", 6, [0], 7), EINVAL),
    "bad buffer": (call("write", 6, BAD_ADDRESS, 8), EFAULT),
    "read an epoll": (call("read", 3, [0], 8), EINVAL),
    "no epoll": (control(6, ADD, 3), EINVAL),
    "in itself": (control(3, ADD, 3), EINVAL),
    "added twice": (control(5, ADD, 6), EEXIST),
    "never added": (control(3, MODIFY, 6), ENOENT),
    "a plain file": (control(3, ADD, 7), EPERM),
    "no room for events": (wait(3, most=0), EINVAL),
    "in each other": (control(4, ADD, 3), ELOOP),
    "in a ring": (control(5, ADD, 3), ELOOP),
    "operation": (control(5, 9, 6), EINVAL),
    "dup3's flags": (call("dup3", 6, 8, 1), EINVAL),
    "F_DUPFD too high": (call("fcntl", 6, F_DUPFD, 2**31 - 1), EINVAL),
    "range backwards": (call("close_range", 7, 3, 0), EINVAL),
    "range's flags": (call("close_range", 3, 7, 0x100), EINVAL),
    "eventfd's flags": (call("eventfd2", 0, 2), EINVAL),
    "epoll's flags": (call("epoll_create1", 1), EINVAL),
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_bad_call_fails_and_changes_nothing(as_on_linux, name):
    step, error = ERRORS[name]
    script = [*[call("epoll_create1", 0)] * 3, call("eventfd2", 0, 0), call("memfd_create", [0], 0)]
    script += [control(3, ADD, 4), control(4, ADD, 5), control(5, ADD, 6)]
    before, result, after = as_on_linux([*script, poll(range(3, 9)), step, poll(range(3, 9))])[-3:]
    assert (result.split()[0], after) == (str(-error), before)
