"""Describes open files so that they can be opened again. Nothing about them is disturbed."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import select
import socket
import stat
import struct
import termios
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from osvhpc.core.errors import OsvhpcError
from osvhpc.job.protocol.snapshot import NotYetError
from osvhpc.job.state import saved_ranks as saved
from osvhpc.job.state.saved_ranks import Identity, Lock, Target

libc = ctypes.CDLL(None, use_errno=True)
F_SET_SEALS, F_GET_SEALS = 1033, 1034
F_SET_PIPE_SIZE, F_GET_PIPE_SIZE = 1031, 1032
_GONE = " (deleted)"
_RECONNECTING = ("/sss/", "/nscd/", "/dev/log")
"""Parts of the addresses of the node's services whose clients connect again by themselves."""
_OUTSIDE = "a later job could not take that connection over"


def info(pid: int | str, fd: int) -> Iterator[tuple[str, str]]:
    for line in Path(f"/proc/{pid}/fdinfo/{fd}").read_text(errors="replace").splitlines():
        name, _, value = line.partition(":")
        yield name, value.strip()


def locks(pid: int, fd: int) -> list[Lock]:
    found = []
    for words in (value.split() for name, value in info(pid, fd) if name == "lock"):
        kind, start, end = words[1], int(words[-2]), words[-1]
        if kind not in ("POSIX", "OFDLCK", "FLOCK"):
            raise OsvhpcError("it holds a lease on a file", "a later job could not take that over")
        size = 0 if end == "EOF" else int(end) + 1 - start
        found.append(Lock(kind, words[3] == "WRITE", start, size))  # type: ignore[arg-type]
    return found


def is_same_description(one: int, other: int) -> bool:
    """The signal for asynchronous input belongs to the description, and serves as a mark."""
    try:
        before = fcntl.fcntl(one, fcntl.F_GETSIG)
    except OSError:  # O_PATH, which has no state to share
        return False
    if fcntl.fcntl(other, fcntl.F_GETSIG) != before:
        return False
    fcntl.fcntl(one, fcntl.F_SETSIG, int(not before))
    is_marked = fcntl.fcntl(other, fcntl.F_GETSIG) != before
    fcntl.fcntl(one, fcntl.F_SETSIG, before)
    return is_marked


def queued(fd: int, request: int = termios.FIONREAD) -> int:
    return int(struct.unpack("i", fcntl.ioctl(fd, request, bytes(4)))[0])


@contextlib.contextmanager
def as_socket(fd: int) -> Iterator[socket.socket]:
    wrapper = socket.socket(fileno=fd)
    try:
        yield wrapper
    finally:
        wrapper.detach()


def unread(fd: int) -> bytes:
    """What waits in a stream socket."""
    with as_socket(fd) as connection:
        size = queued(fd)
        data = connection.recv(size, socket.MSG_PEEK | socket.MSG_DONTWAIT) if size else b""
    if len(data) < size:
        raise NotYetError("it is passing a descriptor to another process")
    return data


def _pipe(fd: int, path: str) -> saved.Pipe:
    capacity, contents = fcntl.fcntl(fd, F_GET_PIPE_SIZE), b""
    if size := queued(fd):
        with contextlib.ExitStack() as stack:
            source, copy = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_NONBLOCK), os.pipe()
            for each in (source, *copy):
                stack.callback(os.close, each)
            fcntl.fcntl(copy[1], F_SET_PIPE_SIZE, capacity)
            if libc.tee(source, copy[1], ctypes.c_size_t(size), 0) != size:
                raise NotYetError("a process outside the job reads from one of its pipes")
            contents = os.read(copy[0], size)
    return saved.Pipe(
        path if path.startswith("/") and not _is_gone(path) else "", capacity, contents
    )


def _is_gone(path: str) -> bool:
    """NFS keeps a file that was removed while open under a name of its own."""
    is_deleted = path.endswith(_GONE) and not os.path.lexists(path)
    return is_deleted or os.path.basename(path).startswith(".nfs0")


def _special(fd: int, kind: str) -> Target:
    facts = dict(info("self", fd))
    if kind == "[eventfd]":
        semaphore = facts.get("eventfd-semaphore") == "1"
        return saved.EventCounter(int(facts["eventfd-count"], 16), semaphore)
    if kind == "[timerfd]":
        libc.timerfd_gettime(fd, times := (ctypes.c_long * 4)())
        is_due = int(facts["ticks"]) or _events(fd) & select.POLLIN
        left = (0, 1) if is_due else (times[2], times[3])
        return saved.Timer(int(facts["clockid"]), (times[0], times[1], *left))
    if kind == "inotify" and not any(name.startswith("inotify") for name in facts):
        return saved.Watcher()
    raise OsvhpcError(
        f"it uses the node's {kind.strip('[]')}", "a later job could not take that over"
    )


