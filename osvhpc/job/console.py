"""Sends a guest's console log to `osvhpc console`, which may run on another node."""

from __future__ import annotations

import asyncio
import contextlib

from osvhpc.job.node import Node
from osvhpc.net.lines import Line, Message
from osvhpc.vm.qemu import CONSOLE_LOG

_LOOK_SECONDS = 0.25
_BLOCK = 1 << 16


async def serve(node: Node, line: Line, request: Message) -> None:
    berth = node.berth(request["guest"])
    line.break_on_silence()
    (path := berth.folder / CONSOLE_LOG).touch(0o600)  # QEMU appends, and may not have begun
    with path.open(errors="replace", newline="") as log:
        while True:
            while output := log.read(_BLOCK):
                await line.send(output=output)
            if not request["follow"] or berth not in node.berths:
                break
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(line.read(1), _LOOK_SECONDS)  # raises if the caller has gone
    await line.send(moved=berth not in node.berths)
