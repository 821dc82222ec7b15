"""The agent's side of its lines to the proxies."""

from __future__ import annotations

import asyncio
import contextlib
import marshal
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.ranks import RankRequest
from osvhpc.job.protocol import rendezvous

_PRINT_SECONDS = 2
_GATHER_SECONDS = 60
OpenPort = Callable[[], Awaitable[tuple[int, socket.socket]]]


async def _read(line: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        part = await asyncio.get_running_loop().sock_recv(line, size - len(data))
        if not part:
            raise ConnectionError
        data += part
    return data


async def receive(line: socket.socket) -> tuple[Any, ...]:
    """The next message; an empty one if the other end has gone."""
    try:
        (size,) = rendezvous.LENGTH.unpack(await _read(line, rendezvous.LENGTH.size))
        return tuple(marshal.loads(await _read(line, size)))
    except ConnectionError:
        return ()


class RankProxy:
    """A proxy that has said who it is."""

    _open_port: OpenPort

    def __init__(
        self, line: socket.socket, greeting: dict[str, Any], on_change: Callable[[], None]
    ) -> None:
        self.line = line
        self.rank = RankRequest(**greeting["rank"])
        self.local_size: int = greeting["local_size"]
        self.flags: tuple[str | None, list[str], str | None] = greeting["flags"]
        self.spare_cpus: list[int] = greeting["spare_cpus"]
        self.job: str = greeting["job"]
        self.guest: str = greeting["guest"]
        self.status = 0
        self.usage = b""
        """The runtime's struct rank_usage, which comes with the status."""
        self.done = False
        """Its rank has ended."""
        self.gone = asyncio.create_task(self._until_gone(on_change))
        self.gone.add_done_callback(lambda _: on_change())

    async def _until_gone(self, on_change: Callable[[], None]) -> None:
        while message := await receive(self.line):
            if message[0] == "port":
                await self._give_port()
            else:
                self.status, self.usage, self.done = message[1], message[2], True
                on_change()
        self.done = True
        self.line.close()

    def start(self, open_port: OpenPort, port: int, fds: Sequence[int]) -> None:
        """Connects it to its rank. OPEN_PORT gives further ports, for the rank's children."""
        self._open_port = open_port
        self.tell("go", port, fds=fds)

    async def _give_port(self) -> None:
        try:
            port, line = await self._open_port()
        except OsvhpcError as error:
            self.tell("fail", error.render(), error.status)
        else:
            with line:
                self.tell("go", port, fds=[line.fileno()])

    def tell(self, *message: object, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # it is gone, which `gone` reports
            socket.send_fds(self.line, [rendezvous.pack(*message)], fds)


class ProxyGroup:
    """The ranks that one launcher starts on this node."""

    def __init__(self) -> None:
        self.all: list[RankProxy] = []
        self.complete = asyncio.Event()
        """All of them have come."""
        self.done = asyncio.Event()
        """Every rank has ended."""
        self.deserted = asyncio.Event()
        """Every proxy that came has gone."""
        self._dismissed: set[RankProxy] = set()

    def add(self, line: socket.socket, greeting: dict[str, Any]) -> None:
        self.all.append(RankProxy(line, greeting, self._on_change))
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
        if all(proxy.gone.done() for proxy in self.all):
            self.deserted.set()
        elif all(proxy.done for proxy in self.all):
            self.done.set()  # the last proxy stays until the guest is gone
        else:
            self.dismiss()

    def _listening(self) -> list[RankProxy]:
        return [m for m in self.all if not m.gone.done() and m not in self._dismissed]

    def dismiss(self) -> None:
        """Lets the proxies of ranks that have ended go."""
        for proxy in self._listening():
            if proxy.done:
                self._dismissed.add(proxy)
                proxy.tell("go")

    def notify(self, text: str) -> None:
        """Shows TEXT once for the whole job, not once for each node."""
        if any(not proxy.rank.world_rank for proxy in self.all):
            self.warn(text)

    def warn(self, text: str) -> None:
        """Shows TEXT, which may hold for this node alone."""
        for proxy in self._listening()[:1]:
            proxy.tell("notice", f"osvhpc: {text}\n")

    async def fail(self, error: OsvhpcError) -> None:
        """One rank prints the error before the others end, or the launcher might kill it first."""
        text = error.render()
        for proxy in self._listening():
            proxy.tell("fail", text, error.status)
            if text:
                await asyncio.wait([proxy.gone], timeout=_PRINT_SECONDS)
            text = ""
