"""The agent of a one-shot job. It boots guests for one launch's ranks, and ends with them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import time
import zlib
from functools import partial
from pathlib import Path

from osvhpc.batch import hardware, sizing
from osvhpc.core.config import scope, settings
from osvhpc.core.config.options import Settings
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.processes import JOB_SIGNALS
from osvhpc.core.ranks import RankRequest
from osvhpc.guests import abilities
from osvhpc.guests.plan import Place
from osvhpc.job.agent.preboot import Preboot
from osvhpc.job.node import launch, provision, termination
from osvhpc.job.node.acceptor import Acceptor, run_for_proxies
from osvhpc.job.node.context import Context
from osvhpc.job.node.node import Node
from osvhpc.job.node.proxies import ProxyGroup, RankProxy
from osvhpc.job.protocol.rendezvous import ENDING_SIGNALS
from osvhpc.job.state import ledger
from osvhpc.job.state.ledger import Job, Ledger
from osvhpc.job.state.run_folders import RunFolder
from osvhpc.net.addresses import guest_name
from osvhpc.net.connections import Connection, Fields

_FIRST_RANK_SECONDS = 120


def _is_spawned(rank: RankRequest) -> bool:
    """Whether MPI_Comm_spawn started it."""
    return "OMPI_PARENT_PORT" in rank.env or rank.env.get("PMI_SPAWNED") == "1"


def _job_id(proxy: RankProxy) -> str:
    """Spawned ranks are a job of their own, whose id begins with their launch's."""
    if not _is_spawned(proxy.rank):
        return proxy.job
    world = proxy.rank.env.get("PMIX_NAMESPACE") or str(proxy.rank.pid)
    return f"{proxy.job}.{zlib.crc32(os.fsencode(world)):08x}"


def _require_reachable_parents(
    proxy: RankProxy, plan: provision.NodePlan, chosen: Settings
) -> None:
    """A guest on a job's network cannot be reached from another job."""
    if not _is_spawned(proxy.rank) or chosen.vm.fabric == "host":
        return
    if plan.slots[0].place.number or len(Ledger.of(proxy.job).guests()) > 1:
        raise OsvhpcError(
            "MPI_Comm_spawn cannot add ranks to a one-shot job that has several guests",
            "put `osvhpc job run` before a plain mpirun, or give --vm fabric=host",
        )


def _open_ledger(group: ProxyGroup, run_folder: RunFolder) -> tuple[Job, Ledger]:
    proxy = group.all[0]
    rank, (guest, vm, _) = proxy.rank, proxy.flags
    name = os.path.basename(rank.argv[0])
    job = Job(
        _job_id(proxy), name, ledger.user(), rank.argv, rank.cwd, time.time(), guest=guest, vm=vm
    )
    job_ledger = Ledger.of(job.id)
    try:
        job_ledger.create()
        if not rank.world_rank:
            job_ledger.write_job(job)
    except OSError:
        if rank.world_size > len(group.all):
            raise
        job_ledger = Ledger(
            run_folder.folder / "ledger"
        )  # on one node, a read-only home is no obstacle
        job_ledger.create()
    return job, job_ledger


def _shapes(group: list[RankProxy], chosen: Settings, undivided: int) -> tuple[sizing.Shape, ...]:
    """One vCPU for each CPU that a rank is bound to. `iocm` may use the launcher's other CPUs."""
    bindings = [proxy.rank.cpus for proxy in group]
    cpus = {cpu for binding in bindings for cpu in binding}
    is_bound = len(cpus) == 1 or any(len(binding) < len(cpus) for binding in bindings)
    chosen = chosen._replace(site=chosen.site._replace(host_cores=0))
    node = hardware.survey(os.sched_getaffinity(0) if chosen.vm.iocm else cpus)
    planned = sizing.plan(len(group), node, chosen, ours=is_bound, undivided=undivided)
    return planned[: len(group)]


def _plan(context: Context, group: ProxyGroup, *, spans_nodes: bool) -> provision.NodePlan:
    chosen, bare = context.settings, provision.bare_machine(context, group.notify)
    sizing = provision.size(chosen, bare, partial(_shapes, group.all, chosen))
    places, ranks_before = [], 0
    for index, shape in enumerate(sizing.guests):
        # No other guest has this rank, so its number is unique without asking other nodes.
        number = group.all[min(ranks_before, len(group.all) - 1)].rank.world_rank + 1
        number = number if spans_nodes else index + 1
        places.append(Place(guest_name(context.name, index + 1), number, first=number == 1))
        ranks_before += shape.slots
    return provision.plan(context, bare, sizing, places, spans_nodes=spans_nodes)


