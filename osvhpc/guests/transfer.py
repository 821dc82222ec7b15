"""The steps that saving and moving a guest have in common."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from osvhpc.core.errors import OsvhpcError
from osvhpc.guests.linux.linux_guest import LinuxLifecycle
from osvhpc.guests.running import RunningGuest
from osvhpc.vm import spec, state
from osvhpc.vm.machine import Machine
from osvhpc.vm.process import Process
from osvhpc.vm.state import StateError

Description = dict[str, Any]
"""All but the state that another QEMU needs to go on with a guest."""


async def require_portable(guest: RunningGuest, name: str, *, stays: bool = False) -> None:
    """Raises what would keep the guest from being saved or moved. Asking disturbs nothing.
    STAYS says that it will go on under this very agent."""
    machine, lifecycle = guest.machine, guest.plan.lifecycle
    if isinstance(lifecycle, LinuxLifecycle) and lifecycle.has_file_proxy and not stays:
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
    described: Description, folder: Path, ends: dict[int, socket.socket], **changes: Any
) -> Process:
    """A QEMU with the described guest's hardware, but for the CHANGES that this node needs."""
    machine = replace(spec.from_json(described["machine"]), **changes)
    return Process(machine, folder, described["secret"], ends)


@contextlib.contextmanager
def _with_last_words(machine: Machine) -> Iterator[None]:
    """A QEMU that cannot take a state says why in its log, and ends."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, StateError) and (words := machine.process.last_words()):
            raise StateError(f"QEMU cannot take the guest's state: {words}") from None
        raise


async def make_ready(guest: RunningGuest, described: Description) -> None:
    with _with_last_words(guest.machine):
        await guest.machine.attach()
        await state.require_alike(guest.machine, described["identity"])


async def take_state(guest: RunningGuest, fd: int) -> None:
    """Leaves the guest stopped."""
    with _with_last_words(guest.machine):
        await state.start_taking(guest.machine, fd)
        await state.reach(guest.machine, "completed")


async def wake(guest: RunningGuest) -> None:
    """Lets a guest that has taken its state run."""
    guest.is_set_up = True
    guest.watch()
    await go_on(guest)
