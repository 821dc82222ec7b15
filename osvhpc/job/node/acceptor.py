"""Accepts rank proxies on the agent's socket, and groups them by launch."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import traceback
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from osvhpc.core.errors import OsvhpcError, from_os_error
from osvhpc.core.tasks import in_thread
from osvhpc.guests import proxy_program
from osvhpc.job.node.proxies import ProxyGroup, receive
from osvhpc.job.protocol import rendezvous
from osvhpc.job.proxy import starter

_PEERS_PID = (socket.SOL_SOCKET, socket.SO_PEERCRED)


def explain(error: BaseException) -> OsvhpcError:
    if isinstance(error, OsvhpcError):
        return error
    if isinstance(error, OSError):
        return from_os_error(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return OsvhpcError(
        f"the agent on {socket.gethostname()} failed: {error!r} "
        f"({os.path.basename(place.filename)}:{place.lineno})",
        "this is a fault in osvhpc; please report it",
    )


async def run_for_proxies(group: ProxyGroup, work: Coroutine[Any, Any, None]) -> None:
    """Does WORK, and sends its error to the group's rank proxies. It is cancelled if all exit."""
    task, all_gone = asyncio.create_task(work), asyncio.create_task(group.all_gone.wait())
    try:
        await asyncio.wait([task, all_gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
        all_gone.cancel()
        await asyncio.wait([task])
    if not task.cancelled() and (error := task.exception()):
        await group.fail(explain(error))
    elif not task.cancelled():
        group.release_ended()


class Acceptor:
    """ON_LAUNCH is called at each launch's first rank, and ON_OTHER with any other message."""

    def __init__(
        self,
        listener: socket.socket,
        on_launch: Callable[[ProxyGroup], None],
        on_other: Callable[[socket.socket, tuple[Any, ...]], None] = lambda connection, _: (
            connection.close()
        ),
    ) -> None:
        self._listener, self._on_launch, self._on_other = listener, on_launch, on_other
        self._gathering: dict[str, ProxyGroup] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._program: asyncio.Future[Path] | None = None
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener, self._accept)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        connection.setblocking(False)
        self._tasks.add(task := asyncio.create_task(self._read_first_message(connection)))
        task.add_done_callback(self._tasks.discard)

    def _add(self, connection: socket.socket, key: str, description: dict[str, Any]) -> None:
        group = self._gathering.get(key)
        if is_new := not group or group.all_gone.is_set():
            group = self._gathering[key] = ProxyGroup()
        assert group
        group.add(connection, description)
        if group.complete.is_set():  # the same ranks may come again, for another program
            del self._gathering[key]
        if is_new:
            self._on_launch(group)

    async def _answer_starter(self, connection: socket.socket) -> None:
        """If the connection closes instead, the starter becomes a Python, which reports errors."""
        if not self._program or (self._program.done() and not self._gathering):
            self._program = asyncio.ensure_future(in_thread(proxy_program.build))
        with contextlib.suppress(OSError, OsvhpcError):
            program = await self._program
            if found := starter.describe(connection.getsockopt(*_PEERS_PID)):
                connection.send(rendezvous.pack("exec", os.fsencode(program)))
                self._add(connection, *found)
                return
        connection.close()

    async def _read_first_message(self, connection: socket.socket) -> None:
        match await receive(connection):
            case ("rank", key, description):
                self._add(connection, key, description)
            case ("started",):
                await self._answer_starter(connection)
            case message:
                self._on_other(connection, message)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
