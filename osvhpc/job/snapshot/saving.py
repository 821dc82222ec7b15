"""An agent's part in suspending, checkpointing and resuming a job. The coordinator leads each
step, so that no guest is saved before all have stopped, and none runs before all are loaded.
"""

from __future__ import annotations

import contextlib

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import Identity
from osvhpc.core.tasks import together
from osvhpc.guests import transfer
from osvhpc.guests.running import RunningGuest
from osvhpc.job.node.node import Node
from osvhpc.job.node.slot import GuestSlot, Suspension
from osvhpc.job.node.slot_state import State
from osvhpc.job.protocol.common import Done, Proceed
from osvhpc.job.protocol.snapshot import (
    Checked,
    Loaded,
    ResumeGuests,
    SavedGuest,
    SaveGuests,
    StopGuests,
    Written,
)
from osvhpc.job.snapshot import state_files
from osvhpc.job.state import saves
from osvhpc.net import messages
from osvhpc.net.connections import Connection
from osvhpc.vm.machine import Machine

Placed = list[tuple[GuestSlot, RunningGuest]]


async def _hold_slots(node: Node, stack: contextlib.AsyncExitStack) -> Placed:
    for slot in (slots := node.slots):
        await stack.enter_async_context(slot.working(State.SAVING))
    return [(slot, slot.guest) for slot in slots if slot.guest]


async def _not_restartable(guest: RunningGuest, stack: contextlib.AsyncExitStack) -> str | None:
    """Why no later job could go on from this guest's state. If one could, its script is held."""
    if not guest.request.place.disks:
        return "its script runs on the host, and only a script in a Linux image can be saved"
    if guest.request.settings.vm.disk:
        return "its disk= would change after the save, under the guest's file system"
    if not await guest.plan.lifecycle.hold(guest.client):
        return "its script is reading from a terminal or a pipe"
    stack.push_async_callback(_release, guest)
    return None


async def _release(guest: RunningGuest) -> None:
    if guest.has_machine:
        with contextlib.suppress(OsvhpcError):
            await guest.plan.lifecycle.resumed(guest.client)


async def _stop(guest: RunningGuest) -> None:
    await guest.machine.execute("stop")
    await guest.ports.settle(guest.machine)


async def _write(
    slot: GuestSlot, guest: RunningGuest, writer: state_files.Writer, disks: bool
) -> SavedGuest:
    files = await writer.write(disks=disks)
    base = {str(path): Identity.of(path)[1:3] for path in guest.plan.relies_on}
    place = {"name": slot.name, "number": slot.number, "files": files, "relies_on": base}
    return place | await transfer.describe(guest)


async def save(node: Node, connection: Connection, request: SaveGuests) -> None:
    connection.break_on_silence()
    phase, folder = request.phase, request.folder
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(saves.abandon, folder)
        occupied = await _hold_slots(node, stack)
        for slot, guest in occupied:
            await transfer.require_portable(guest, slot.name, stays=True)
        writers = {slot: state_files.Writer(g, folder / str(slot.number)) for slot, g in occupied}
        for index, writer in enumerate(writers.values()):
            await writer.prepare(request.earlier, with_shared_memory=not index)
        if phase == "checkpoint":
            await together(writer.write_memory() for writer in writers.values())
        reasons = [await _not_restartable(guest, stack) for _, guest in occupied]
        order = await messages.ask(
            connection, Checked(next(filter(None, reasons), None)), StopGuests
        )
        for slot, guest in occupied:
            stack.enter_context(slot.phase(phase))
            await stack.enter_async_context(transfer.undisturbed(guest))
        await together(_stop(guest) for _, guest in occupied)
        await messages.ask(connection, Done(), Proceed)
        written = await together(_write(s, g, writers[s], order.disks) for s, g in occupied)
        await messages.ask(connection, Written(written), Proceed)
        for (slot, guest), entry in zip(occupied, written, strict=True):
            if phase == "suspend":
                await guest.end_machine()
                slot.suspended(Suspension(folder, entry))
            else:
                await transfer.go_on(guest)
    await messages.send(connection, Done())


async def _load_again(slot: GuestSlot, guest: RunningGuest) -> None:
    assert slot.suspension
    folder, entry = slot.suspension
    await state_files.verify(entry["files"], folder)
    guest.replace_machine(Machine(transfer.waiting_process(entry, slot.folder, guest.ports.ends)))
    await state_files.load(guest, entry, folder)


async def resume(node: Node, connection: Connection, _: ResumeGuests) -> None:
    connection.break_on_silence()
    async with contextlib.AsyncExitStack() as stack:
        occupied: Placed = []
        for slot in node.slots:
            if await stack.enter_async_context(slot.resuming()) and slot.guest:
                occupied.append((slot, slot.guest))
                stack.enter_context(slot.phase("resume"))
        try:
            await together(_load_again(*each) for each in occupied)
            await messages.ask(connection, Loaded(len(occupied)), Proceed)
        except BaseException:
            for _slot, guest in occupied:
                await guest.end_machine()
            raise
        for slot, guest in occupied:
            await transfer.wake(guest)
            slot.resumed()
    await together(_release(guest) for _, guest in occupied)
    await messages.send(connection, Done())
