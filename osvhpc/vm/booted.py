"""Guests saved just after their boot, which an emulator loads far sooner than it boots one.

Such a guest has had no request, so it holds nothing of any job's."""

from __future__ import annotations

import os
from pathlib import Path

from osvhpc.core import cache
from osvhpc.core.files import Identity, replacing
from osvhpc.runtime.abi.wire import REST_PORT
from osvhpc.vm import qemu, ram_file
from osvhpc.vm.process import Process
from osvhpc.vm.spec import MachineSpec

_FORMAT = 2
_KEPT = 256 << 20
_POLL_SECONDS = 0.02


def place(spec: MachineSpec) -> Path | None:
    """Where the state is or would be; None if booting is as quick."""
    if spec.accel != "tcg" or not spec.shares_ram or not spec.boot:
        return None
    return cache.entry(
        "booted", (_FORMAT, spec, Identity.of(spec.qemu), Identity.of(spec.boot.kernel))
    )


async def keep(spec: MachineSpec, folder: Path, path: Path) -> None:
    """Boots a guest until its runtime listens, and saves it at PATH."""
    import asyncio  # late, so that a pre-boot does not wait for these imports

    from osvhpc.vm import state
    from osvhpc.vm.machine import Machine

    machine = Machine(Process(spec._replace(confiner=()), folder))  # it runs no job's code
    try:
        await machine.attach()
        while not any(
            each["label"] == qemu.port_name(REST_PORT) and each["frontend-open"]
            for each in await machine.execute("query-chardev")
        ):
            await asyncio.sleep(_POLL_SECONDS)
        await machine.execute("stop")
        with replacing(path) as partial, partial.open("wb") as file:
            file.write(await state.devices(machine))
            ram_file.append(file, machine.process.proxy_memory.ram)
            file.flush()
            os.fsync(file.fileno())
        cache.seal(path)
    finally:
        await machine.close()
    cache.prune(path.parent, _KEPT)
