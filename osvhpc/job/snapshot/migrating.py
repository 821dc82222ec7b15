"""Moves a running guest from one node's agent to another's.

The guest is the old node's until the new one has all its state, so a move that fails costs nothing.
Rank proxies stay on the old node, whose agent forwards their connections to the new one.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time

from osvhpc.batch.sizing import Shape
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.tasks import together
from osvhpc.guests import abilities, transfer
from osvhpc.guests.running import RunningGuest
from osvhpc.job.node import network, provision
from osvhpc.job.node.booting import assign
from osvhpc.job.node.node import Node
from osvhpc.job.node.slot import GuestSlot
from osvhpc.job.node.slot_state import State
from osvhpc.job.protocol.common import Done, Proceed
from osvhpc.job.protocol.migration import (
    ForgetGuest,
    HoldConnection,
    Moved,
    ReceiveGuest,
    ReceiveSlot,
    SendGuest,
    SendSlot,
    StateLoaded,
)
from osvhpc.job.snapshot import health
from osvhpc.net import connections, messages
from osvhpc.net.connections import Connection
from osvhpc.net.messages import Message
from osvhpc.runtime.abi.wire import REST_PORT
from osvhpc.vm import spec, state
from osvhpc.vm.machine import Machine
from osvhpc.vm.process import Process

_LEAST_RAM = 32 << 20
_held: dict[str, dict[int | None, socket.socket]] = {}
"""By move, the connection for each port, and that for the guest's state."""


async def hold(_: Node, connection: Connection, request: HoldConnection) -> None:
    await messages.send(connection, Done())
    _held.setdefault(request.move, {})[request.port] = connection.hand_on()


async def forget(node: Node, connection: Connection, request: ForgetGuest) -> None:
    node.switch.forget(request.number)
    await messages.send(connection, Done())


def _refuse_immovable(
    node: Node,
    slot: GuestSlot,
) -> None:
    vm, without = node.settings.vm, "run the job without it"
    ties = (
        (
            slot.provision.machine.shared_memory or node.whole,
            "unclot",
            "run the job with unclot=false",
        ),
        (vm.vrdma and not network.verbs_adapter(node.settings), "vrdma", without),
        (vm.fs_type == "ramdisk" and slot.provision.place.disks, "fs_type=ramdisk", without),
    )
    for holds, key, cure in ties:
        if holds:
            raise OsvhpcError(f"{slot.name} is tied to its node by {key}", cure)


async def _forward_connections(
    slot: GuestSlot, guest: RunningGuest, control: Connection, remote: dict[int, Connection]
) -> None:
    """Lasts as long as the ranks that were running at the move."""
    far = {port: connection.hand_on() for port, connection in remote.items()}
    splices = [connections.splice(guest.ports.ends[port], end) for port, end in far.items()]
    forwarding = asyncio.create_task(together(splices))
    try:
        await slot.until_vacant()
    finally:
        forwarding.cancel()
        await asyncio.wait([forwarding])
        for end in (control.socket, *far.values(), *(each.socket for each in remote.values())):
            end.close()
        await guest.close()


async def _send_state(guest: RunningGuest, control: Connection, stream: Connection) -> float:
    """Returns, with the time at which the guest stopped, once the other node has all of it."""

    async def send() -> float:
        with stream, stream.hand_on() as plain:
            await state.start_sending(guest.machine, plain.fileno(), live=True)
        await state.reach(guest.machine, "pre-switchover")
        stopped = time.monotonic()
        await guest.ports.settle(guest.machine)
        await state.switch_over(guest.machine)
        return stopped

    async def await_peer() -> float:
        await messages.receive(control, StateLoaded)
        return 0

    return max(await together([send(), await_peer()]))


async def _hand_over(node: Node, slot: GuestSlot, guest: RunningGuest, request: SendGuest) -> float:
    move = os.urandom(8).hex()
    with contextlib.ExitStack() as unless_moved:

        async def call(message: Message) -> Connection:
            connection = unless_moved.enter_context(await messages.call(request.to, message))
            await messages.receive(connection, Done)
            return connection

        async with transfer.undisturbed(guest):
            ports = set(guest.ports.ends) - {REST_PORT}
            remote = {port: await call(HoldConnection(move, port)) for port in ports}
            stream = await call(HoldConnection(move, None))
            control = await call(
                ReceiveGuest(
                    move,
                    slot.number,
                    slot.provision.place,
                    slot.provision.shape.slots,
                    origin=node.name,
                    alone=request.alone,
                    setting=abilities.setting_to_repeat(guest.plan, guest.request.settings),
                    description=await transfer.describe(guest),
                )
            )
            for connection in (control, stream):
                connection.break_on_silence()
            stopped = await _send_state(guest, control, stream)
        unless_moved.pop_all()
    node.move_out(slot)
    await guest.end_machine()
    node.in_background(_forward_connections(slot, guest, control, remote))
    try:
        await messages.ask(control, Proceed(), Done)
    except OsvhpcError as error:
        node.fail(OsvhpcError(f"{slot.name} was lost in its move: {error.message}"))
        raise
    node.switch.forget(slot.number)
    return time.monotonic() - stopped


