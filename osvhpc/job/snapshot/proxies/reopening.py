"""Opens again what `describing` has described."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from osvhpc.core.errors import OsvhpcError
from osvhpc.job.snapshot.proxies.describing import F_SET_PIPE_SIZE, F_SET_SEALS, libc
from osvhpc.job.state import saved_ranks as saved
from osvhpc.job.state.saved_ranks import Lock, OpenFile, Target

_AT_CREATION = os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_NOFOLLOW | os.O_TMPFILE
_MEMORY = "/memfd:"
_MFD_CLOEXEC_AND_SEALING = 3
_F_OFD_SETLK = 37
_LARGEST_BUFFER = 1 << 30  # the kernel gives as much as it allows


def flock_struct(lock: Lock) -> bytes:
    kind = fcntl.F_WRLCK if lock.writes else fcntl.F_RDLCK
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, lock.start, lock.size, 0)


def lock_is_taken(target: Target) -> OsvhpcError:
    return OsvhpcError(
        f"another process holds the job's lock on {getattr(target, 'path', 'a file')}",
        "end that process, and restore again",
    )


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def fill(connection: socket.socket, data: bytes) -> None:
    """Sends DATA, which nobody reads yet."""
    if len(data) > connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 2:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LARGEST_BUFFER)
    if data and connection.send(data, socket.MSG_DONTWAIT) < len(data):
        raise OsvhpcError(
            f"{socket.gethostname()} has smaller socket buffers than the job's node had",
            "use a node with a higher net.core.wmem_max",
        )


def _unconnected(target: saved.Socket) -> int:
    """If the port is taken here, any other does: MPI listens whether or not anyone will call."""
    with socket.socket(target.family, target.kind, target.protocol) as made:
        if isinstance(target.address, bytes):
            if Path(os.fsdecode(target.address.replace(b"\0", b"@"))).is_socket():
                os.unlink(target.address)
            made.bind(target.address)
        elif target.address:
            if target.family == socket.AF_INET6:
                made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
            try:
                made.bind(target.address)
            except OSError:
                made.bind(("::1" if target.family == socket.AF_INET6 else "127.0.0.1", 0))
        if target.listens:
            made.listen(socket.SOMAXCONN)
        return made.detach()


class Reopener:
    """Its descriptors are closed with CLOSING. LOAD fills a file from an index in the save. PIDS
    gives the present pid for each that the guest knows."""

    def __init__(
        self,
        targets: Sequence[Target],
        load: Callable[[Path, int, str], None],
        closing: contextlib.ExitStack,
        pids: Mapping[int, int],
    ) -> None:
        self._targets, self._load, self._closing, self._pids = targets, load, closing, pids
        self._made: dict[int, int] = {}
        self.peers: dict[int, int] = {}
        """The inodes of the sockets that it has made in pairs."""

    def _own(self, fd: int) -> int:
        self._closing.callback(os.close, fd)
        return fd

    def _unnamed(self, target: saved.Unnamed) -> int:
        """A large scratch file goes back to its file system, and not into memory."""
        try:
            if target.path.startswith(_MEMORY):
                raise FileNotFoundError
            path = Path(target.path).with_name(f".osvhpc-{os.urandom(8).hex()}")
            fd = self._own(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            path.unlink()
        except OSError:
            name = os.fsencode(os.path.basename(target.path).removeprefix(_MEMORY[1:]))[:200]
            fd = self._own(_checked(libc.memfd_create(name, _MFD_CLOEXEC_AND_SEALING)))
        if target.index:
            self._load(Path(f"/proc/self/fd/{fd}"), target.size, target.index)
        if target.seals:
            fcntl.fcntl(fd, F_SET_SEALS, target.seals)
        return fd

    def _pipe(self, target: saved.Pipe) -> int:
        """Open at both ends, so that no later open waits."""
        path = target.path or f"/proc/self/fd/{next(iter([*map(self._own, os.pipe())]))}"
        fd = self._own(os.open(path, os.O_RDWR | os.O_NONBLOCK))
        fcntl.fcntl(fd, F_SET_PIPE_SIZE, target.capacity)
        os.write(fd, target.contents)
        return fd

    def _pair(self, index: int, end: saved.PairEnd) -> int:
        ends = socket.socketpair(socket.AF_UNIX, end.kind)
        for own, other in (index, ends[1]), (end.peer, ends[0]):
            if own is not None and isinstance(target := self._targets[own], saved.PairEnd):
                fill(other, target.contents)
                if target.has_ended:
                    other.shutdown(socket.SHUT_WR)
        fd, peer = (self._own(each.detach()) for each in ends)
        self.peers[os.fstat(fd).st_ino] = os.fstat(peer).st_ino
        if end.peer is not None:
            self._made[end.peer] = peer
        return fd

    def _make(self, index: int) -> int:
        match target := self._targets[index]:
            case saved.Unnamed():
                return self._unnamed(target)
            case saved.Pipe():
                return self._pipe(target)
            case saved.PairEnd():
                return self._pair(index, target)
            case saved.Socket():
                return self._own(_unconnected(target))
            case saved.EventCounter(count, is_semaphore):
                fd = self._own(_checked(libc.eventfd(0, os.O_CLOEXEC | is_semaphore)))
                os.write(fd, struct.pack("Q", count))
                return fd
            case saved.Timer(clock, times):
                fd = self._own(_checked(libc.timerfd_create(clock, os.O_CLOEXEC)))
                _checked(libc.timerfd_settime(fd, 0, (ctypes.c_long * 4)(*times), None))
                return fd
            case _:
                return self._own(_checked(libc.inotify_init1(os.O_CLOEXEC)))

    def _path(self, path: str) -> str:
        parts = path.split("/")
        if parts[1] == "proc" and parts[2:] and parts[2].isdecimal():
            pid = self._pids.get(int(parts[2]), os.getpid())
            return "/".join(["/proc", str(pid), *parts[5 if parts[3:4] == ["task"] else 3 :]])
        return path

    def _open(self, file: OpenFile) -> int:
        target, flags = self._targets[file.target], file.flags & ~_AT_CREATION | os.O_NOCTTY
        if isinstance(target, saved.Named):
            is_link = file.flags & os.O_PATH and os.path.islink(target.path)
            return self._own(os.open(self._path(target.path), flags | os.O_NOFOLLOW * is_link))
        if file.target not in self._made:
            self._made[file.target] = self._make(file.target)
        if isinstance(target, saved.Unnamed | saved.Pipe):
            return self._own(os.open(f"/proc/self/fd/{self._made[file.target]}", flags))
        os.set_blocking(self._made[file.target], not flags & os.O_NONBLOCK)
        return self._made[file.target]

    def open(self, file: OpenFile) -> int:
        target = self._targets[file.target]
        try:
            fd = self._open(file)
            if file.position:
                os.lseek(fd, file.position, os.SEEK_SET)
        except OSError as error:
            raise OsvhpcError(
                f"cannot open {getattr(target, 'path', '') or 'a descriptor'} "
                f"again on {socket.gethostname()}: {error.strerror}",
                "the job's files must be as it left them, on a file system that this node has",
            ) from None
        try:
            for lock in file.locks:
                if lock.kind == "FLOCK":
                    how = fcntl.LOCK_EX if lock.writes else fcntl.LOCK_SH
                    fcntl.flock(fd, how | fcntl.LOCK_NB)
                else:
                    fcntl.fcntl(fd, _F_OFD_SETLK, flock_struct(lock))
        except OSError:
            raise lock_is_taken(target) from None
        return fd
