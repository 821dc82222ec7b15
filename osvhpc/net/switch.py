"""Steers a node's switch: the C program in runtime/switch, which moves the job's frames.

This side finds guests and makes connections. It never sees a frame.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import mmap
import os
import socket
import struct
import subprocess
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from osvhpc.core import scheduler_slice
from osvhpc.core.descriptors import memory_file
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.processes import JOB_SIGNALS, die_with_parent

MTU = 65000
ANY_ADAPTER = "*"
# runtime/switch/switch.h has these too.
_MESSAGE = struct.Struct("<5I")
_ADD_GUEST, _DROP_GUEST, _ADD_TRUNK, _DROP_TRUNK, _SET_ROUTE = range(5)
_STARTED, _LOCATE, _TRUNK_LOST = range(3)
_COUNTERS, _MOST_COUNTERS = struct.Struct("<QQ"), 4096


class SwitchError(OsvhpcError):
    """The switch did not start, or has ended."""


class Options(NamedTuple):
    program: Path
    adapter: str = ""
    """A verbs device, as NAME, NAME:PORT or ANY_ADAPTER. All frames then cross it."""
    cpus: tuple[int, ...] = ()
    """Those that its threads may poll on. With none, it sleeps between frames."""
    least_threads: int = 0


class SharedQueues(NamedTuple):
    """The rings of an OSv guest."""

    doorbell: int
    memory: int
    generation: int
    queues: int


class Switch:
    """LOCATE gives the node that has a guest, if any has yet, and CONNECT a socket to that node's
    switch. The program is started when it is first needed, with the options that PREPARE gives."""

    def __init__(
        self,
        prepare: Callable[[], Awaitable[Options]],
        locate: Callable[[int], str | None],
        connect: Callable[[str], Awaitable[socket.socket]],
    ) -> None:
        self._prepare, self._locate, self._connect = prepare, locate, connect
        self._starting, self._connecting = asyncio.Lock(), dict[str, asyncio.Lock]()
        self._process: subprocess.Popen[bytes] | None = None
        self._ended: asyncio.Future[SwitchError] = asyncio.Future()
        self._counters: mmap.mmap | None = None
        self._counter_of: dict[int, int] = {}
        self._attached: dict[int, object] = {}
        self._node_ids: dict[str, int] = {}
        self._trunks: dict[str, int] = {}
        self._trunk_ids = itertools.count(1)
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def start(self) -> None:
        async with self._starting:
            if not self._process:
                self._spawn(await self._prepare())
                if await asyncio.get_running_loop().sock_recv(self._orders, _MESSAGE.size):
                    self._begin()
                else:
                    self._note_end()
        if self._ended.done():
            raise self._ended.result()

    def _spawn(self, options: Options) -> None:
        self._options = options
        self._orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._orders.setblocking(False)
        with theirs, open(memory_file("switch-counters"), "wb") as counters:
            counters.truncate(_COUNTERS.size * (1 + _MOST_COUNTERS))
            self._counters = mmap.mmap(counters.fileno(), 0)
            fds = theirs.fileno(), counters.fileno()
            words = (*fds, options.adapter, options.least_threads, *options.cpus)
            self._process = subprocess.Popen(
                [options.program, *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=fds,
                preexec_fn=die_with_parent(blocked=JOB_SIGNALS),
            )

    def _begin(self) -> None:
        self._orders.setblocking(True)  # the program takes orders at once, and never waits for us
        asyncio.get_running_loop().add_reader(self._orders, self._on_event)
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{self.pid}/task"):
                scheduler_slice.shorten(int(thread))

    def _note_end(self) -> None:
        assert self._process
        asyncio.get_running_loop().remove_reader(self._orders)
        said = self._process.communicate()[1].decode(errors="replace").strip().splitlines()
        reason = said[-1] if said else f"it ended with status {self._process.returncode}"
        cure = "`ibv_devinfo` lists the node's adapters; or leave vrdma out"
        self._ended.set_result(
            SwitchError(
                f"the job's switch on {socket.gethostname()} failed: {reason}",
                cure if self._options.adapter else "run the job again",
            )
        )

    def _order(self, kind: int, *values: int, fds: Sequence[int] = ()) -> None:
        if self._process:
            message = _MESSAGE.pack(kind, *values, *[0] * (4 - len(values)))
            with contextlib.suppress(OSError):  # it has ended, which is reported
                socket.send_fds(self._orders, [message], fds)

    def _on_event(self) -> None:
        try:
            data = self._orders.recv(_MESSAGE.size)
        except ConnectionResetError:
            data = b""
        if not data:
            self._note_end()
            return
        kind, value, *_ = _MESSAGE.unpack(data)
        if kind == _LOCATE:
            self._in_background(self._route(value))
        elif kind == _TRUNK_LOST:
            self._trunks = {node: each for node, each in self._trunks.items() if each != value}
            self._order(_DROP_TRUNK, value)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _route(self, number: int) -> None:
        trunk = 0  # the frames that wait are then dropped, and their senders try again
        with contextlib.suppress(OsvhpcError, OSError):
            if node := self._locate(number):
                async with self._connecting.setdefault(node, asyncio.Lock()):
                    if node not in self._trunks:
                        await self.add_trunk(node, await self._connect(node))
                trunk = self._trunks[node]
        self._order(_SET_ROUTE, number, trunk)

    async def add_trunk(self, node: str, connection: socket.socket) -> None:
        """Takes over CONNECTION. Two nodes that call each other at once have two, which is fine."""
        with connection:
            await self.start()
            trunk = next(self._trunk_ids)
            node_id = self._node_ids.setdefault(node, len(self._node_ids))
            self._order(_ADD_TRUNK, trunk, node_id, fds=[connection.fileno()])
            self._trunks.setdefault(node, trunk)

    async def carry_guest(
        self, number: int, adapter: socket.socket, shared: SharedQueues | None = None
    ) -> None:
        """Carries the frames of the guest whose QEMU is behind ADAPTER, until it is cancelled."""
        await self.start()
        counter = self._counter_of.setdefault(number, len(self._counter_of))
        fds = [adapter.fileno(), *(shared[:2] if shared else ())]
        self._order(_ADD_GUEST, number, counter, *(shared[2:] if shared else ()), fds=fds)
        self._attached[number] = this = object()
        try:
            raise await asyncio.shield(self._ended)
        finally:
            if self._attached.get(number) is this:  # and no later QEMU has taken its place
                del self._attached[number]
                self._order(_DROP_GUEST, number)

    def forget(self, number: int) -> None:
        """The guest has moved."""
        self._order(_SET_ROUTE, number, 0)

    def _read_counters(self, index: int) -> tuple[int, int]:
        assert self._counters
        first, second = _COUNTERS.unpack_from(self._counters, index * _COUNTERS.size)
        return first, second

    def traffic(self, number: int) -> tuple[int, int]:
        """The bytes that a guest has received and sent here."""
        counter = self._counter_of.get(number)
        return (0, 0) if counter is None else self._read_counters(1 + counter)

    @property
    def polling_threads(self) -> int:
        return self._read_counters(0)[0] if self._counters else 0

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._process and not self._ended.done():
            self._process.kill()
            self._note_end()
        if self._process:
            self._orders.close()
