"""What a node's agent does for the job's other processes, by the name that they ask for."""

from __future__ import annotations

import importlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from osvhpc.net.lines import Line, Message

if TYPE_CHECKING:
    from osvhpc.job.node import Node

Service = Callable[["Node", Line, Message], Awaitable[None]]


async def _frames(node: Node, line: Line, _: Message) -> None:
    await node.switch.carry_node(line.socket)


def _from(module: str, name: str) -> Service:
    """Most jobs never ask for these, so they are not imported until one does."""

    async def serve(node: Node, line: Line, request: Message) -> None:
        await getattr(importlib.import_module(f"osvhpc.job.{module}"), name)(node, line, request)

    return serve


ALL: dict[str, Service] = {
    "frames": _frames,
    "console": _from("console", "serve"),
    "sample": _from("sampling", "serve"),
    "daemon": _from("daemons", "serve"),
    **{name: _from("saving", name) for name in ("save", "resume")},
    **{name: _from("moving", name) for name in ("send", "park", "take", "forget")},
}
