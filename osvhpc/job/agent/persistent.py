"""The agent of a persistent job. Its guests boot once, and serve every launch of the script."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any

from osvhpc.core import processes
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.tasks import together
from osvhpc.guests import choose
from osvhpc.job.agent import services
from osvhpc.job.node import launch, placement, termination
from osvhpc.job.node.acceptor import Acceptor, explain, run_for_proxies
from osvhpc.job.node.booting import Booter
from osvhpc.job.node.context import Context
from osvhpc.job.node.node import Node
from osvhpc.job.node.proxies import ProxyGroup
from osvhpc.job.protocol import rendezvous
from osvhpc.job.protocol.leader import Booted, Finish, Finished, LeadJob, Notice
from osvhpc.job.snapshot import health, restoring, restoring_ranks
from osvhpc.job.state import preemption, restores
from osvhpc.job.state.ledger import Ledger
from osvhpc.job.state.run_folders import RunFolder
from osvhpc.net import messages
from osvhpc.net.connections import Connection, ConnectionLostError

_LEADER_SECONDS = 600
_STOP_SECONDS = 3


async def _first_of(*work: Coroutine[Any, Any, object]) -> None:
    """Ends as the first of WORK to end, and cancels the rest."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


class _Agent:
    def __init__(self, placed: placement.Placement, run_folder: RunFolder) -> None:
        job, self.placed, self.run_folder = placed.job, placed, run_folder
        tcp = job.system != "local" or len(job.hosts or ()) > 1
        context = Context(placed.name, job, placed.ledger, placed.settings, run_folder.folder)
        serve = partial(services.serve, {**services.OF_EVERY_AGENT, LeadJob: self._serve_leader})
        self.node = Node(context, run_folder, serve, tcp=tcp, script=placed.script)
        self.node.in_background(health.watch(self.node))
        self.notices: list[str] = []
        self.over = asyncio.Event()
        self.leader: asyncio.Future[Connection] = asyncio.Future()
        self.launches: dict[ProxyGroup, asyncio.Task[None]] = {}
        self.booting = asyncio.create_task(self._boot())

    async def _boot(self) -> None:
        node, warn = self.node, self.notices.append
        node.open_slots(placement.plan(node.context, self.run_folder, warn))
        # If the script runs on the host, each of its mpirun lines shows its own notices later.
        notify = warn if choose.has_own_system(node.settings) else lambda _: None
        if node.settings.vm.restore and choose.has_own_system(node.settings):
            await together(restoring.restore(node, slot, notify) for slot in node.slots)
        elif node.slots:
            ranks_by_slot = dict.fromkeys(node.slots, (self.placed.script,))
            async with Booter(node, ranks_by_slot, None, notify, warn, idle=True).ready():
                pass

    async def _raise_failure(self) -> None:
        raise await self.node.first_failure()

    async def _finish(self, grace: float) -> None:
        if grace and self.launches:
            await asyncio.wait(self.launches.values(), timeout=grace)
        await self.node.vacate(orderly=True)

    def _show(self, text: str) -> None:
        """Guests are planned on other threads, which call this too."""

        async def send() -> None:
            with contextlib.suppress(ConnectionLostError):
                await messages.send(await self.leader, Notice(text))

        self.leader.get_loop().call_soon_threadsafe(self.node.in_background, send())

    async def _serve_leader(self, node: Node, connection: Connection, _: LeadJob) -> None:
        """The agent lasts as long as this connection."""
        if not self.leader.done():
            self.leader.set_result(connection)
        connection.break_on_silence()
        order = asyncio.create_task(messages.receive(connection, Finish))

        async def report() -> None:
            await self.booting
            guests = [(slot.number, slot.name, slot.provision.shape.slots) for slot in node.slots]
            await messages.send(connection, Booted(guests, self.notices))
            self.notices.clear()
            await asyncio.shield(order)

        try:
            order.add_done_callback(lambda _: self.booting.cancel())
            await _first_of(self._raise_failure(), report())
            # A guest may be stuck. The leader then gives up, and closes the connection.
            await _first_of(self._finish(order.result().grace), connection.read(1))
            await messages.send(connection, Finished(self.notices))
        except Exception as error:
            await connection.send_error(explain(error))
        finally:
            order.cancel()
            self.over.set()
            await asyncio.Future()  # the connection closes once all is cleaned up

    async def _run_launch(self, group: ProxyGroup) -> None:
        await group.gather()
        if group.all[0].rank.launched:
            group.send_notices_to(self._show)
        if folder := preemption.folder_of(self.node.context.ledger):
            for proxy in group.all:
                proxy.outlive_preemption(folder)
        await asyncio.shield(self.booting)
        settings = self.node.settings
        setting = None if choose.has_own_system(settings) else settings.vm.restore
        if job := restores.wanted(self.node.context.ledger, setting):
            await restoring_ranks.run(self.node, group, self.run_folder, job)
        else:
            await launch.run(self.node, group)

    def on_launch(self, group: ProxyGroup) -> None:
        self.launches[group] = asyncio.create_task(run_for_proxies(group, self._run_launch(group)))
        self.launches[group].add_done_callback(lambda _: self.launches.pop(group))

    def on_other(self, connection: socket.socket, message: tuple[Any, ...]) -> None:
        """A second agent asks whether this one can serve in its place, or an epilogue stops it.
        Any other caller ends this agent, and sees its connection close once the agent is gone."""
        with contextlib.suppress(OSError):
            if message == ("offer", self.placed.fingerprint()) and not self.leader.done():
                self.node.announce()
                connection.send(rendezvous.pack("accepted"))
            elif message:
                connection.detach()
                self.node.fail(OsvhpcError(f"the agent on {self.node.name} was told to stop"))
                self.over.set()

    async def run(self) -> None:
        def give_up() -> None:
            if not self.leader.done():
                self.over.set()

        def on_signal(number: int) -> None:
            """What is sent to the whole job is for the script and its ranks, and the leader ends
            the agent after them."""
            if number not in (signal.SIGTERM, signal.SIGHUP):
                return
            give_up()
            termination.pass_on(number, [proxy for group in self.launches for proxy in group.all])

        loop = asyncio.get_running_loop()
        loop.call_later(_LEADER_SECONDS, give_up)
        for number in processes.JOB_SIGNALS:
            loop.add_signal_handler(number, on_signal, number)
        await self.over.wait()
        tasks = [self.booting, *self.launches.values()]
        await asyncio.gather(*[task for task in tasks if task.cancel()], return_exceptions=True)
        await self.node.vacate(orderly=False)


