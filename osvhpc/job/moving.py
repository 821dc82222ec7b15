"""Moves a running guest from one node's agent to another's.

The guest is the old node's until the new one has all its state, so a move that fails costs nothing.
Ranks' stand-ins stay where their launcher put them, and their lines are carried to the new node.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from dataclasses import asdict, replace
from pathlib import Path

from osvhpc.batch.shapes import Shape
from osvhpc.core.errors import OsvhpcError
from osvhpc.guests import transfer
from osvhpc.guests.plan import REST_PORT, Place
from osvhpc.guests.running import RunningGuest
from osvhpc.job import equipment, health
from osvhpc.job.berth import Berth
from osvhpc.job.launch import together
from osvhpc.job.node import Node
from osvhpc.net import lines
from osvhpc.net.lines import Line, Message
from osvhpc.vm import spec, state

_STATE = "state"
_parked: dict[str, socket.socket] = {}


async def park(_: Node, line: Line, request: Message) -> None:
    """Keeps a line for the move whose control line names it."""
    _parked[request["name"]] = line.socket.dup()
    await line.send(parked=True)


async def forget(node: Node, line: Line, request: Message) -> None:
    node.switch.forget(request["number"])
    await line.send(done=True)


def _refuse_fixtures(berth: Berth, guest: RunningGuest) -> None:
    machine, vm = guest.machine.spec, berth.node.settings.vm
    ties = {
        "unclot": machine.shared_memory,
        "vrdma": vm.vrdma,
        "fs_type=ramdisk": vm.fs_type == "ramdisk" and berth.place.disks,
    }
    for key in filter(ties.get, ties):
        raise OsvhpcError(f"{berth.name} is tied to its node by {key}", "run the job without it")


async def _carry(berth: Berth, guest: RunningGuest, control: Line, far: dict[int, Line]) -> None:
    """Lasts as long as the ranks that were running at the move."""
    splices = [lines.splice(guest.ports.ends[port], line.socket) for port, line in far.items()]
    carrying = asyncio.create_task(together(splices))
    try:
        await berth.vacant.wait()
    finally:
        carrying.cancel()
        await asyncio.wait([carrying])
        for line in (control, *far.values()):
            line.socket.close()
        await guest.close()


async def _send_state(guest: RunningGuest, control: Line, stream: Line) -> float:
    """Returns, with the time at which the guest stopped, once the other node has all of it."""

    async def send() -> float:
        with stream:
            await state.start_sending(guest.machine, stream.socket.fileno(), live=True)
        await state.reach(guest.machine, "pre-switchover")
        stopped = time.monotonic()
        await guest.ports.settle(guest.machine)
        await state.switch_over(guest.machine)
        return stopped

    async def hear() -> float:
        await control.receive()
        return 0

    return max(await together([send(), hear()]))


async def _hand_over(berth: Berth, guest: RunningGuest, request: Message) -> float:
    node, target, ticket = berth.node, lines.Address(*request["to"]), os.urandom(8).hex()
    with contextlib.ExitStack() as unless_moved:

        async def call(do: str, **fields: object) -> Line:
            line = unless_moved.enter_context(await lines.call(target, do, **fields))
            await line.receive()
            return line

        async with transfer.undisturbed(guest):
            ports = set(guest.ports.ends) - {REST_PORT}
            far = {port: await call("park", name=f"{ticket} {port}") for port in ports}
            stream = await call("park", name=f"{ticket} {_STATE}")
            place = {
                name: str(value) if isinstance(value, Path) else value
                for name, value in asdict(berth.place).items()
            }
            facts = {
                "number": berth.number,
                "place": place,
                "slots": berth.shape.slots,
                "origin": node.name,
            }
            facts |= {
                "ticket": ticket,
                "wanted": guest.request.settings.guest,
                "alone": request["alone"],
            }
            control = await call("take", **facts, **await transfer.describe(guest))
            for line in (control, stream):
                line.break_on_silence()
            stopped = await _send_state(guest, control, stream)
        unless_moved.pop_all()
    node.berths.remove(berth)
    await guest.end_machine()
    node.in_background(_carry(berth, guest, control, far))
    try:
        await control.ask(go=True)
    except OsvhpcError as error:
        node.fail(OsvhpcError(f"{berth.name} was lost in its move: {error.message}"))
        raise
    node.switch.forget(berth.number)
    return time.monotonic() - stopped


async def send(node: Node, line: Line, request: Message) -> None:
    berth = node.berth(request["guest"])
    if berth.suspended_in:
        raise OsvhpcError(f"{berth.name} is suspended", "resume the job first")
    async with berth.changing:
        if not (guest := node.berth(berth.name).guest):
            raise OsvhpcError(f"{berth.name} is not running", "try again once it has booted")
        _refuse_fixtures(berth, guest)
        await transfer.require_portable(guest, berth.name)
        with berth.phase("migrate", to=request["to"][0]) as facts:
            facts["pause"] = await _hand_over(berth, guest, request)
    await line.send(pause=facts["pause"])


def _berth_for(node: Node, request: Message) -> Berth:
    if health.is_failing(node.settings):
        raise OsvhpcError(f"{node.name} is marked as failing", "choose another node")
    if request["alone"] and any(each.came_from != request["origin"] for each in node.berths):
        raise OsvhpcError(f"{node.name} is no longer spare", "choose another node")
    given, saved = request["place"], spec.from_json(request["machine"])
    folders = {name: given[name] and Path(given[name]) for name in ("common", "disks")}
    place = Place(**given | folders | {"guests": tuple(map(tuple, given["guests"]))})
    machine = replace(
        node.bare_machine(lambda _: None), vcpus=saved.vcpus, ram=saved.ram, ports=saved.ports
    )
    if saved.lan:
        machine = equipment.wired(node, machine, request["number"], len(node.berths))
    cpus = tuple(sorted(os.sched_getaffinity(0)))
    shape = Shape(request["slots"], saved.vcpus, saved.ram, cpus, False, (), None)
    berth = Berth(node, request["number"], shape, place, machine)
    berth.came_from = request["origin"]
    return berth


async def take(node: Node, control: Line, request: Message) -> None:
    names = [name for name in _parked if name.startswith(request["ticket"])]
    parked = {name.split()[1]: _parked.pop(name) for name in names}
    control.break_on_silence()
    async with contextlib.AsyncExitStack() as unless_moved:
        for each in parked.values():
            unless_moved.enter_context(each)
        berth = _berth_for(node, request)
        wish = berth.request([node.script], lambda _: None, request["wanted"])
        plan = await berth.prepare(wish := replace(wish, idle=True))
        here = {"qemu": berth.machine.qemu, "lan": berth.machine.lan, "numa_node": None}
        ends = {int(port): end for port, end in parked.items() if port != _STATE}
        process = transfer.waiting_process(request, berth.folder, ends, **here)
        guest = berth.install(wish, plan, process)
        unless_moved.push_async_callback(guest.close)
        await transfer.make_ready(guest, request)
        await control.send(ready=True)
        hung_up = asyncio.create_task(control.receive())
        unless_moved.callback(hung_up.cancel)

        async def load() -> None:
            with parked[_STATE] as stream:
                await transfer.take_state(guest, stream.fileno())
            await control.send(loaded=True)

        async def hear() -> None:
            await hung_up

        await together([load(), hear()])
        unless_moved.pop_all()
    node.berths.append(berth)
    await transfer.wake(guest)
    berth.record("running")
    node.switch.forget(berth.number)
    with berth.occupied(), contextlib.suppress(lines.LineError):
        await control.send(running=True)
        await plan.life.resumed(guest.client)
        await control.read(1)
