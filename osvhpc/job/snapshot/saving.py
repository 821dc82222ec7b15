"""An agent's part in suspending, checkpointing and resuming a job. The coordinator leads each
step, so that no guest is saved before all have stopped, and none runs before all are loaded.
"""

from __future__ import annotations

import asyncio
import contextlib

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import Identity
from osvhpc.core.tasks import together
from osvhpc.guests import choose, transfer
from osvhpc.guests.running import RunningGuest
from osvhpc.job.node import launches
from osvhpc.job.node.node import Node
from osvhpc.job.node.slot import GuestSlot, Suspension
from osvhpc.job.node.slot_state import State
from osvhpc.job.protocol.common import Done, Proceed
from osvhpc.job.protocol.snapshot import (
    NO_RANKS,
    Checked,
    Loaded,
    NotYetError,
    ResumeGuests,
    SavedGuest,
    SaveGuests,
    StopGuests,
    StoppedError,
    Written,
)
from osvhpc.job.snapshot import saving_ranks, state_files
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
    """Why no later job could go on with the script in this guest. If one could, it is held."""
    if not guest.request.place.disks:
        return "ranks in a cloud disk are saved only with their script, under `osvhpc job run`"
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


class _Saving:
    """One node's part in one save. All that it has stopped goes on when STACK is closed."""

    def __init__(self, node: Node, request: SaveGuests, stack: contextlib.AsyncExitStack) -> None:
        self.node, self.request, self.stack = node, request, stack
        self.occupied: Placed = []
        self.writers: dict[GuestSlot, state_files.Writer] = {}
        self.ranks: list[saving_ranks.RankSaver] = []
        """One for each of the launcher's daemons on this node."""

    async def check(self) -> Checked:
        node, request = self.node, self.request
        self.occupied = await _hold_slots(node, self.stack)
        has_script = choose.has_own_system(node.settings)
        if not has_script and request.phase != "suspend":
            if reason := saving_ranks.obstacle(node):
                return Checked(reason)
            going = [each for each in launches.running() if not each.group.done.is_set()]
            busy = [slot for part in going for slot in part.blocks]
            self.occupied = [(slot, guest) for slot, guest in self.occupied if slot in busy]
            self.ranks = [
                saving_ranks.RankSaver(node, part, request.folder, request.earlier, self.stack)
                for part in going
            ]
        for slot, guest in self.occupied:
            await transfer.require_portable(guest, slot.name, stays=True)
        await self._prepare()
        count = len(self.occupied)
        if has_script:
            reasons = [await _not_restartable(guest, self.stack) for _, guest in self.occupied]
            return Checked(next(filter(None, reasons), None), count)
        if not self.ranks:
            return Checked(NO_RANKS if request.phase == "suspend" else None, count)
        group = [proxy for part in self.ranks for proxy in part.launch.group.all]
        return Checked(
            None, count, len(group), group[0].rank.world_size or 1, self.ranks[0].command
        )

    async def _prepare(self) -> None:
        for index, (slot, guest) in enumerate(self.occupied):
            self.writers[slot] = state_files.Writer(guest, self.request.folder / str(slot.number))
            await self.writers[slot].prepare(self.request.earlier, with_shared_memory=not index)
        for part in self.ranks:
            await part.prepare()
        if self.request.phase in ("checkpoint", "move"):
            await together(writer.write_memory() for writer in self.writers.values())

    async def stop(self) -> None:
        phase = "suspend" if self.request.phase == "suspend" else "checkpoint"
        for slot, guest in self.occupied:
            self.stack.enter_context(slot.phase(phase))
            if self.ranks:
                self.stack.push_async_callback(_release, guest)
            await self.stack.enter_async_context(transfer.undisturbed(guest))
        for part in self.ranks:
            await part.freeze()
        await together(_stop(guest) for _, guest in self.occupied)
        for part in self.ranks:
            await part.take()

    async def write(self, *, disks: bool) -> list[SavedGuest]:
        for part in self.ranks:
            await part.write()
        written = await together(_write(s, g, self.writers[s], disks) for s, g in self.occupied)
        for part in self.ranks:
            for (slot, _), entry in zip(self.occupied, written, strict=True):
                if slot in part.launch.blocks:
                    part.extend(slot, entry)
            await part.start_journal()
        return written

    async def finish(self, written: list[SavedGuest]) -> None:
        for (slot, guest), entry in zip(self.occupied, written, strict=True):
            if self.request.phase == "suspend":
                await guest.end_machine()
                slot.suspended(Suspension(self.request.folder, entry))
            else:
                await transfer.go_on(guest)

    async def end_job(self) -> None:
        node, job = self.node, self.node.context.job
        stopped = StoppedError(f"job {job.id} is saved and stopped", f"restore={job.id} goes on")
        node.context.log("stopped")
        await together(guest.end_machine() for _, guest in self.occupied)
        if job.system:  # its leader ends the script first, or that would go on to its next line
            node.fail(stopped)
            await asyncio.Future()
        for part in self.ranks:
            part.launch.group.notify(f"{stopped.message}; {stopped.hint}")
            part.end(stopped.status)

    async def end_launch(self) -> None:
        """For a move. The launcher sees its ranks succeed, and the slots are left empty."""
        await together(guest.end_machine() for _, guest in self.occupied)
        for part in self.ranks:
            await part.take_leave()
            part.end(0)


async def save(node: Node, connection: Connection, request: SaveGuests) -> None:
    connection.break_on_silence()
    async with contextlib.AsyncExitStack() as stack:
        saving = _Saving(node, request, stack)
        try:
            order = await messages.ask(connection, await saving.check(), StopGuests)
            await saving.stop()
            await messages.ask(connection, Done(), Proceed)
            written = await saving.write(disks=order.disks)
        except BaseException as error:
            saves.abandon(request.folder)  # later, the coordinator may be committing it
            if isinstance(error, Exception) and any(part.have_ended for part in saving.ranks):
                raise NotYetError(NO_RANKS) from None
            raise
        await messages.ask(connection, Written(written), Proceed)
        if request.phase == "stop":
            await messages.send(connection, Done())
            await saving.end_job()
            return
        await (saving.end_launch() if request.phase == "move" else saving.finish(written))
    await messages.send(connection, Done())


async def _load_again(slot: GuestSlot, guest: RunningGuest) -> None:
    assert slot.suspension
    folder, entry = slot.suspension
    await state_files.verify(entry["files"], folder)
    ends, memory = guest.ports.ends, guest.machine.process.proxy_memory
    guest.replace_machine(Machine(transfer.waiting_process(entry, slot.folder, ends, memory)))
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
