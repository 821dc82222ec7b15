"""Evaluates each line of its input, and prints the value or the error's name.

Tests run it in a guest and on bare metal, and act on the same files from outside in between.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import random
import select
import signal
import socket
import struct
import sys

libc = ctypes.CDLL(None, use_errno=True)
RANGE = struct.Struct("hhqqi4x")


def attempt(call, *arguments):
    try:
        return call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def new(path, data=b"", mode=0o644):
    fd = os.open(path, os.O_CREAT | os.O_RDWR, mode)
    os.write(fd, data)
    return fd


def read(path):
    with open(path, "rb") as file:
        return file.read()


def brief(file):
    status = os.stat(file)
    return oct(status.st_mode), status.st_nlink, os.path.isfile(file) and status.st_size


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")
    return result


def exchange(one, other):
    checked(libc.renameat2(-100, one.encode(), -100, other.encode(), 2))


def punch(fd, start, size):
    checked(libc.fallocate(fd, 3, ctypes.c_long(start), ctypes.c_long(size)))


def lock(fd, command, kind, start=0, size=0):
    return RANGE.unpack(fcntl.fcntl(fd, command, RANGE.pack(kind, 0, start, size, 0)))[:4]


def in_child(call, *arguments):
    """Whether the call succeeds in another process."""
    if not (child := os.fork()):
        os._exit(isinstance(attempt(call, *arguments), str))
    return not os.waitpid(child, 0)[1]


def interrupted(call, *arguments):
    def give_up(*_):
        raise OSError(errno.EINTR, "")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    return call(*arguments)


def ready(fd):
    watcher = select.poll()
    watcher.register(fd)
    return [events for _, events in watcher.poll(0)]


def connect_to(address, timeout=None):
    client = socket.socket(socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX)
    client.settimeout(timeout)
    client.connect(address)
    return client


def shuffle(seed, count):
    """The results of random calls on a few names and descriptors."""
    chance, fds = random.Random(seed), [new("first")]
    pick, upto = chance.choice, chance.randrange

    def name():
        return "/".join(pick("abc") for _ in range(pick((1, 1, 2))))

    def open_one():
        extra = pick((0, os.O_CREAT, os.O_CREAT, os.O_CREAT | os.O_EXCL, os.O_TRUNC, os.O_APPEND))
        fds.append(os.open(name(), pick((os.O_RDONLY, os.O_WRONLY, os.O_RDWR)) | extra))
        if len(fds) > 6:
            os.close(fds.pop(upto(6)))

    def through_mapping(fd):
        if not (size := os.path.isfile(fd) and os.fstat(fd).st_size):
            return None
        with mmap.mmap(fd, size) as mapping:
            mapping[upto(size)] = upto(256)
            return sum(mapping[:])

    calls = [
        *[open_one] * 4,
        lambda: os.mkdir(name()),
        lambda: os.rmdir(name()),
        lambda: os.unlink(name()),
        lambda: os.rename(name(), name()),
        lambda: exchange(name(), name()),
        lambda: os.link(name(), name()),
        lambda: os.symlink(name(), name()),
        lambda: sorted(os.listdir(name())),
        lambda: brief(name()),
        lambda: brief(pick(fds)),
        lambda: sum(read(name())),
        lambda: os.truncate(name(), upto(9000)),
        lambda: os.ftruncate(pick(fds), upto(9000)),
        lambda: os.write(pick(fds), chance.randbytes(1 + upto(6000))),
        lambda: os.pwrite(pick(fds), chance.randbytes(1 + upto(6000)), upto(9000)),
        lambda: sum(os.pread(pick(fds), upto(9000), upto(9000))),
        lambda: through_mapping(pick([fd for fd in fds if not appends(fd)] or [new("first")])),
    ]
    return [(index := upto(len(calls)), attempt(calls[index])) for _ in range(count)]


def appends(fd):
    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND


if __name__ == "__main__":
    for line in sys.stdin:
        print(repr(attempt(eval, line, globals())), flush=True)
