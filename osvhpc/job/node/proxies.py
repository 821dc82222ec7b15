"""The agent's side of its connections to the rank proxies."""

from __future__ import annotations

import asyncio
import contextlib
import marshal
import signal
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.ranks import RankRequest
from osvhpc.guests.freezer import Freezer
from osvhpc.job.protocol import rendezvous

_PRINT_SECONDS = 2
_GATHER_SECONDS = 60


async def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        part = await asyncio.get_running_loop().sock_recv(connection, size - len(data))
        if not part:
            raise ConnectionError
        data += part
    return data


async def receive(connection: socket.socket) -> tuple[Any, ...]:
    """The next message; an empty one if the other end has gone."""
    try:
        (size,) = rendezvous.LENGTH.unpack(await _read(connection, rendezvous.LENGTH.size))
        return tuple(marshal.loads(await _read(connection, size)))
    except ConnectionError:
        return ()


class RankProxy:
    """A rank proxy that has connected and described its rank."""

    def __init__(
        self, connection: socket.socket, description: dict[str, Any], on_change: Callable[[], None]
    ) -> None:
        self.connection = connection
        self.rank = RankRequest(**description["rank"])
        self.local_size: int = description["local_size"]
        self.flags: tuple[str | None, list[str], str | None] = description["flags"]
        self.spare_cpus: list[int] = description["spare_cpus"]
        self.job: str = description["job"]
        self.guest: str = description["guest"]
        self.port = 0
        """Its rank's serial port."""
        self.options: list[str] = []
        """For the native proxy, besides its guest's."""
        self.freezer: Freezer | None = None
        self.status = 0
        self.usage = b""
        """The runtime's struct rank_usage, which comes with the status."""
        self.done = False
        """Its rank has ended."""
        self.signalled: asyncio.Future[int] = asyncio.Future()
        """The first signal that has told its rank to end."""
        self._on_change = on_change
        self.gone = asyncio.create_task(self._until_gone())
        self.gone.add_done_callback(lambda _: on_change())

    async def _until_gone(self) -> None:
        while message := await receive(self.connection):
            if message[0] == "signal":
                if not self.signalled.done():
                    self.signalled.set_result(message[1])
            else:
                self.status, self.usage, self.done = message[1], message[2], True
                self._on_change()
        self.done = True
        self.connection.close()

    def start(self, program: Path, fds: Sequence[int], options: Sequence[str] = ()) -> None:
        """Makes it the native proxy PROGRAM, and connects that to its rank. FDS are the guest's
        socket and perhaps its shared memory. Each of the OPTIONS is NAME=VALUE."""
        self.tell("exec", str(program))
        if self.freezer:
            self.tell("freezer", fds=self.freezer.fds)
        self.tell("go", *options, *self.options, fds=fds)

    def outlive_preemption(self, folder: Path) -> None:
        """FOLDER is that of job.state.preemption. A launcher's daemon then has SIGTERM blocked,
        which the rank must not inherit."""
        self.options.append(f"preemption={folder}")
        self.rank = self.rank._replace(blocked=self.rank.blocked & ~(1 << signal.SIGTERM - 1))

    def close_freezer(self) -> None:
        if self.freezer:
            self.freezer.close()

    def kill(self, number: int, notice: str) -> None:
        """Makes it die of signal NUMBER, as its rank should have."""
        if not self.done:
            self.status, self.done = 128 + number, True
            self.tell("killed", f"osvhpc: {notice}\n", number)
            self._on_change()

    def tell(self, *message: object, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # it is gone, which `gone` reports
            socket.send_fds(self.connection, [rendezvous.pack(*message)], fds)


class ProxyGroup:
    """The ranks that one launcher starts on this node."""

    def __init__(self) -> None:
        self.all: list[RankProxy] = []
        self.complete = asyncio.Event()
        """All of them have connected."""
        self.done = asyncio.Event()
        """Every rank has ended."""
        self.all_gone = asyncio.Event()
        """Every rank proxy that connected has exited."""
        self.status = 0
        """That of the first rank to fail. A launcher then ends the others, and reports this one."""
        self.front_end = 0
        """The pid of `osvhpc mpirun`, if that has started this agent."""
        self._released: set[RankProxy] = set()
        self._show: Callable[[str], None] | None = None

    def add(self, connection: socket.socket, description: dict[str, Any]) -> None:
        self.all.append(RankProxy(connection, description, self._on_change))
        if len(self.all) >= self.all[0].local_size:
            self.all.sort(key=lambda proxy: proxy.rank.local_rank)
            self.complete.set()

    async def gather(self) -> None:
        try:
            await asyncio.wait_for(self.complete.wait(), _GATHER_SECONDS)
        except asyncio.TimeoutError:
            raise OsvhpcError(
                f"only {len(self.all)} of the ranks on {socket.gethostname()} "
                f"came to osvhpc within {_GATHER_SECONDS} s",
                "start every rank of the job through osvhpc",
            ) from None

    def _on_change(self) -> None:
        self.status = self.status or next(filter(None, (each.status for each in self.all)), 0)
        if all(proxy.gone.done() for proxy in self.all):
            self.all_gone.set()
        elif all(proxy.done for proxy in self.all):
            self.done.set()  # the last rank proxy stays until the guest is gone
        else:
            self.release_ended()

    def _listening(self) -> list[RankProxy]:
        return [m for m in self.all if not m.gone.done() and m not in self._released]

    def release_ended(self) -> None:
        """Tells the rank proxies whose ranks have ended that they may exit."""
        for proxy in self._listening():
            if proxy.done:
                self._released.add(proxy)
                proxy.tell("go")

    def send_notices_to(self, show: Callable[[str], None]) -> None:
        """A launcher may tag a rank's stderr, merge it with stdout or put it in the rank's own
        file, so notices go there only for want of another way."""
        self._show = show

    def notify(self, text: str) -> None:
        """Shows TEXT once for the whole job, not once for each node."""
        if any(not proxy.rank.world_rank for proxy in self.all):
            self.warn(text)

    def warn(self, text: str) -> None:
        """Shows TEXT, which may hold for this node alone."""
        if self._show:
            self._show(text)
        elif listening := self._listening():
            listening[0].tell("notice", f"osvhpc: {text}\n")

    async def fail(self, error: OsvhpcError) -> None:
        """One rank prints the error before the others end, or the launcher might kill it first."""
        text = error.render()
        for proxy in self._listening():
            proxy.tell("fail", text, error.status)
            if text:
                await asyncio.wait([proxy.gone], timeout=_PRINT_SECONDS)
            text = ""
