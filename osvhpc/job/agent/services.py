"""What a node's agent does for the job's other processes. The first message says what they want."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from osvhpc.job.agent import console, daemons
from osvhpc.job.debug import service as debugging
from osvhpc.job.node import network
from osvhpc.job.node.node import Node
from osvhpc.job.protocol import debug, migration, snapshot
from osvhpc.job.protocol.common import Done
from osvhpc.job.protocol.node import CarryFrames, ReadConsole, TakeSample
from osvhpc.job.snapshot import migrating, relaunching, saving
from osvhpc.net import messages
from osvhpc.net.connections import Connection, Fields
from osvhpc.net.messages import Message
from plm_osvrest.launch_agent import StartDaemon

Services = Mapping[type[Message], Callable[[Node, Connection, Any], Awaitable[None]]]


async def _carry_frames(node: Node, connection: Connection, request: CarryFrames) -> None:
    await network.answer_node(node.switch, connection, request.node)


async def _take_sample(node: Node, connection: Connection, _: TakeSample) -> None:
    await node.sampler.sample()
    await messages.send(connection, Done())


OF_EVERY_AGENT: Services = {
    CarryFrames: _carry_frames,
    TakeSample: _take_sample,
    ReadConsole: console.serve,
    debug.ListProcesses: debugging.list_processes,
    debug.AttachGdb: debugging.attach_gdb,
    StartDaemon: daemons.serve,
    snapshot.SaveGuests: saving.save,
    snapshot.ResumeGuests: saving.resume,
    migration.SendGuest: migrating.send,
    migration.HoldConnection: migrating.hold,
    migration.ReceiveGuest: migrating.receive,
    migration.SendSlot: migrating.send_slot,
    migration.ReceiveSlot: migrating.receive_slot,
    migration.MoveLaunch: relaunching.serve,
    migration.ForgetGuest: migrating.forget,
}


async def serve(services: Services, node: Node, connection: Connection, fields: Fields) -> None:
    request = messages.decode(fields, connection.peer, *services)
    await services[type(request)](node, connection, request)
