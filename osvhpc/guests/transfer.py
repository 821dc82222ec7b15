"""The steps that saving and moving a guest have in common."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

from osvhpc.core.errors import OsvhpcError
from osvhpc.guests.running import RunningGuest
from osvhpc.vm import spec, state
from osvhpc.vm.machine import Machine
from osvhpc.vm.process import Process
from osvhpc.vm.proxy_memory import ProxyMemory
from osvhpc.vm.state import StateError

Description = dict[str, Any]
"""What another QEMU needs to resume a guest, apart from the guest's state itself."""


async def require_portable(guest: RunningGuest, name: str, *, stays: bool = False) -> None:
    """Raises what would keep the guest from being saved or moved. Asking disturbs nothing.
    STAYS says that the guest will resume under this same agent."""
    machine, lifecycle = guest.machine, guest.plan.lifecycle
    if lifecycle.has_file_proxy and not stays:
        raise StateError(
            f"{name} cannot be moved: its open files and locks are held on this node",
            "use OSv, or an image with share_by=none",
        )
    problem = await state.obstacle(machine)
    if not problem and any(disk.writes == "dropped" for disk in machine.spec.disks):
        problem = StateError("its disk has no name", "start the job with vsub or `osvhpc job run`")
    if problem:
        raise StateError(f"{name} cannot be saved or moved: {problem.message}", problem.hint)


async def describe(guest: RunningGuest) -> Description:
    return {
        "kind": guest.plan.title,
        "machine": spec.to_json(guest.machine.spec),
        "identity": await state.identity(guest.machine),
        "secret": guest.machine.process.secret,
        "ports": sorted(guest.ports.ends),
    }


@contextlib.asynccontextmanager
async def undisturbed(guest: RunningGuest) -> AsyncIterator[None]:
    """No request is under way and no port changes. If the block fails, the guest runs on."""
    await guest.plan.lifecycle.pausing(guest.client)
    async with guest.client.turn, guest.ports.changing:
        guest.awake.clear()
        try:
            yield
        except BaseException:
            with contextlib.suppress(OsvhpcError):  # QEMU has ended, which is reported elsewhere
                await state.call_off(guest.machine)
                await go_on(guest)
            raise


async def go_on(guest: RunningGuest) -> None:
    await guest.machine.execute("cont")
    guest.awake.set()


def waiting_process(
    described: Description,
    folder: Path,
    ends: dict[int, socket.socket],
    proxy_memory: ProxyMemory | None = None,
    /,
    **changes: Any,
) -> Process:
    """A QEMU with the described guest's hardware, but for the CHANGES that this node needs."""
    machine = spec.from_json(described["machine"])._replace(**changes)
    return Process(machine, folder, described["secret"], ends, proxy_memory=proxy_memory)


@contextlib.contextmanager
def _with_exit_reason(machine: Machine) -> Iterator[None]:
    """A QEMU that cannot take a state says why in its log, and ends."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, StateError) and (words := machine.process.exit_reason()):
            raise StateError(f"QEMU cannot take the guest's state: {words}") from None
        raise


async def make_ready(guest: RunningGuest, described: Description) -> None:
    with _with_exit_reason(guest.machine):
        await guest.machine.attach()
        await state.require_alike(guest.machine, described["identity"])


async def take_state(guest: RunningGuest, fd: int) -> None:
    """Leaves the guest stopped."""
    with _with_exit_reason(guest.machine):
        await state.start_taking(guest.machine, fd)
        await state.reach(guest.machine, "completed")


async def wake(guest: RunningGuest) -> None:
    """Lets a guest that has taken its state run."""
    guest.is_set_up = True
    guest.watch()
    await go_on(guest)
