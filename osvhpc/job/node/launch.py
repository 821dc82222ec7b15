"""One launcher's ranks on one node: assigned to guests, started, and followed to their end."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

from osvhpc.batch.sizing import shares
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.tasks import in_thread, together
from osvhpc.guests import abilities, proxy_program
from osvhpc.guests.freezer import Freezer
from osvhpc.guests.running import RunningGuest
from osvhpc.job.node import launches, termination
from osvhpc.job.node.booting import Assignment, Booter
from osvhpc.job.node.launches import Launch
from osvhpc.job.node.node import Node
from osvhpc.job.node.proxies import ProxyGroup, RankProxy
from osvhpc.job.node.slot import GuestSlot
from osvhpc.job.proxy import starter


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


def facts(block: list[RankProxy]) -> dict[str, object]:
    return {"program": block[0].rank.argv[0], "pids": [proxy.rank.pid for proxy in block]}


def connect(
    proxy: RankProxy, program: Path, guest: RunningGuest, port: int, connection: socket.socket
) -> None:
    """Makes PROXY the native PROGRAM, behind one of the guest's serial ports."""
    memory = guest.machine.process.proxy_memory.descriptors
    proxy.port, options = port, guest.plan.proxy_options
    proxy.start(program, [connection.fileno(), *memory], options)


async def _start(assignment: Assignment, block: list[RankProxy]) -> None:
    slot, guest = assignment.slot, assignment.slot.guest
    assert guest
    with slot.phase("start", **facts(block)):
        program = await in_thread(proxy_program.build)
        if block[0].rank.launched and not os.path.exists(place := starter.place()):
            await in_thread(lambda: proxy_program.install_starter(Path(place)))
        for proxy, fields in zip(block, assignment.plan.ranks, strict=True):
            restored = slot.take_restored()
            port, connection = (0, restored) if restored else await guest.open_connection()
            with connection:
                proxy.freezer = Freezer(proxy.rank.env if proxy.rank.launched else {})
                connect(proxy, program, guest, port, connection)
            if port:
                await guest.start_rank(fields, port)


@contextlib.contextmanager
def attending(launch: Launch) -> Iterator[None]:
    """Enter it while the launch's slots are STARTING, so that no save finds half of it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(launches.listed(launch))
        for slot, block in launch.blocks.items():
            stack.enter_context(slot.occupied())
            for proxy in block:
                watch = asyncio.create_task(termination.end_if_undeliverable(slot, proxy))
                stack.callback(watch.cancel)
                stack.callback(proxy.close_freezer)
        yield


async def follow(node: Node, launch: Launch) -> None:
    """Returns once its ranks have ended."""

    async def in_guest(slot: GuestSlot, block: list[RankProxy]) -> None:
        guest = slot.guest
        assert guest
        with slot.phase("run", **facts(block)), node.sampler.accounting(slot, block):
            await guest.during("run", launch.group.done.wait())

    await together(itertools.starmap(in_guest, launch.blocks.items()))


def log_end(node: Node, group: ProxyGroup) -> None:
    if group.status or group.done.is_set():  # or the launcher has killed the rank proxies
        node.context.log("launch-end", status=group.status)


async def run(node: Node, group: ProxyGroup) -> None:
    first = group.all[0]
    ranks_by_slot = {
        slot: [proxy.rank for proxy in block]
        for slot, block in _assign_slots(node, group.all).items()
    }
    setting = abilities.setting_for_rank(first.rank, first.flags[0])
    with contextlib.ExitStack() as stack:
        stack.callback(log_end, node, group)
        async with Booter(node, ranks_by_slot, setting, group.notify, group.warn).ready() as found:
            blocks = _blocks(group.all, (len(each.request.ranks) for each in found))
            by_slot = {each.slot: block for each, block in zip(found, blocks, strict=True)}
            launch = launches.fresh(group, by_slot, node.context.folder)
            stack.enter_context(attending(launch))
            await together(map(_start, found, blocks))
        await follow(node, launch)