async def _serve(
    placed: placement.Placement, listener: socket.socket, run_folder: RunFolder
) -> None:
    agent = _Agent(placed, run_folder)
    Acceptor(listener, agent.on_launch, agent.on_other)
    try:
        await agent.run()
    finally:
        # A launcher's daemon that has lost its connection would wait for a long time.
        for pid in processes.descendants(os.getpid()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        run_folder.close()
        os._exit(0)


def serve(placed: placement.Placement) -> None:
    """Becomes the node's agent, unless a prologue has started one with the same plan."""
    key = rendezvous.job_key(placed.job.id)
    while True:
        connection, listener = rendezvous.connect(key, stay=True)
        assert connection
        with connection:
            if listener:
                break
            connection.sendall(rendezvous.pack("offer", placed.fingerprint()))
            if rendezvous.receive(connection)[0]:
                return
    processes.adopt_orphans()
    run_folder = RunFolder()
    run_folder.reclaim_later(Path(rendezvous.socket_path(key)))
    asyncio.run(_serve(placed, listener, run_folder))


def stop(job: str) -> bool:
    """Ends this node's agent for JOB, and says whether there was one."""
    connection, _ = rendezvous.connect(rendezvous.job_key(job), stay=False)
    if connection:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(10 * _STOP_SECONDS)
            connection.sendall(rendezvous.pack("stop"))
            connection.recv(1)
    return bool(connection)


def main(folder: Path, not_on: str) -> None:
    try:
        ledger = Ledger(folder)
        job = ledger.job()
        name = placement.own_name([host for host, _ in job.hosts or ()])
        if name and name != not_on:
            placement.take_environment(job)
            serve(placement.Placement(name, job, ledger))
    except Exception as error:
        sys.stderr.write(explain(error).render())
        sys.exit(OsvhpcError.status)