async def _serve(node: Node, connection: Connection, request: Fields) -> None:
    from osvhpc.job.agent import services  # slow to import, and most launches get no call

    await services.serve(services.OF_EVERY_AGENT, node, connection, request)


async def _launch(node: Node, group: ProxyGroup, run_folder: RunFolder) -> None:
    """Saving is slow to import, so that waits until a setting asks for it."""
    vm, job_ledger = node.settings.vm, node.context.ledger
    if not vm.checkpoint and not vm.restore:
        await launch.run(node, group)
        return
    from osvhpc.job.snapshot import periodic, restoring_ranks

    # The guests' own planner would refuse these only once it has been given ranks.
    abilities.vet(node.settings, scope.ONE_SHOT, lambda _: None)
    is_first = any(not proxy.rank.world_rank for proxy in group.all)
    with contextlib.ExitStack() as stack:
        if is_first and vm.checkpoint:
            saving = periodic.keep_saving(job_ledger, vm.checkpoint, group.warn)
            stack.callback(asyncio.create_task(saving).cancel)
        if vm.restore:
            await restoring_ranks.run(node, group, run_folder, vm.restore)
        else:
            await launch.run(node, group)
    if is_first and not group.status:
        await periodic.prune_after_launch(job_ledger)


async def _run(
    group: ProxyGroup, run_folder: RunFolder, socket_path: Path, preboot: Preboot
) -> None:
    try:
        await group.gather()
    finally:
        socket_path.unlink(missing_ok=True)
    first = group.all[0]
    # The launcher bound the first rank proxy to a core, and this process inherited that.
    os.sched_setaffinity(0, {cpu for each in group.all for cpu in each.spare_cpus + each.rank.cpus})
    chosen = settings.load(*first.flags)
    spans_nodes = first.rank.world_size > len(group.all)
    job, job_ledger = _open_ledger(group, run_folder)
    context = Context(socket.gethostname(), job, job_ledger, chosen, run_folder.folder)
    node = Node(context, run_folder, _serve, tcp=spans_nodes, preboot=preboot.guess)
    try:
        plan = _plan(context, group, spans_nodes=spans_nodes)
        _require_reachable_parents(first, plan, chosen)
        node.open_slots(plan)
        await _launch(node, group, run_folder)
        guest = node.slots[0].guest if len(node.slots) == 1 else None
        await node.vacate(orderly=True)
        if guest:
            await preboot.remember(
                guest.machine.process.spec, context.folder, boots_alike=guest.plan.boots_alike
            )
    except Exception as error:
        context.log("failure", message=str(error))
        raise
    finally:
        await node.close()
        ledger.trim()


async def serve(
    listener: socket.socket,
    socket_path: Path,
    run_folder: RunFolder,
    preboot: Preboot,
    stderr: int | None,
) -> None:
    """STDERR is that of `osvhpc mpirun`, if it started this agent."""
    loop, this = asyncio.get_running_loop(), asyncio.current_task()
    assert this
    arrivals: asyncio.Queue[ProxyGroup] = asyncio.Queue()
    group: ProxyGroup | None = None

    def on_signal(number: int) -> None:
        if number in ENDING_SIGNALS and group:
            termination.pass_on(number, group.all)
        elif number in ENDING_SIGNALS:
            this.cancel()

    def show(text: str) -> None:
        assert stderr is not None
        with contextlib.suppress(OSError):
            os.write(stderr, os.fsencode(f"osvhpc: {text}\n"))

    for number in JOB_SIGNALS:
        loop.add_signal_handler(number, on_signal, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    Acceptor(listener, arrivals.put_nowait)

    async def run_and_tidy(group: ProxyGroup) -> None:
        try:
            await _run(group, run_folder, socket_path, preboot)
        finally:
            run_folder.close()

    with contextlib.suppress(asyncio.CancelledError, asyncio.TimeoutError):
        with preboot.while_launcher_lives(this.cancel):
            group = await asyncio.wait_for(arrivals.get(), _FIRST_RANK_SECONDS)
        if stderr is not None:
            group.send_notices_to(show)
            group.front_end = os.getppid()
        await run_for_proxies(group, run_and_tidy(group))
    if run_folder.folder.exists():
        socket_path.unlink(missing_ok=True)