async def _hand_over_slot(node: Node, slot: GuestSlot, request: SendSlot) -> None:
    given, guest = slot.provision, slot.guest
    identity = await state.identity(guest.machine) if request.trial and guest else None
    offer = ReceiveSlot(
        *(slot.number, given.place, given.shape.slots, node.name, request.alone, request.trial),
        *(spec.to_json(given.machine), identity),
    )
    with await messages.call(request.to, offer) as connection:
        await messages.receive(connection, Done)
    if not request.trial:
        await slot.vacate(orderly=False)
        node.move_out(slot)
        node.switch.forget(slot.number)


async def send_slot(node: Node, connection: Connection, request: SendSlot) -> None:
    slot = node.slot(request.guest)
    _refuse_immovable(node, slot)
    if not request.trial:
        await slot.until_vacant()
    async with slot.working(State.MOVING):
        await _hand_over_slot(node, slot, request)
    await messages.send(connection, Done())


async def send(node: Node, connection: Connection, request: SendGuest) -> None:
    slot = node.slot(request.guest)
    async with slot.working(State.MOVING):
        _refuse_immovable(node, slot)
        guest, has_ranks = slot.guest, slot.has_ranks
        if not guest or (guest.plan.lifecycle.has_file_proxy and not has_ranks):
            await _hand_over_slot(node, slot, SendSlot(slot.name, request.to, request.alone, False))
            await messages.send(connection, Moved(0))
            return
        await transfer.require_portable(guest, slot.name)
        with slot.phase("migrate", to=request.to.host) as facts:
            facts["pause"] = pause = await _hand_over(node, slot, guest, request)
    await messages.send(connection, Moved(pause, has_ranks))


def _slot_for(
    node: Node, request: ReceiveGuest | ReceiveSlot, saved: spec.MachineSpec
) -> GuestSlot:
    if health.is_failing(node.settings):
        raise OsvhpcError(f"{node.name} is marked as failing", "choose another node")
    if request.alone and any(each.came_from != request.origin for each in node.slots):
        raise OsvhpcError(f"{node.name} is no longer spare", "choose another node")
    context = node.context
    bare = provision.bare_machine(context, lambda _: None)
    machine = bare._replace(vcpus=saved.vcpus, ram=saved.ram, ports=saved.ports)
    if saved.lan:
        machine = provision.wired(context, machine, request.number, len(node.slots))
    cpus = tuple(sorted(os.sched_getaffinity(0)))
    shape = Shape(request.slots, saved.vcpus, saved.ram, cpus, False, (), None)
    given = provision.Provision(request.number, shape, request.place, machine)
    return GuestSlot(context, node, given, came_from=request.origin)


async def receive_slot(node: Node, connection: Connection, request: ReceiveSlot) -> None:
    slot = _slot_for(node, request, spec.from_json(request.machine))
    if request.identity:
        bare = provision.bare_machine(node.context, lambda _: None)
        idle = bare._replace(vcpus=1, ram=_LEAST_RAM, ports=REST_PORT)
        machine = Machine(Process(idle, slot.folder, "none"))
        try:
            await machine.attach()
            await state.require_alike(machine, request.identity)
        finally:
            await machine.close()
    if not request.trial:
        node.move_in(slot)
        slot.publish("idle")
        node.switch.forget(slot.number)
    await messages.send(connection, Done())


async def _load(guest: RunningGuest, control: Connection, stream: socket.socket) -> None:
    """Returns once the guest is this node's. It fails at once if the source gives up."""

    async def take() -> None:
        with stream:
            await transfer.take_state(guest, stream.fileno())
        await messages.send(control, StateLoaded())

    async def await_peer() -> None:
        await messages.receive(control, Proceed)

    await together([take(), await_peer()])


async def receive(node: Node, control: Connection, request: ReceiveGuest) -> None:
    assert node.script
    held, described = _held.pop(request.move), request.description
    control.break_on_silence()
    async with contextlib.AsyncExitStack() as starting:
        async with contextlib.AsyncExitStack() as unless_moved:
            for each in held.values():
                unless_moved.enter_context(each)
            slot = _slot_for(node, request, spec.from_json(described["machine"]))
            await starting.enter_async_context(slot.working(State.STARTING))
            given, script = slot.provision, [node.script]
            found = await assign(
                node, slot, given, script, request.setting, lambda _: None, idle=True
            )
            here = {"qemu": given.machine.qemu, "lan": given.machine.lan, **spec.UNPLACED}
            ends = {port: end for port, end in held.items() if port is not None}
            process = transfer.waiting_process(described, slot.folder, ends, **here)
            guest = slot.adopt(found.request, found.plan, process)
            unless_moved.push_async_callback(guest.close)
            await transfer.make_ready(guest, described)
            await messages.send(control, Done())
            await _load(guest, control, held[None])
            unless_moved.pop_all()
        node.move_in(slot)
        await transfer.wake(guest)
        slot.publish("running")
        node.switch.forget(slot.number)
    with slot.occupied(), contextlib.suppress(connections.ConnectionLostError):
        await messages.send(control, Done())
        await found.plan.lifecycle.resumed(guest.client)
        await control.read(1)
