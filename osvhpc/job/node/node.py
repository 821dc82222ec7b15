"""A job's part of one node: its guest slots, its switch, and the port that other nodes use."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Final

from osvhpc.batch.sizing import Shape
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.ranks import RankRequest
from osvhpc.guests.running import RunningGuest
from osvhpc.job.node import network
from osvhpc.job.node.acceptor import explain
from osvhpc.job.node.context import Context
from osvhpc.job.node.provision import NodePlan, Provision, suits
from osvhpc.job.node.sampling import Sampler
from osvhpc.job.node.slot import GuestSlot
from osvhpc.job.state.run_folders import RunFolder
from osvhpc.net import connections
from osvhpc.net.switch import SharedQueues
from osvhpc.vm.machine import Machine
from osvhpc.vm.process import Process
from osvhpc.vm.spec import MachineSpec


class Node:
    """SERVE answers the job's other processes. SCRIPT, in a job that has one, is what guests are
    booted for before any rank comes. PREBOOT is a guest that was booted on a guess."""

    def __init__(
        self,
        context: Context,
        run_folder: RunFolder,
        serve: Callable[[Node, connections.Connection, connections.Fields], Awaitable[None]],
        *,
        tcp: bool,
        script: RankRequest | None = None,
        preboot: Process | None = None,
    ) -> None:
        self.context: Final = context
        self.name: Final = context.name
        self.settings: Final = context.settings
        self.script: Final = script
        self.switch: Final = network.switch_for(context, self._io_cpus)
        self.sampler: Final = Sampler(context, self.switch, lambda: self.slots)
        self._service, self._preboot = serve, preboot
        self._slots: list[GuestSlot] = []
        self._whole: Provision | None = None
        self._boot_failed = False
        self._failed: asyncio.Future[OsvhpcError] = asyncio.Future()
        self._background: set[asyncio.Task[None]] = set()
        here = socket.gethostname()
        host = self.name if connections.same_host(self.name, here) else here
        self._listener = connections.Listener(host, context.folder / "agent", self._serve, tcp=tcp)
        run_folder.reclaim_later(context.ledger.agent_path(self.name))
        if context.job.system != "prologue":  # no leader may find that agent before it is adopted
            self.announce()

    @property
    def address(self) -> connections.Address:
        return self._listener.address

    @property
    def slots(self) -> tuple[GuestSlot, ...]:
        return tuple(self._slots)

    @property
    def whole(self) -> Provision | None:
        """What one general guest gets in place of all the slots' guests, on a large node."""
        return self._whole

    @property
    def boot_failed(self) -> bool:
        """Whether a guest failed to boot here, so that another kind was used."""
        return self._boot_failed

    def note_boot_failure(self, reason: str) -> None:
        self._boot_failed = True
        self.context.log("boot-failed", message=reason)

    def announce(self) -> None:
        self.context.ledger.announce(self.name, self.address)

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)

    async def _serve(self, connection: connections.Connection, request: connections.Fields) -> None:
        try:
            await self._service(self, connection, request)
        except Exception as error:
            raise explain(error) from None

    def _io_cpus(self) -> tuple[int, ...]:
        return self._slots[0].provision.shape.io_cpus if self._slots else ()

    def open_slots(self, plan: NodePlan) -> None:
        self._whole = plan.whole
        for provision in plan.slots:
            self._slots.append(slot := GuestSlot(self.context, self, provision))
            slot.publish("idle")

    def move_in(self, slot: GuestSlot) -> None:
        self._slots.append(slot)

    def move_out(self, slot: GuestSlot) -> None:
        slot.moved_away()
        self._slots.remove(slot)

    def slot(self, name: str) -> GuestSlot:
        for slot in self._slots:
            if slot.name == name:
                return slot
        raise OsvhpcError(f"{self.name} has no guest {name}", "`osvhpc ps` shows where guests are")

    def take_preboot(self, wanted: MachineSpec) -> Process | None:
        guess, self._preboot = self._preboot, None
        if guess and not (suits(guess.spec, wanted, self.settings) and guess.is_current()):
            guess.kill()
            return None
        return guess

    async def attend(self, slot: GuestSlot, machine: Machine, shape: Shape) -> None:
        """Gives a new QEMU its CPUs and the job's network. It is cancelled when that QEMU ends."""
        with self.sampler.following(slot, machine):
            own = [{shape.cpus[vcpu % len(shape.cpus)]} for vcpu in range(machine.spec.vcpus)]
            vcpus = own if shape.pinned else [set(shape.cpus)] * machine.spec.vcpus
            with contextlib.suppress(OsvhpcError, OSError):  # QEMU has ended, which is reported
                await machine.pin(vcpus, shape.io_cpus or shape.cpus)
            if machine.spec.lan and machine.spec.lan.kind == "switch":
                await self._carry_frames(slot, machine.process)
            await asyncio.Future()

    async def _carry_frames(self, slot: GuestSlot, process: Process) -> None:
        shared = None
        if rings := process.rings:
            fds = rings.doorbell.fileno(), rings.memory.fileno()
            shared = SharedQueues(*fds, rings.generation, rings.queues)
        try:
            await self.switch.carry_guest(slot.number, process.lan, shared)
        except OsvhpcError as error:
            if slot.guest:
                slot.guest.lose(error.message)

    def fail(self, error: OsvhpcError) -> None:
        """Reports a fault that should end the whole job."""
        if not self._failed.done():
            self.context.log("failure", message=error.message)
            self._failed.set_result(error)

    async def first_failure(self) -> OsvhpcError:
        return await asyncio.shield(self._failed)

    def on_lost(self, slot: GuestSlot, guest: RunningGuest) -> None:
        if self.context.job.system and slot in self._slots and slot.guest is guest:
            self.fail(guest.failure("run", guest.lost.result()))

    async def vacate(self, *, orderly: bool) -> None:
        ends = (slot.vacate(orderly=orderly) for slot in self._slots)
        for outcome in await asyncio.gather(*ends, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def close(self) -> None:
        self.sampler.close()
        await self._listener.close()
        await self.vacate(orderly=False)
        self.switch.close()
        if self._preboot:
            self._preboot.kill()
