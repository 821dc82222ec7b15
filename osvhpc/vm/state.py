"""A guest's whole state, sent out of one QEMU and taken in by another."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
from typing import Any

from osvhpc.core.descriptors import memory_file
from osvhpc.core.errors import OsvhpcError
from osvhpc.vm.machine import Machine

_POLL_SECONDS = 0.005
_UNLIMITED = 1 << 40
_LONGEST_PAUSE = 2_000_000
_SAVE_DEVICES = "xen-save-devices-state"  # despite its name, every QEMU for x86 has it
_HEADER_SIZE, _DESCRIPTION, _CONFIGURATION = 8, b"\6", b"\7"  # of QEMU's migration stream
_CURES = {
    "VirtFS": "QEMU cannot save a mounted 9p folder; use OSv, share_by=fuse, "
    "or a cloud disk with share_by=none",
    "vhost-user-fs": "QEMU cannot save virtiofs; use OSv, or a cloud disk with share_by=none",
}


class StateError(OsvhpcError):
    """The state could not be sent or taken in."""


async def obstacle(machine: Machine) -> StateError | None:
    """What would keep the state from being sent. Asking disturbs nothing."""
    if reasons := (await machine.execute("query-migrate")).get("blocked-reasons"):
        cures = [cure for word, cure in _CURES.items() if word in reasons[0]]
        return StateError(reasons[0], cures[0] if cures else "run the job without that device")
    return None


async def identity(machine: Machine) -> dict[str, str]:
    """What must be the same in a QEMU that is to take this one's state."""
    version = (await machine.execute("query-version"))["qemu"]
    model = {"name": "host" if machine.spec.accel == "kvm" else "max"}
    cpu = await machine.execute("query-cpu-model-expansion", {"type": "static", "model": model})
    features = sorted(name for name, value in cpu["model"]["props"].items() if value is True)
    return {
        "QEMU": f"{version['major']}.{version['minor']}",
        "accelerator": machine.spec.accel,
        "CPU": hashlib.sha256(json.dumps(features).encode()).hexdigest()[:12],
    }


async def require_alike(machine: Machine, theirs: dict[str, str]) -> None:
    for part, ours in (await identity(machine)).items():
        if theirs.get(part) != ours:
            raise StateError(
                f"the guest ran with an unlike {part} ({theirs.get(part)}, and here {ours})",
                "use a node like the one that it ran on",
            )


async def reach(machine: Machine, wanted: str) -> dict[str, Any]:
    """Waits until the transfer has the status WANTED, and gives QEMU's account of it."""
    while (account := await machine.execute("query-migrate")).get("status") != wanted:
        if account.get("status") in ("failed", "cancelled"):
            raise StateError(account.get("error-desc", "QEMU gave up the transfer"))
        await asyncio.sleep(_POLL_SECONDS)
    return dict(account)


async def _configure(machine: Machine, *, live: bool) -> None:
    switches = [
        {"capability": name, "state": live} for name in ("pause-before-switchover", "auto-converge")
    ]
    await machine.execute("migrate-set-capabilities", {"capabilities": switches})
    limits = {"max-bandwidth": _UNLIMITED}
    major = (await machine.execute("query-version"))["qemu"]["major"]
    if machine.spec.accel == "tcg" and major < 9:
        # Such an emulator misses writes to pages that it sends a second time while the guest runs.
        # With these pauses, QEMU 7 stops the guest after one pass, and QEMU 8 at once.
        limits["downtime-limit"] = 0 if major < 8 else _LONGEST_PAUSE
    await machine.execute("migrate-set-parameters", limits)


async def start_sending(machine: Machine, fd: int, *, live: bool) -> None:
    """FD is a pipe or a socket. A LIVE transfer slows a busy guest, then stops it and waits at
    "pre-switchover"."""
    await _configure(machine, live=live)
    await machine.execute_with(fd, "migrate", {"uri": "fd:passed"})


async def can_save_devices(machine: Machine) -> bool:
    return any(each["name"] == _SAVE_DEVICES for each in await machine.execute("query-commands"))


async def devices(machine: Machine) -> bytes:
    """The state of a stopped guest's CPUs and devices, as a transfer that carries no memory."""
    with open(memory_file("devices"), "rb") as file:
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        await machine.execute(_SAVE_DEVICES, {"filename": path, "live": False})
        header, sections = file.read(_HEADER_SIZE), file.read()
    # That command leaves out the first and last sections, which the receiving QEMU expects.
    if not sections.startswith(_CONFIGURATION):
        kind = await machine.execute("qom-get", {"path": "/machine", "property": "type"})
        name = kind.removesuffix("-machine").encode()
        header += _CONFIGURATION + len(name).to_bytes(4, "big") + name
    return header + sections + _DESCRIPTION + bytes(4)


async def switch_over(machine: Machine) -> dict[str, Any]:
    await machine.execute("migrate-continue", {"state": "pre-switchover"})
    return await reach(machine, "completed")


async def call_off(machine: Machine) -> None:
    await machine.execute("migrate_cancel")
    over = (None, "completed", "failed", "cancelled")
    while (await machine.execute("query-migrate")).get("status") not in over:
        await asyncio.sleep(_POLL_SECONDS)


async def start_taking(machine: Machine, fd: int) -> None:
    await machine.execute_with(fd, "migrate-incoming", {"uri": "fd:passed"})
