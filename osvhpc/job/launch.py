"""One launcher's ranks on one node: seated in guests, started, and followed to their end."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Coroutine, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from osvhpc.batch.shapes import shares
from osvhpc.core.errors import OsvhpcError
from osvhpc.guests.plan import GuestPlan
from osvhpc.guests.running import RunningGuest
from osvhpc.job.berth import Berth
from osvhpc.job.members import Member, Members
from osvhpc.job.node import Node

T = TypeVar("T")


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like asyncio.gather, but the first failure ends the rest."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _seat(node: Node, members: list[Member]) -> list[tuple[Berth, list[Member]]]:
    """In the guest that their daemon stands for, or else in blocks over all the node's guests."""
    if name := members[0].guest:
        return [(node.berth(name), members)]
    if not node.berths:
        raise OsvhpcError(
            f"the job has no guest on {node.name}", "start ranks with mpirun's own list of hosts"
        )
    counts = shares(len(members), [berth.shape.slots for berth in node.berths])
    rest = iter(members)
    blocks = [list(itertools.islice(rest, count)) for count in counts]
    return [(berth, block) for berth, block in zip(node.berths, blocks, strict=True) if block]


async def _run_in(berth: Berth, block: list[Member], members: Members) -> None:
    ranks = [member.rank for member in block]
    request = berth.request(ranks, members.notify, block[0].flags[0])
    request = replace(request, split=len(block) < len(members.all))
    facts = {"program": ranks[0].argv[0], "pids": [rank.pid for rank in ranks]}

    async def start(guest: RunningGuest, plan: GuestPlan) -> None:
        window = [each.fileno() for each in [guest.machine.process.window] if each]
        with berth.phase("start", **facts):
            for member, fields in zip(block, plan.ranks, strict=True):
                member.open_line = guest.open_line
                berth.node.ranks[member.rank.pid] = member
                restored, berth.waiting_line = berth.waiting_line, None
                port, line = (0, restored) if restored else await guest.open_line()
                with line:
                    member.tell("go", port, fds=[line.fileno(), *window])
                if port:
                    await guest.start_rank(fields, port)

    async with berth.hosting(request, start) as guest:
        with berth.phase("run", **facts), berth.node.sampler.accounting(berth, block):
            await guest.during("run", members.done.wait())


async def run(node: Node, members: Members) -> None:
    try:
        seated = _seat(node, members.all)
        await together(_run_in(berth, block, members) for berth, block in seated)
    finally:
        for member in members.all:
            with contextlib.suppress(KeyError):
                del node.ranks[member.rank.pid]
    node.log("launch-end", status=next(filter(None, (each.status for each in members.all)), 0))