def _events(fd: int) -> int:
    (waiting := select.poll()).register(fd, select.POLLIN | select.POLLRDHUP)
    return dict(waiting.poll(0)).get(fd, 0)


def _addresses(connection: socket.socket) -> tuple[object, object]:
    try:
        return connection.getsockname(), connection.getpeername()
    except OSError:
        return connection.getsockname(), None


def _unconnected(connection: socket.socket) -> saved.Socket:
    listens = bool(connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    if listens and _events(connection.fileno()) & select.POLLIN:
        raise NotYetError("a connection waits for it to accept it")
    name, address = connection.getsockname(), None
    if connection.family == socket.AF_UNIX and name:
        address = os.fsencode(name)
    elif connection.family in (socket.AF_INET, socket.AF_INET6) and name[1]:
        address = name[:2]
    return saved.Socket(connection.family, connection.type, connection.proto, address, listens)


class Targets:
    """All that a node's descriptors lead to. STORE keeps a file's contents, and names them."""

    def __init__(self, peers: Mapping[int, int], store: Callable[[Path, int], str]) -> None:
        self.all: list[Target] = []
        self._peers, self._store = peers, store
        self._indexes: dict[Identity, int] = {}
        self._connected: dict[int, tuple[int, object, object]] = {}

    def add(self, target: Target) -> int:
        self.all.append(target)
        return len(self.all) - 1

    def _socket(self, fd: int, inode: int) -> Target:
        with as_socket(fd) as connection:
            own, peer = _addresses(connection)
            if peer is None or connection.family == socket.AF_NETLINK:
                return _unconnected(connection)
            kind, is_local = connection.type, connection.family == socket.AF_UNIX
        if is_local and own == peer == "" and inode not in self._peers:
            raise OsvhpcError("it has a socket from a process outside the job", _OUTSIDE)
        if (kind != socket.SOCK_STREAM and queued(fd)) or (
            not is_local and queued(fd, termios.TIOCOUTQ)
        ):
            raise NotYetError("a message is on its way through one of the node's sockets")
        self._connected[len(self.all)] = (inode, own, peer)
        return saved.PairEnd(kind, None, unread(fd), bool(_events(fd) & select.POLLRDHUP))

    def _describe(self, fd: int, status: os.stat_result, path: str) -> Target:
        if stat.S_ISSOCK(status.st_mode):
            return self._socket(fd, status.st_ino)
        if stat.S_ISFIFO(status.st_mode):
            return _pipe(fd, path)
        if stat.S_ISREG(status.st_mode) and _is_gone(path):
            seals = fcntl.fcntl(fd, F_GET_SEALS) if path.startswith("/memfd:") else 0
            size, name = status.st_size, path.removesuffix(_GONE)
            index = self._store(Path(f"/proc/self/fd/{fd}"), size) if size else ""
            return saved.Unnamed(name, size, stat.S_IMODE(status.st_mode), index, seals)
        if path.startswith(("/dev/ptmx", "/dev/pts/")) or _is_gone(path):
            raise OsvhpcError(f"it has {path} open", "a later job could not open that again")
        return saved.Named(path)

    def index_of(self, fd: int) -> int:
        path, status = os.readlink(f"/proc/self/fd/{fd}"), os.fstat(fd)
        if path.startswith("anon_inode:"):  # these all have one inode
            return self.add(_special(fd, path.partition(":")[2]))
        if (identity := (status.st_dev, status.st_ino)) not in self._indexes:
            self._indexes[identity] = self.add(self._describe(fd, status, path))
        return self._indexes[identity]

    def match_sockets(self) -> None:
        """Call it last. It refuses a connection whose other end is not the job's."""
        by_inode = {inode: index for index, (inode, _, _) in self._connected.items()}
        by_address: dict[object, list[int]] = {}
        for index, (inode, own, peer) in self._connected.items():
            if inode not in self._peers:
                by_address.setdefault((own, peer), []).append(index)
        for index, (inode, own, peer) in self._connected.items():
            end, others = self.all[index], by_address.get((peer, own), [])
            assert isinstance(end, saved.PairEnd)
            if inode in self._peers:
                end.peer = by_inode.get(self._peers[inode])
            elif len(others) == 1 == len(by_address[own, peer]):
                end.peer = others[0]
            elif not end.has_ended and not any(part in str(peer) for part in _RECONNECTING):
                name = f"{peer[0]}:{peer[1]}" if isinstance(peer, tuple) else peer or own
                raise OsvhpcError(f"it is connected to {name}, outside the job", _OUTSIDE)
