"""Sends a guest's console log to `osvhpc console`, which may run on another node."""

from __future__ import annotations

import asyncio
import contextlib

from osvhpc.job.node.node import Node
from osvhpc.job.protocol.node import ConsoleEnd, ConsoleOutput, ReadConsole
from osvhpc.net import messages
from osvhpc.net.connections import Connection
from osvhpc.vm.qemu import CONSOLE_LOG

_POLL_SECONDS = 0.25
_BLOCK = 1 << 16


async def serve(node: Node, connection: Connection, request: ReadConsole) -> None:
    slot = node.slot(request.guest)
    connection.break_on_silence()
    (path := slot.folder / CONSOLE_LOG).touch(0o600)  # QEMU appends, and may not have begun
    with path.open(errors="replace", newline="") as log:
        while True:
            while output := log.read(_BLOCK):
                await messages.send(connection, ConsoleOutput(output))
            if not request.follow or slot not in node.slots:
                break
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(
                    connection.read(1), _POLL_SECONDS
                )  # raises if the caller has gone
    await messages.send(connection, ConsoleEnd(moved=slot not in node.slots))
