"""Starts a later job's guest from where an earlier job's was saved."""

from __future__ import annotations

import shutil
import socket
from functools import partial

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.files import Identity
from osvhpc.core.tasks import in_thread
from osvhpc.guests import transfer
from osvhpc.guests.plan import GuestPlan, GuestRequest
from osvhpc.job.node.booting import Notify, assign
from osvhpc.job.node.node import Node
from osvhpc.job.node.slot import GuestSlot
from osvhpc.job.node.slot_state import State
from osvhpc.job.protocol.snapshot import SavedGuest
from osvhpc.job.snapshot import state_files
from osvhpc.job.state import saves
from osvhpc.job.state.saves import Save
from osvhpc.runtime.abi.wire import REST_PORT
from osvhpc.vm import spec

_AS_BEFORE = "submit the job as before, with restore= added"


def _entry(save: Save, slot: GuestSlot, plan: GuestPlan) -> SavedGuest:
    if not save.restartable:
        raise UsageError(
            f"the save of job {save.job} belongs to that job alone",
            "only a script that runs in a Linux image can go on in a later job",
        )
    entries = {entry["number"]: entry for entry in save.guests}
    if entries.keys() != {number for _, number, _ in slot.provision.place.guests}:
        message = (
            f"job {save.job} had {len(entries)} guests, or had them on another number of nodes"
        )
        raise UsageError(message, _AS_BEFORE)
    entry = entries[slot.number]
    if {str(path): list(Identity.of(path)[1:3]) for path in plan.relies_on} != entry["relies_on"]:
        raise OsvhpcError(
            f"job {save.job} ran on {', '.join(entry['relies_on'])} as it was then",
            f"{_AS_BEFORE}, and with the image unchanged",
        )
    if (entry["machine"]["lan"] or {}).get("kind") != (plan.machine.lan and plan.machine.lan.kind):
        raise UsageError(f"job {save.job} had another fabric", _AS_BEFORE)
    return entry


async def _load(slot: GuestSlot, request: GuestRequest, plan: GuestPlan) -> None:
    save = saves.find(request.settings.vm.restore or "")
    entry, planned = _entry(save, slot, plan), plan.machine
    with slot.phase("resume"):
        await state_files.verify(entry["files"], save.folder)
        for number, disk in enumerate(planned.disks):
            if file := entry["files"].get(str(number)):
                await in_thread(partial(shutil.copyfile, save.folder / file["name"], disk.path))
        here = {"qemu": planned.qemu, "disks": planned.disks, "lan": planned.lan, **spec.UNPLACED}
        ends, to_script = {}, None
        for port in set(entry["ports"]) - {REST_PORT}:
            to_script, ends[port] = socket.socketpair()
        process = transfer.waiting_process(entry, slot.folder, ends, **here)
        guest = slot.adopt(request, plan, process, to_script)
        await state_files.load(guest, entry, save.folder)
        await transfer.wake(guest)
        await guest.during("resume", plan.lifecycle.resumed(guest.client), guest.limit)
    slot.publish("running")


async def restore(node: Node, slot: GuestSlot, notify: Notify) -> None:
    assert node.script
    async with slot.working(State.STARTING):
        found = await assign(node, slot, slot.provision, [node.script], None, notify, idle=True)
        await _load(slot, found.request, found.plan)
