"""A job's part of one node: its berths, its switch, and the port on which other nodes call."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

from osvhpc.batch import hardware
from osvhpc.batch.shapes import Shape
from osvhpc.core import limits
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.options import Settings
from osvhpc.core.ranks import RankRequest
from osvhpc.guests.plan import REST_PORT, Place
from osvhpc.guests.running import RunningGuest
from osvhpc.job import equipment, services
from osvhpc.job.berth import Berth
from osvhpc.job.door import explain
from osvhpc.job.folders import Workplace
from osvhpc.job.ledger import Job, Ledger
from osvhpc.job.members import Member
from osvhpc.job.sampling import Sampler
from osvhpc.net import addresses, lines
from osvhpc.net.switch import Switch
from osvhpc.vm import accel, qemu
from osvhpc.vm.process import Process
from osvhpc.vm.spec import MOST_PORTS, MachineSpec

_LASTING_PORTS = 16


class Node:
    script: RankRequest
    """In a job that has one, what guests are booted for before any rank comes."""

    def __init__(
        self,
        name: str,
        job: Job,
        ledger: Ledger,
        settings: Settings,
        workplace: Workplace,
        *,
        tcp: bool,
    ) -> None:
        self.name, self.job, self.ledger, self.settings = name, job, ledger, settings
        self.workplace, self.folder = workplace, workplace.folder
        self.berths: list[Berth] = []
        self.ranks: dict[int, Member] = {}
        """Those that are running, by pid."""
        self.early: Process | None = None
        """A guest that was booted on a guess."""
        self.failed: asyncio.Future[OsvhpcError] = asyncio.Future()
        """Gets the first fault that should end a whole job."""
        self.resuming = asyncio.Lock()
        self._background: set[asyncio.Task[None]] = set()
        self.prepared = hardware.prepared(settings.site.hook_folder, job.batch_id or job.id)
        self.switch = Switch(self._locate, self._dial)
        self.sampler = Sampler(self)
        self.services = dict(services.ALL)
        host = name if lines.same_host(name, socket.gethostname()) else socket.gethostname()
        self.listener = lines.Listener(host, self.folder / "agent", self._serve, tcp=tcp)
        workplace.reclaim_later(ledger.agent_path(name))
        if job.system != "prologue":  # no leader may find that agent before the job adopts it
            self.announce()

    def announce(self) -> None:
        self.ledger.announce(self.name, self.listener.address)

    def log(self, event: str, **facts: object) -> None:
        self.ledger.log(self.name, event, **facts)

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)

    async def _serve(self, line: lines.Line, request: lines.Message) -> None:
        try:
            await self.services[request["do"]](self, line, request)
        except Exception as error:
            raise explain(error) from None

    def _locate(self, number: int) -> str | None:
        found = self.ledger.locate(number)
        return found.node if found and found.node != self.name else None

    async def _dial(self, node: str) -> socket.socket:
        found = next(guest for guest in self.ledger.guests() if guest.node == node)
        return (await lines.call(found.agent, "frames")).socket

    def _require_usable(self) -> None:
        limits.require_host(self.settings.site, self.name)
        if self.prepared.error:
            raise OsvhpcError(
                f"the prologue on {self.name} failed: {self.prepared.error}",
                "tell the site's administrator",
            )

    def bare_machine(self, notify: Callable[[str], None]) -> MachineSpec:
        self._require_usable()
        for ignored in self.settings.notices:
            notify(ignored)
        program = os.path.abspath(qemu.find_qemu(self.settings.qemu))
        accelerator, notice = accel.choose(program, self.settings.accel)
        if notice:
            notify(notice)
        return MachineSpec(program, accelerator, 1, 0, 0)

    def add_berths(
        self, bare: MachineSpec, shapes: Sequence[Shape], places: Sequence[Place], *, wired: bool
    ) -> None:
        """WIRED ones are on the job's network."""
        for index, (shape, place) in enumerate(zip(shapes, places, strict=True)):
            most = min(max(4 * shape.slots, _LASTING_PORTS), MOST_PORTS)
            machine = replace(
                bare,
                vcpus=shape.vcpus,
                ram=shape.ram,
                ports=most if place.lasting else REST_PORT + shape.slots,
                io_threads=len(shape.io_cpus),
                numa_node=shape.numa_node,
                shared_memory=equipment.shared_memory(self, len(shapes)),
            )
            if wired:
                machine = equipment.wired(self, machine, place.number, index)
            on_network = replace(place, number=place.number if wired else 0)
            self.berths.append(berth := Berth(self, place.number, shape, on_network, machine))
            berth.record("idle")

    def berth(self, name: str) -> Berth:
        for berth in self.berths:
            if berth.name == name:
                return berth
        raise OsvhpcError(f"{self.name} has no guest {name}", "`osvhpc ps` shows where guests are")

    def name_of(self, guest: int) -> str:
        return addresses.guest_name(self.name, guest)

    def take_early(self, wanted: MachineSpec) -> Process | None:
        early, self.early = self.early, None
        if early and not self.settings.vm.ram and early.spec.ram * 0.9 < wanted.ram:
            wanted = replace(wanted, ram=early.spec.ram)  # the free memory is never quite the same
        if early and early.spec != wanted:
            early.kill()
            return None
        return early

    def fail(self, error: OsvhpcError) -> None:
        if not self.failed.done():
            self.log("failure", message=error.message)
            self.failed.set_result(error)

    def on_lost(self, guest: RunningGuest) -> None:
        if self.job.system and any(berth.guest is guest for berth in self.berths):
            self.fail(guest.failure("run", guest.lost.result()))

    async def vacate(self, *, orderly: bool) -> None:
        ends = (berth.vacate(orderly=orderly) for berth in self.berths)
        for outcome in await asyncio.gather(*ends, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def close(self) -> None:
        self.sampler.close()
        await self.listener.close()
        await self.vacate(orderly=False)
        if self.early:
            self.early.kill()
