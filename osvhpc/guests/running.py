"""A guest from boot to end, whatever its kind, and through however many QEMU processes."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from osvhpc.core.errors import OsvhpcError
from osvhpc.guests import failure
from osvhpc.guests.plan import Field, GuestPlan, GuestRequest, ReplanError
from osvhpc.vm import halting, qemu
from osvhpc.vm.machine import Machine
from osvhpc.vm.ports import Ports
from osvhpc.vm.process import Process
from plm_osvrest.client import RestClient

T = TypeVar("T")
Wiring = Callable[[Machine], Coroutine[Any, Any, None]]
"""Joins a new QEMU to its node: CPUs and network. It is cancelled when that QEMU ends."""
_RESCUE_SECONDS = 3


async def _stop(tasks: Iterable[asyncio.Task[Any]]) -> None:
    await asyncio.gather(*[task for task in tasks if task.cancel()], return_exceptions=True)


class RunningGuest:
    def __init__(
        self, request: GuestRequest, plan: GuestPlan, process: Process, wiring: Wiring
    ) -> None:
        self.request, self.plan, self._wiring = request, plan, wiring
        self.limit: float = getattr(request.settings, plan.timeout)
        self.machine = Machine(process)
        """The guest's latest QEMU. While the guest is suspended, that one has ended."""
        self.has_machine = True
        self.ports = Ports(process.ends)
        self.client = RestClient(process.rest_connection, process.secret)
        self.awake = asyncio.Event()
        """It has booted, and is not being saved or moved."""
        self.lost: asyncio.Future[str] = asyncio.Future()
        """Gets the reason if the guest ends unasked."""
        self._tasks: list[asyncio.Task[None]] = []
        self.is_set_up = False

    def lose(self, reason: str) -> None:
        if not self.lost.done():
            self.lost.set_result(reason)

    def _watch(self, news: Coroutine[Any, Any, str]) -> asyncio.Task[None]:
        def tell(task: asyncio.Task[Any]) -> None:
            if not task.cancelled() and not task.exception():
                self.lose(task.result())

        task: asyncio.Task[Any] = asyncio.create_task(news)
        task.add_done_callback(tell)
        self._tasks.append(task)
        return task

    def watch(self) -> None:
        """From now on, the guest counts as lost if this QEMU ends or halts. A state that was loaded
        may run only after this."""
        if rings := self.machine.process.rings:
            rings.renew()
        self._watch(self.machine.ended())
        self._watch(self.machine.stopped_by_error())
        self._watch(halting.noticed(self.machine, self.awake.is_set))
        self._tasks.append(asyncio.create_task(self._wiring(self.machine)))

    async def during(
        self, stage: str, work: Coroutine[Any, Any, T], limit: float | None = None
    ) -> T:
        """The result of WORK, unless the guest fails first or LIMIT seconds pass."""
        task = asyncio.create_task(work)
        watched: list[asyncio.Future[Any]] = [task, self.lost]
        try:
            await asyncio.wait(watched, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
            if task.done() and isinstance(task.exception(), ReplanError | None):
                return task.result()
            if task.done():  # the request probably failed because QEMU ended; report that
                await asyncio.wait([self.lost], timeout=1)
            if self.lost.done():
                raise self.failure(stage, self.lost.result())
            if not task.done():
                reason = f"no answer within {limit:g} s (the {self.plan.timeout} setting)"
                raise self.failure(stage, reason)
            error = task.exception()
            raise self.failure(stage, str(error), getattr(error, "hint", ""))
        finally:
            await _stop([task])

    def failure(self, stage: str, reason: str, cure: str = "") -> OsvhpcError:
        return failure.explain(self.plan, self.machine.folder, stage, reason, cure)

    async def boot(self) -> None:
        lifecycle, machine = self.plan.lifecycle, self.machine
        early = [
            self._watch(lifecycle.hopeless(machine.folder / qemu.CONSOLE_LOG)),
            self._watch(machine.ended()),
        ]
        await self.during("boot", machine.attach(), self.limit)
        await _stop(early[1:])
        self.watch()
        # QEMU holds the request until the runtime opens its port.
        await self.during("boot", self.client.version(), self.limit)
        await _stop(early)
        await self.during("set-up", lifecycle.set_up(self.client, machine), self.limit)
        await self.during("set-up", lifecycle.begin(self.client))
        self.is_set_up = True
        self.awake.set()

    async def admit(self, plan: GuestPlan) -> None:
        """Readies the guest for PLAN's ranks."""
        await self.during("start", self.awake.wait())
        await self.during(
            "start", plan.lifecycle.admit(self.client, self.machine, plan), self.limit
        )
        self.plan = replace(self.plan, proxy_options=plan.proxy_options)

    async def open_connection(self) -> tuple[int, socket.socket]:
        """A port for a rank, and the connection that its rank proxy needs before it starts."""
        await self.during("start", self.awake.wait())
        return await self.during("start", self.ports.open(self.machine))

    async def start_rank(self, fields: Iterable[Field], port: int) -> None:
        addresses = await self.during("start", self.machine.shared_addresses())
        fields = [*fields, ("port", port), *((f"{name}_at", at) for name, at in addresses.items())]
        await self.during("start", self.client.start_rank(fields), self.limit)

    async def end_machine(self) -> None:
        """Ends QEMU. The guest's connections stay, for a QEMU that takes its state."""
        self.awake.clear()
        await _stop(self._tasks)
        self._tasks.clear()
        if self.has_machine:
            self.has_machine = False
            await self.machine.close()

    def replace_machine(self, machine: Machine) -> None:
        self.machine, self.has_machine = machine, True

    async def finish(self) -> None:
        """The orderly end, with the epilogues."""
        try:
            if self.awake.is_set():
                await self.during("clean-up", self.plan.lifecycle.finish(self.client))
                self.is_set_up = False
        finally:
            await self.close()

    async def close(self) -> None:
        try:
            if self.is_set_up and self.awake.is_set() and not self.lost.done():
                with contextlib.suppress(OsvhpcError, asyncio.TimeoutError):
                    await asyncio.wait_for(self.plan.lifecycle.rescue(self.client), _RESCUE_SECONDS)
        finally:
            await self.end_machine()
            self.ports.close()
            await self.client.close()
