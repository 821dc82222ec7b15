"""A guest's place on its node. One guest has it at a time, and serves launch after launch."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from osvhpc.batch.shapes import Shape
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.ranks import RankRequest
from osvhpc.guests import choose, layout
from osvhpc.guests.plan import GuestPlan, GuestRequest, Place
from osvhpc.guests.running import RunningGuest
from osvhpc.job.ledger import Whereabouts
from osvhpc.vm.machine import Machine
from osvhpc.vm.process import Process
from osvhpc.vm.spec import MachineSpec

if TYPE_CHECKING:
    from osvhpc.job.node import Node

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """Unlike asyncio.to_thread, the agent need not wait for it if the job ends first."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


class Berth:
    def __init__(
        self, node: Node, number: int, shape: Shape, place: Place, machine: MachineSpec
    ) -> None:
        self.node, self.number, self.shape, self.place = node, number, shape, place
        self.machine = machine
        """What a guest of any kind has here."""
        self.name, self.folder = place.name, node.folder / place.name
        self.folder.mkdir(0o700, exist_ok=True)
        self.guest: RunningGuest | None = None
        self.changing = asyncio.Lock()
        """Held while a guest boots, takes in ranks, or is saved or moved."""
        self.waiting_line: socket.socket | None = None
        """That of a restored script, which waits for its new stand-in."""
        self.suspended_in: tuple[Path, dict[str, Any]] | None = None
        """The save that has its guest, and the guest's entry there."""
        self.came_from = ""
        """The node that its guest has moved from."""
        self._launches = 0
        self.vacant = asyncio.Event()
        self.vacant.set()

    def release(self) -> None:
        """While its guest is suspended, the berth stays locked."""
        if not self.suspended_in:
            self.changing.release()

    def record(self, state: str) -> None:
        kind, node = self.guest.plan.title if self.guest else "", self.node
        with contextlib.suppress(OSError):
            node.ledger.place(
                Whereabouts(self.name, self.number, node.name, node.listener.address, kind, state)
            )

    @contextlib.contextmanager
    def phase(self, name: str, **facts: object) -> Iterator[dict[str, object]]:
        began = time.monotonic()
        try:
            yield facts
        finally:
            seconds = time.monotonic() - began
            self.node.log("phase", guest=self.name, phase=name, seconds=seconds, **facts)

    def request(
        self, ranks: Sequence[RankRequest], notify: Callable[[str], None], kind: str | None
    ) -> GuestRequest:
        shape, settings = self.shape, self.node.settings
        others = [cpu for each in self.node.berths if each != self for cpu in each.shape.cpus]
        crowded = not set(shape.cpus).isdisjoint(others)
        seats = layout.plan([rank.cpus for rank in ranks], shape.vcpus, shape.cpus, crowded=crowded)
        settings = settings._replace(guest=kind or settings.guest)
        return GuestRequest(
            tuple(ranks), settings, seats, self.machine, self.place, self.folder, notify
        )

    async def prepare(self, request: GuestRequest) -> GuestPlan:
        with self.phase("compose"):
            return await in_thread(lambda: choose.prepare(request))

    async def wire(self, machine: Machine) -> None:
        with self.node.sampler.following(self, machine):
            await self._join(machine)
            await asyncio.Future()

    async def _join(self, machine: Machine) -> None:
        shape = self.shape
        own = [{shape.cpus[vcpu % len(shape.cpus)]} for vcpu in range(machine.spec.vcpus)]
        vcpus = own if shape.pinned else [set(shape.cpus)] * machine.spec.vcpus
        with contextlib.suppress(OsvhpcError, OSError):  # QEMU has ended, which is reported
            await machine.pin(vcpus, shape.io_cpus or shape.cpus)
        if machine.spec.lan and machine.spec.lan.kind == "switch":
            await self.node.switch.carry_guest(self.number, machine.process.lan)

    def install(self, request: GuestRequest, plan: GuestPlan, process: Process) -> RunningGuest:
        self.guest = guest = RunningGuest(request, plan, process, self.wire)
        guest.lost.add_done_callback(lambda _: self.node.on_lost(guest))
        return guest

    async def _boot(self, request: GuestRequest, plan: GuestPlan, process: Process) -> RunningGuest:
        guest = self.install(request, plan, process)
        self.record("booting")
        try:
            await guest.boot()
        except BaseException:
            await self.vacate(orderly=False)
            raise
        return guest

    async def boot(self, request: GuestRequest, plan: GuestPlan) -> RunningGuest:
        with self.phase("boot", kind=plan.title):
            process = self.node.take_early(plan.machine) or Process(plan.machine, self.folder)
            try:
                guest = await self._boot(request, plan, process)
            except OsvhpcError:
                if process.booted:
                    process.booted.unlink(missing_ok=True)  # damaged, or saved with other firmware
                elif process.qemu.returncode == -signal.SIGSEGV and plan.boots_harmlessly:
                    request.notify(f"QEMU crashed while {self.name} was booting; booting it again")
                else:
                    raise
                guest = await self._boot(request, plan, Process(plan.machine, self.folder))
        self.record("running")
        return guest

    async def vacate(self, *, orderly: bool) -> None:
        guest, self.guest = self.guest, None
        if guest:
            self.node.log(
                "guest-end",
                guest=self.name,
                accel=guest.machine.spec.accel,
                peak_memory=guest.machine.process.peak_memory(),
            )
            await (guest.finish() if orderly else guest.close())

    async def _ready(self, request: GuestRequest) -> tuple[RunningGuest, GuestPlan]:
        plan = await self.prepare(request)
        guest = self.guest
        if guest and self._launches and guest.plan.serves_all and not plan.serves_all:
            quiet = replace(request, settings=request.settings._replace(guest="linux"))
            plan = await self.prepare(quiet)  # so only one kind of launch ever waits for another
        if guest and guest.plan.title == plan.title:
            return guest, plan
        if guest and self._launches:
            request.notify(f"waiting for the ranks in the {guest.plan.title} guest to end")
            await self.vacant.wait()
        await self.vacate(orderly=True)
        return await self.boot(request, plan), plan

    @contextlib.contextmanager
    def occupied(self) -> Iterator[None]:
        self._launches += 1
        self.vacant.clear()
        try:
            yield
        finally:
            self._launches -= 1
            if not self._launches:
                self.vacant.set()

    @contextlib.asynccontextmanager
    async def hosting(
        self, request: GuestRequest, start: Callable[[RunningGuest, GuestPlan], Awaitable[None]]
    ) -> AsyncIterator[RunningGuest]:
        """STARTs ranks in a guest that suits them, booted now if the one that is here does not."""
        with contextlib.ExitStack() as stack:
            async with self.changing:
                if self not in self.node.berths:
                    raise OsvhpcError(f"{self.name} has just moved", "start the ranks again")
                guest, plan = await self._ready(request)
                stack.enter_context(self.occupied())
                await guest.admit(plan)
                await start(guest, plan)
            yield guest
