"""The agent of a job that has a script. Its guests boot once, and serve every launch."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from osvhpc.core import processes
from osvhpc.core.errors import OsvhpcError
from osvhpc.guests import choose
from osvhpc.job import health, launch, rendezvous, siting
from osvhpc.job.berth import Berth
from osvhpc.job.door import Door, attend, explain
from osvhpc.job.folders import Workplace
from osvhpc.job.ledger import Ledger
from osvhpc.job.members import Members
from osvhpc.job.node import Node
from osvhpc.net.lines import Line, Message

_LEADER_SECONDS = 600
_FAREWELL_SECONDS = 3


class _Agent:
    def __init__(self, site: siting.Site, workplace: Workplace) -> None:
        job, self.site = site.job, site
        tcp = job.system != "local" or len(job.hosts or ()) > 1
        self.node = Node(site.name, job, site.ledger, site.settings, workplace, tcp=tcp)
        self.node.services["lead"] = self._be_led
        self.node.script = site.script
        self.node.in_background(health.watch(self.node))
        self.notices: list[str] = []
        self.over = asyncio.Event()
        self.led = asyncio.Event()
        self.launches: dict[Members, asyncio.Task[None]] = {}
        self.booting = asyncio.create_task(self._boot())

    async def _boot_one(self, berth: Berth) -> None:
        request = berth.request([self.node.script], lambda _: None, None)
        if choose.has_own_system(self.site.settings):
            request = replace(request, notify=self.notices.append)
        async with berth.changing:
            plan = await berth.prepare(request := replace(request, idle=True))
            if self.site.settings.vm.restore:
                from osvhpc.job import restoring

                await restoring.restore(berth, request, plan)
            else:
                await berth.boot(request, plan)

    async def _boot(self) -> None:
        siting.furnish(self.node, self.site, self.notices.append)
        await launch.together(self._boot_one(berth) for berth in self.node.berths)

    async def _unless_failed(self, work: Coroutine[Any, Any, Any]) -> None:
        async def failure() -> None:
            raise await asyncio.shield(self.node.failed)

        tasks = [asyncio.create_task(failure()), asyncio.create_task(work)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _be_led(self, node: Node, line: Line, _: Message) -> None:
        """The agent lasts as long as this line."""
        self.led.set()
        line.break_on_silence()
        order = asyncio.create_task(line.receive())

        async def report() -> None:
            await self.booting
            guests = [[berth.number, berth.name, berth.shape.slots] for berth in node.berths]
            await line.send(guests=guests, notices=self.notices)
            self.notices.clear()
            await asyncio.shield(order)

        try:
            order.add_done_callback(lambda _: self.booting.cancel())
            await self._unless_failed(report())
            await node.vacate(orderly=True)
            await line.send(notices=self.notices)
        except Exception as error:
            await line.send_error(explain(error))
        finally:
            order.cancel()
            self.over.set()
            await asyncio.Future()  # the line closes once all is cleaned up

    async def _run_launch(self, members: Members) -> None:
        await members.gather()
        await asyncio.shield(self.booting)
        await launch.run(self.node, members)

    def on_launch(self, members: Members) -> None:
        self.launches[members] = asyncio.create_task(attend(members, self._run_launch(members)))
        self.launches[members].add_done_callback(lambda _: self.launches.pop(members))

    def on_other(self, line: socket.socket, message: tuple[Any, ...]) -> None:
        """Those who end the agent keep their line, and see it close when the agent is gone."""
        with contextlib.suppress(OSError):
            if message == ("offer", self.site.fingerprint()) and not self.led.is_set():
                self.node.announce()
                line.send(rendezvous.pack("accepted"))
            elif message:
                line.detach()
                self.node.fail(OsvhpcError(f"the agent on {self.node.name} was told to stop"))
                self.over.set()

    async def run(self) -> None:
        def give_up() -> None:
            if not self.led.is_set():
                self.over.set()

        def on_signal(number: int) -> None:
            self.node.fail(OsvhpcError(f"the agent on {self.node.name} got signal {number}"))
            asyncio.get_running_loop().call_later(0.1, self.over.set)

        loop = asyncio.get_running_loop()
        loop.call_later(_LEADER_SECONDS, give_up)
        for number in (signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, on_signal, number)
        # What a terminal or a batch system sends to the whole job is for the script and its ranks.
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
            loop.add_signal_handler(number, lambda: None)
        await self.over.wait()
        tasks = [self.booting, *self.launches.values()]
        await asyncio.gather(*[task for task in tasks if task.cancel()], return_exceptions=True)
        await self.node.vacate(orderly=False)


async def _serve(site: siting.Site, listener: socket.socket, workplace: Workplace) -> None:
    agent = _Agent(site, workplace)
    Door(listener, agent.on_launch, agent.on_other)
    try:
        await agent.run()
    finally:
        # A launcher's daemon that has lost its link would wait for a long time.
        for pid in processes.descendants(os.getpid()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        workplace.close()
        os._exit(0)


def serve(site: siting.Site) -> None:
    """Becomes the node's agent, unless a prologue has started one with the same plan."""
    key = rendezvous.job_key(site.job.id)
    while True:
        line, listener = rendezvous.knock(key, stay=True)
        assert line
        with line:
            if listener:
                break
            line.sendall(rendezvous.pack("offer", site.fingerprint()))
            if rendezvous.receive(line)[0]:
                return
    processes.adopt_orphans()
    workplace = Workplace()
    workplace.reclaim_later(Path(rendezvous.door(key)))
    asyncio.run(_serve(site, listener, workplace))


def stop(job: str) -> bool:
    """Ends this node's agent for JOB, and says whether there was one."""
    line, _ = rendezvous.knock(rendezvous.job_key(job), stay=False)
    if line:
        with line, contextlib.suppress(OSError):
            line.settimeout(10 * _FAREWELL_SECONDS)
            line.sendall(rendezvous.pack("stop"))
            line.recv(1)
    return bool(line)


def main(folder: Path, not_on: str) -> None:
    try:
        book = Ledger(folder)
        job = book.job()
        name = siting.own_name([host for host, _ in job.hosts or ()])
        if name and name != not_on:
            siting.take_environment(job)
            serve(siting.Site(name, job, book))
    except Exception as error:
        sys.stderr.write(explain(error).render())
        sys.exit(OsvhpcError.status)
