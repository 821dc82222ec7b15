"""What an agent does for `osvhpc debug`, which may run on another node."""

from __future__ import annotations

import asyncio
import contextlib

from osvhpc.core.errors import OsvhpcError
from osvhpc.job.debug.stub import Stub
from osvhpc.job.debug.target import Target, TargetError
from osvhpc.job.node.node import Node
from osvhpc.job.protocol.common import Done
from osvhpc.job.protocol.debug import AttachGdb, ListProcesses, Process, Processes
from osvhpc.net import messages
from osvhpc.net.connections import Connection, ConnectionLostError
from plm_osvrest.client import RestClient

_CTRL_C = b"\x03"
_attached: set[tuple[str, int]] = set()


def _client(node: Node, name: str) -> RestClient | None:
    """None if the slot has no guest that has booted."""
    slot = node.slot(name)
    if slot.suspension:
        raise OsvhpcError(f"{name} is suspended", "`osvhpc resume` carries the job on")
    return slot.guest.client if slot.guest and slot.guest.awake.is_set() else None


async def list_processes(node: Node, connection: Connection, request: ListProcesses) -> None:
    found = []
    if client := _client(node, request.guest):
        for rank in reversed(await client.json("GET", "/ranks", [("running", 1)])):
            with contextlib.suppress(TargetError):  # it has just ended
                family = await Target(client, rank["pid"]).family()
                found += [Process(request.guest, rank["rank"], *each) for each in family]
    await messages.send(connection, Processes(found))


async def _read_packets(
    connection: Connection, packets: asyncio.Queue[str | None], interrupted: asyncio.Event
) -> None:
    """Ends with None. The connection is reliable, so checksums are not looked at."""
    with contextlib.suppress(ConnectionLostError):
        while True:
            if (first := await connection.read(1)) == _CTRL_C:
                interrupted.set()
            elif first == b"$":
                text = bytearray()
                while (byte := await connection.read(1)) != b"#":
                    text += byte
                await connection.read(2)
                packets.put_nowait(text.decode("latin-1"))
    packets.put_nowait(None)
    interrupted.set()


async def _converse(connection: Connection, stub: Stub, interrupted: asyncio.Event) -> None:
    packets: asyncio.Queue[str | None] = asyncio.Queue()
    reader = asyncio.create_task(_read_packets(connection, packets, interrupted))
    acknowledges = True
    try:
        while (packet := await packets.get()) is not None:
            if acknowledges:
                await connection.write(b"+")
            reply = await stub.answer(packet)
            await connection.write(b"$%s#%02x" % (reply, sum(reply) % 256))
            acknowledges &= packet != "QStartNoAckMode"
    finally:
        reader.cancel()


async def attach_gdb(node: Node, connection: Connection, request: AttachGdb) -> None:
    if not (client := _client(node, request.guest)):
        raise OsvhpcError(f"{request.guest} is not running", "try again in a moment")
    if (key := (request.guest, request.process)) in _attached:
        raise OsvhpcError(f"process {request.process} is being debugged", "leave the other gdb")
    connection.break_on_silence()
    stub = Stub(Target(client, request.process), interrupted := asyncio.Event())
    _attached.add(key)
    try:
        await stub.attach()
        await messages.send(connection, Done())
        with contextlib.suppress(ConnectionLostError):
            await _converse(connection, stub, interrupted)
        await stub.detach()
    finally:
        _attached.remove(key)
