"""The agent's side of runtime/proxy/freeze.c."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from osvhpc.guests.freezer import Freezer
from osvhpc.job.protocol import rendezvous
from osvhpc.job.protocol.snapshot import NotYetError
from osvhpc.job.state.saved_ranks import Switch

_SWITCH = -1  # in place of a channel
_PATIENCE_SECONDS = 30
_POLL_SECONDS = 0.01


class Dump(NamedTuple):
    calls: bytes
    changes: bytes
    launcher_socket: int
    cwd: str
    descriptors: dict[int, int]
    """For each of the proxy's numbers, a descriptor of ours."""


def _is_readable(connection: socket.socket, seconds: float) -> bool:
    (waiting := select.poll()).register(connection, select.POLLIN)
    return bool(waiting.poll(seconds * 1000))


def _receive_descriptor(connection: socket.socket) -> tuple[int, int]:
    number, fds, _, _ = socket.recv_fds(connection, 4, 1)
    if not fds:
        raise NotYetError("a proxy has ended, or the agent can open no more files")
    os.set_inheritable(fds[0], False)
    return int.from_bytes(number, "little"), fds[0]


class FrozenProxy:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.channel: int
        self.pid: int
        self.channel, self.pid, self.has_switch = self.hear("here")

    def hear(self, name: str) -> tuple[Any, ...]:
        is_there = _is_readable(self._connection, _PATIENCE_SECONDS)
        message = rendezvous.receive(self._connection)[0] if is_there else ()
        if message[:1] != (name,):
            raise NotYetError("one of its processes is stopped, or is in a call that does not end")
        return message[1:]

    def tell(self, *order: object, fds: Sequence[int] = ()) -> None:
        data = rendezvous.pack(*order)
        self._connection.sendall(data[socket.send_fds(self._connection, [data], fds) :])

    def order(self, *order: object, fds: Sequence[int] = ()) -> None:
        self.tell(*order, fds=fds)
        if number := self.hear("done")[0]:
            raise OSError(number, os.strerror(number))

    def dump(self, closing: contextlib.ExitStack) -> Dump:
        self.tell("dump")
        calls, changes, launcher_socket, cwd, count = self.hear("state")
        descriptors = {}
        for _ in range(count):
            number, descriptors[number] = _receive_descriptor(self._connection)
            closing.callback(os.close, descriptors[number])
        self.hear("done")
        return Dump(calls, changes, launcher_socket, os.fsdecode(cwd), descriptors)


class FrozenTree:
    """From its making until `thaw`, the proxies behind one port are asked to stand still."""

    def __init__(self, freezer: Freezer) -> None:
        self.freezer = freezer
        self.proxies: dict[int, FrozenProxy] = {}
        """By channel. The first proxy has 0."""
        self._switch: FrozenProxy | None = None
        self._connections: list[socket.socket] = []
        self._is_thawed = False
        while _is_readable(freezer.ours, 0):  # it came too late for an earlier freeze
            os.close(_receive_descriptor(freezer.ours)[1])
        freezer.ours.send(b"\0")

    def _accept(self) -> None:
        connection = socket.socket(fileno=_receive_descriptor(self.freezer.ours)[1])
        self._connections.append(connection)
        if (proxy := FrozenProxy(connection)).channel == _SWITCH:
            self._switch = proxy
        else:
            proxy.hear("done")
            self.proxies[proxy.channel] = proxy

    def _ask_switch(self) -> tuple[bool, set[int], Switch]:
        assert self._switch
        self._switch.tell("dump")
        is_idle, channels, calling, answering, unread = self._switch.hear("switch")
        return bool(is_idle), set(array("I", channels)), Switch(calling, answering, unread)

    def _has_all(self) -> bool:
        if 0 not in self.proxies or not self.proxies[0].has_switch:
            return 0 in self.proxies
        return bool(self._switch) and self._ask_switch()[1] <= self.proxies.keys()

    def _wait(self, is_over: Callable[[], bool], otherwise: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not is_over():
            if self._is_thawed or time.monotonic() > deadline:
                raise NotYetError(otherwise)
            if _is_readable(self.freezer.ours, _POLL_SECONDS):
                self._accept()

    def gather(self, has_ended: Callable[[], bool] = lambda: False) -> None:
        """Returns once all stand still. With HAS_ENDED true, there are none."""
        self._wait(lambda: has_ended() or self._has_all(), "one of its processes is stopped")

    def switch(self) -> Switch | None:
        """Call it once the guest has stopped. The proxies then have all that was sent to them."""
        if not self._switch:
            return None
        self._wait(lambda: self._ask_switch()[0], "it is in the middle of a large read")
        return self._ask_switch()[2]

    def thaw(self) -> None:
        if not self._is_thawed:
            self._is_thawed = True
            with contextlib.suppress(OSError):  # its rank's proxies are all gone
                self.freezer.theirs.recv(1, socket.MSG_DONTWAIT)
        for connection in self._connections:
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
