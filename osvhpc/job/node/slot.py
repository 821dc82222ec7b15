"""A guest's place on its node. One guest has it at a time, and serves launch after launch."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple, Protocol

from osvhpc.batch.sizing import Shape
from osvhpc.core.errors import OsvhpcError
from osvhpc.guests.plan import GuestPlan, GuestRequest, ReplanError
from osvhpc.guests.running import RunningGuest
from osvhpc.job.node.context import Context
from osvhpc.job.node.provision import Provision
from osvhpc.job.node.slot_state import RefusedError, SlotLifecycle, State
from osvhpc.job.state.ledger import GuestLocation
from osvhpc.net.connections import Address
from osvhpc.vm.machine import Machine
from osvhpc.vm.process import Process
from osvhpc.vm.qemu import CONSOLE_LOG
from osvhpc.vm.spec import MachineSpec


class Owner(Protocol):
    """What a slot needs of its node."""

    @property
    def address(self) -> Address: ...

    def take_preboot(self, wanted: MachineSpec) -> Process | None: ...

    async def attend(self, slot: GuestSlot, machine: Machine, shape: Shape) -> None: ...

    def on_lost(self, slot: GuestSlot, guest: RunningGuest) -> None: ...


class Suspension(NamedTuple):
    folder: Path
    """That of the save that has the guest."""
    entry: dict[str, Any]
    """The guest's entry there."""


class GuestSlot:
    def __init__(
        self, context: Context, owner: Owner, provision: Provision, came_from: str = ""
    ) -> None:
        self._context, self._owner = context, owner
        self.provision: Final = provision
        self.number: Final = provision.number
        self.name: Final = provision.place.name
        self.folder: Final = context.folder / self.name
        self.came_from: Final = came_from
        """The node that its guest has moved from."""
        self.folder.mkdir(0o700, exist_ok=True)
        self._lifecycle = SlotLifecycle()
        self._guest: RunningGuest | None = None
        self._suspension: Suspension | None = None
        self._restored: socket.socket | None = None
        self._launches = 0
        self._vacant = asyncio.Event()
        self._vacant.set()

    @property
    def state(self) -> State:
        return self._lifecycle.state

    @property
    def guest(self) -> RunningGuest | None:
        return self._guest

    @property
    def suspension(self) -> Suspension | None:
        return self._suspension

    @property
    def has_ranks(self) -> bool:
        return bool(self._launches)

    @contextlib.asynccontextmanager
    async def working(self, work: State) -> AsyncIterator[None]:
        """Has the slot to itself, for STARTING, SAVING or MOVING."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._lifecycle.working(work))
            except RefusedError as refusal:
                if refusal.state is State.GONE:
                    raise OsvhpcError(f"{self.name} has just moved", "try again") from None
                raise OsvhpcError(
                    f"job {self._context.job.id} is suspended", "`osvhpc resume` carries it on"
                ) from None
            try:
                yield
            finally:
                if work is State.STARTING:
                    self._lifecycle.end_in(State.RUNNING if self._guest else State.IDLE)

    @contextlib.asynccontextmanager
    async def resuming(self) -> AsyncIterator[bool]:
        """Has the slot to itself if it is suspended, and says whether it is."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._lifecycle.working(State.RESUMING))
                suspended = True
            except RefusedError:
                suspended = False
            yield suspended

    def suspended(self, suspension: Suspension) -> None:
        self._lifecycle.end_in(State.SUSPENDED)
        self._suspension = suspension
        self.publish("suspended")

    def resumed(self) -> None:
        self._lifecycle.end_in(State.RUNNING)
        self._suspension = None
        self.publish("running")

    def moved_away(self) -> None:
        self._lifecycle.end_in(State.GONE)

    def publish(self, state: str) -> None:
        """Tells `osvhpc ps` and other nodes' switches where the guest is."""
        context, kind = self._context, self._guest.plan.title if self._guest else ""
        found = GuestLocation(
            self.name, self.number, context.name, self._owner.address, kind, state
        )
        with contextlib.suppress(OSError):
            context.ledger.place(found)

    @contextlib.contextmanager
    def phase(self, name: str, **facts: object) -> Iterator[dict[str, object]]:
        began = time.monotonic()
        try:
            yield facts
        finally:
            seconds = time.monotonic() - began
            self._context.log("phase", guest=self.name, phase=name, seconds=seconds, **facts)

    def _install(
        self, request: GuestRequest, plan: GuestPlan, process: Process, shape: Shape
    ) -> RunningGuest:
        self._guest = RunningGuest(
            request, plan, process, lambda machine: self._owner.attend(self, machine, shape)
        )
        return self._guest

    def _report_loss(self, guest: RunningGuest) -> None:
        guest.lost.add_done_callback(lambda _: self._owner.on_lost(self, guest))

    def adopt(
        self,
        request: GuestRequest,
        plan: GuestPlan,
        process: Process,
        restored: socket.socket | None = None,
    ) -> RunningGuest:
        """Takes a QEMU that is to load a guest's state. RESTORED leads to that guest's script."""
        guest = self._install(request, plan, process, self.provision.shape)
        self._report_loss(guest)
        self._restored = restored
        return guest

    def take_restored(self) -> socket.socket | None:
        """The connection of a restored script, which waits for its new rank proxy."""
        restored, self._restored = self._restored, None
        return restored

    async def _boot_once(
        self, request: GuestRequest, plan: GuestPlan, process: Process, shape: Shape
    ) -> RunningGuest:
        guest = self._install(request, plan, process, shape)
        self.publish("booting")
        try:
            await guest.boot()
            if not request.idle:
                await guest.admit(plan)
        except BaseException:
            await self.vacate(orderly=False)
            # The error names a copy. The next boot must not be blamed for what this one printed.
            with contextlib.suppress(OSError):
                os.truncate(self.folder / CONSOLE_LOG, 0)
            raise
        return guest

    async def boot(self, request: GuestRequest, plan: GuestPlan, shape: Shape) -> None:
        """Boots a guest on SHAPE's CPUs, and readies it for the request's ranks. A failure here
        is the caller's to handle; only later ones end the job."""
        with self.phase("boot", kind=plan.title):
            process = self._owner.take_preboot(plan.machine) or Process(plan.machine, self.folder)
            try:
                guest = await self._boot_once(request, plan, process, shape)
            except ReplanError:
                raise
            except OsvhpcError:
                if process.booted:
                    process.booted.unlink(missing_ok=True)  # damaged, or saved with other firmware
                elif process.qemu.returncode == -signal.SIGSEGV and plan.boots_harmlessly:
                    request.notify(f"QEMU crashed while {self.name} was booting; booting it again")
                else:
                    raise
                process = Process(plan.machine, self.folder)
                guest = await self._boot_once(request, plan, process, shape)
        self._report_loss(guest)
        self.publish("running")

    async def vacate(self, *, orderly: bool) -> None:
        guest, self._guest = self._guest, None
        if guest:
            self._context.log(
                "guest-end",
                guest=self.name,
                accel=guest.machine.spec.accel,
                peak_memory=guest.machine.process.peak_memory(),
            )
            await (guest.finish() if orderly else guest.close())

    async def until_vacant(self) -> None:
        await self._vacant.wait()

    @contextlib.contextmanager
    def occupied(self) -> Iterator[None]:
        """Lasts while a launch has ranks here."""
        self._launches += 1
        self._vacant.clear()
        try:
            yield
        finally:
            self._launches -= 1
            if not self._launches:
                self._vacant.set()
