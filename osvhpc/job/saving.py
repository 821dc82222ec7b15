"""An agent's part in suspending, checkpointing and resuming a job. job.steering leads each step,
so that no guest is saved before all have stopped, and none runs before all are loaded."""

from __future__ import annotations

import contextlib
from pathlib import Path

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import Identity
from osvhpc.guests import transfer
from osvhpc.guests.running import RunningGuest
from osvhpc.job import saves, state_files
from osvhpc.job.berth import Berth
from osvhpc.job.launch import together
from osvhpc.job.node import Node
from osvhpc.net.lines import Line, Message
from osvhpc.vm.machine import Machine

Seated = list[tuple[Berth, RunningGuest]]


async def _hold_berths(node: Node, stack: contextlib.AsyncExitStack) -> Seated:
    for berth in list(node.berths):
        if berth.suspended_in:
            raise OsvhpcError(f"job {node.job.id} is suspended", "`osvhpc resume` carries it on")
        await berth.changing.acquire()
        stack.callback(berth.release)
    return [(berth, berth.guest) for berth in node.berths if berth.guest]


async def _not_restartable(guest: RunningGuest, stack: contextlib.AsyncExitStack) -> str | None:
    """Why no later job could go on from this guest's state. If one could, its script is held."""
    if not guest.request.place.disks:
        return "its script runs on the host, and only a script in a Linux image can be saved"
    if guest.request.settings.vm.disk:
        return "its disk= would change after the save, under the guest's file system"
    if not await guest.plan.life.hold(guest.client):
        return "its script is reading from a terminal or a pipe"
    stack.push_async_callback(_release, guest)
    return None


async def _release(guest: RunningGuest) -> None:
    if guest.has_machine:
        with contextlib.suppress(OsvhpcError):
            await guest.plan.life.resumed(guest.client)


async def _stop(guest: RunningGuest) -> None:
    await guest.machine.execute("stop")
    await guest.ports.settle(guest.machine)


async def _write(berth: Berth, guest: RunningGuest, folder: Path, disks: bool) -> Message:
    files = await state_files.write(guest, folder / str(berth.number), disks=disks)
    base = {str(path): Identity.of(path)[1:3] for path in guest.plan.relies_on}
    place = {"name": berth.name, "number": berth.number, "files": files, "relies_on": base}
    return place | await transfer.describe(guest)


async def save(node: Node, line: Line, request: Message) -> None:
    line.break_on_silence()
    phase, folder = request["phase"], Path(request["folder"])
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(saves.abandon, folder)
        seated = await _hold_berths(node, stack)
        for berth, guest in seated:
            await transfer.require_portable(guest, berth.name)
        reasons = [await _not_restartable(guest, stack) for _, guest in seated]
        order = await line.ask(not_restartable=next(filter(None, reasons), None))
        for berth, guest in seated:
            stack.enter_context(berth.phase(phase))
            await stack.enter_async_context(transfer.undisturbed(guest))
        await together(_stop(guest) for _, guest in seated)
        await line.ask(stopped=True)
        written = await together(_write(*each, folder, order["disks"]) for each in seated)
        await line.ask(guests=written)
        for (berth, guest), entry in zip(seated, written, strict=True):
            if phase == "suspend":
                berth.suspended_in = folder, entry
                await guest.end_machine()
                berth.record("suspended")
            else:
                await transfer.go_on(guest)
    await line.send(done=True)


async def load(guest: RunningGuest, entry: Message, folder: Path) -> None:
    """Gives the guest's new QEMU the state in a save. If that fails, the QEMU is ended."""
    try:
        await transfer.make_ready(guest, entry)
        with (folder / entry["files"][state_files.STATE]["name"]).open("rb") as file:
            await transfer.take_state(guest, file.fileno())
    except BaseException:
        await guest.end_machine()
        raise


async def _load_again(berth: Berth, guest: RunningGuest) -> None:
    assert berth.suspended_in
    folder, entry = berth.suspended_in
    await state_files.verify(entry["files"], folder)
    guest.replace_machine(Machine(transfer.waiting_process(entry, berth.folder, guest.ports.ends)))
    await load(guest, entry, folder)


async def resume(node: Node, line: Line, _: Message) -> None:
    line.break_on_silence()
    async with node.resuming, contextlib.AsyncExitStack() as stack:
        seated = [
            (berth, berth.guest) for berth in node.berths if berth.guest and berth.suspended_in
        ]
        for berth, _guest in seated:
            stack.enter_context(berth.phase("resume"))
        try:
            await together(_load_again(*each) for each in seated)
            await line.ask(guests=len(seated))
        except BaseException:
            for _berth, guest in seated:
                await guest.end_machine()
            raise
        for berth, guest in seated:
            await transfer.wake(guest)
            berth.suspended_in = None
            berth.release()
            berth.record("running")
    await together(_release(guest) for _, guest in seated)
    await line.send(done=True)
