"""The agent of a launch that is a job by itself. It boots guests for those ranks, and then ends."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import time
from functools import partial
from pathlib import Path

from osvhpc.batch import hardware, sizing
from osvhpc.core.config import settings
from osvhpc.core.config.options import Settings
from osvhpc.guests.plan import Place
from osvhpc.job.agent import launch, provision
from osvhpc.job.agent.acceptor import Door, attend
from osvhpc.job.agent.context import Context
from osvhpc.job.agent.node import Node
from osvhpc.job.agent.preboot import Ahead
from osvhpc.job.agent.proxies import Member, Members
from osvhpc.job.state import ledger
from osvhpc.job.state.ledger import Job, Ledger
from osvhpc.job.state.run_folders import Workplace
from osvhpc.net.addresses import guest_name
from osvhpc.net.connections import Fields, Line

_FIRST_RANK_SECONDS = 120


def _open_ledger(members: Members, workplace: Workplace) -> tuple[Job, Ledger]:
    member = members.all[0]
    rank, (guest, vm, _) = member.rank, member.flags
    name = os.path.basename(rank.argv[0])
    job = Job(member.job, name, ledger.user(), rank.argv, rank.cwd, time.time(), guest=guest, vm=vm)
    book = Ledger.of(job.id)
    try:
        book.create()
        if not rank.world_rank:
            book.write_job(job)
    except OSError:
        if rank.world_size > len(members.all):
            raise
        book = Ledger(workplace.folder / "ledger")  # on one node, a read-only home is no obstacle
        book.create()
    return job, book


def _shapes(members: list[Member], chosen: Settings, undivided: int) -> tuple[sizing.Shape, ...]:
    """A vCPU stands for each CPU that a rank is bound to. I/O may have the launcher's others."""
    bindings = [member.rank.cpus for member in members]
    cpus = {cpu for binding in bindings for cpu in binding}
    is_bound = len(cpus) == 1 or any(len(binding) < len(cpus) for binding in bindings)
    chosen = chosen._replace(site=chosen.site._replace(host_cores=0))
    node = hardware.survey(os.sched_getaffinity(0) if chosen.vm.iocm else cpus)
    planned = sizing.plan(len(members), node, chosen, ours=is_bound, undivided=undivided)
    return planned[: len(members)]


def _plan(context: Context, members: Members, *, spans_nodes: bool) -> provision.NodePlan:
    chosen, bare = context.settings, provision.bare_machine(context, members.notify)
    sizing = provision.size(chosen, bare, partial(_shapes, members.all, chosen))
    places, seated = [], 0
    for index, shape in enumerate(sizing.guests):
        # No other guest has this rank, so the number is unique with no word between nodes.
        number = members.all[min(seated, len(members.all) - 1)].rank.world_rank + 1
        number = number if spans_nodes else index + 1
        places.append(Place(guest_name(context.name, index + 1), number, first=number == 1))
        seated += shape.slots
    return provision.plan(context, bare, sizing, places, spans_nodes=spans_nodes)


async def _serve(node: Node, line: Line, request: Fields) -> None:
    from osvhpc.job.agent import services  # slow to import, and most launches get no call

    await services.serve(services.OF_EVERY_AGENT, node, line, request)


async def _run(members: Members, workplace: Workplace, door: Path, ahead: Ahead) -> None:
    try:
        await members.gather()
    finally:
        door.unlink(missing_ok=True)
    first = members.all[0]
    # The launcher bound the first stand-in, and with it this process, to that rank's core.
    os.sched_setaffinity(
        0, {cpu for each in members.all for cpu in each.spare_cpus + each.rank.cpus}
    )
    chosen = settings.load(*first.flags)
    spans_nodes = first.rank.world_size > len(members.all)
    job, book = _open_ledger(members, workplace)
    context = Context(socket.gethostname(), job, book, chosen, workplace.folder)
    node = Node(context, workplace, _serve, tcp=spans_nodes, preboot=ahead.guess)
    try:
        node.open_slots(_plan(context, members, spans_nodes=spans_nodes))
        await launch.run(node, members)
        guest = node.slots[0].guest if len(node.slots) == 1 else None
        await node.vacate(orderly=True)
        if guest:
            await ahead.remember(
                guest.machine.process.spec, context.folder, boots_alike=guest.plan.boots_alike
            )
    except Exception as error:
        context.log("failure", message=str(error))
        raise
    finally:
        await node.close()
        ledger.trim()


async def serve(listener: socket.socket, door: Path, workplace: Workplace, ahead: Ahead) -> None:
    loop, this = asyncio.get_running_loop(), asyncio.current_task()
    assert this
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, this.cancel)
    arrivals: asyncio.Queue[Members] = asyncio.Queue()
    Door(listener, arrivals.put_nowait)

    async def run_and_tidy(members: Members) -> None:
        try:
            await _run(members, workplace, door, ahead)
        finally:
            workplace.close()

    with contextlib.suppress(asyncio.CancelledError, asyncio.TimeoutError):
        with ahead.while_launcher_lives(this.cancel):
            members = await asyncio.wait_for(arrivals.get(), _FIRST_RANK_SECONDS)
        await attend(members, run_and_tidy(members))
    if workplace.folder.exists():
        door.unlink(missing_ok=True)
