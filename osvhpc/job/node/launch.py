"""One launcher's ranks on one node: assigned to guests, started, and followed to their end."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Iterable

from osvhpc.batch.sizing import shares
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.tasks import in_thread, together
from osvhpc.guests import abilities, proxy_program
from osvhpc.guests.running import RunningGuest
from osvhpc.job.node import termination
from osvhpc.job.node.booting import Assignment, Booter
from osvhpc.job.node.node import Node
from osvhpc.job.node.proxies import ProxyGroup, RankProxy
from osvhpc.job.node.slot import GuestSlot


def _blocks(group: list[RankProxy], counts: Iterable[int]) -> list[list[RankProxy]]:
    rest = iter(group)
    return [list(itertools.islice(rest, count)) for count in counts]


def _assign_slots(node: Node, group: list[RankProxy]) -> dict[GuestSlot, list[RankProxy]]:
    """Ranks go to the guest that their daemon was started for, or else in blocks to all guests."""
    if name := group[0].guest:
        return {node.slot(name): group}
    if not node.slots:
        raise OsvhpcError(
            f"the job has no guest on {node.name}", "start ranks with mpirun's own list of hosts"
        )
    counts = shares(len(group), [slot.provision.shape.slots for slot in node.slots])
    blocks = zip(node.slots, _blocks(group, counts), strict=True)
    return {slot: block for slot, block in blocks if block}


def _facts(block: list[RankProxy]) -> dict[str, object]:
    return {"program": block[0].rank.argv[0], "pids": [proxy.rank.pid for proxy in block]}


async def _start(assignment: Assignment, block: list[RankProxy]) -> RunningGuest:
    slot, guest = assignment.slot, assignment.slot.guest
    assert guest
    bounce_buffer = [each.fileno() for each in [guest.machine.process.bounce_buffer] if each]
    with slot.phase("start", **_facts(block)):
        program = await in_thread(proxy_program.build)
        for proxy, fields in zip(block, assignment.plan.ranks, strict=True):
            restored = slot.take_restored()
            port, connection = (0, restored) if restored else await guest.open_connection()
            with connection:
                proxy.start(program, [connection.fileno(), *bounce_buffer])
            if port:
                await guest.start_rank(fields, port)
    return guest


async def run(node: Node, group: ProxyGroup) -> None:
    first = group.all[0]
    ranks_by_slot = {
        slot: [proxy.rank for proxy in block]
        for slot, block in _assign_slots(node, group.all).items()
    }
    setting = abilities.setting_for_rank(first.rank, first.flags[0])

    async def follow(slot: GuestSlot, guest: RunningGuest, block: list[RankProxy]) -> None:
        with slot.phase("run", **_facts(block)), node.sampler.accounting(slot, block):
            await guest.during("run", group.done.wait())

    def log_end() -> None:
        if group.status or group.done.is_set():  # or the launcher has killed the rank proxies
            node.context.log("launch-end", status=group.status)

    with contextlib.ExitStack() as stack:
        stack.callback(log_end)
        async with Booter(node, ranks_by_slot, setting, group.notify, group.warn).ready() as found:
            slots = [each.slot for each in found]
            for slot in slots:
                stack.enter_context(slot.occupied())
            blocks = _blocks(group.all, (len(each.request.ranks) for each in found))
            for slot, block in zip(slots, blocks, strict=True):
                for proxy in block:
                    watch = asyncio.create_task(termination.end_if_undeliverable(slot, proxy))
                    stack.callback(watch.cancel)
            guests = await together(map(_start, found, blocks))
        await together(map(follow, slots, guests, blocks))
