"""Notices a guest whose kernel has halted for good, which QEMU does not report."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable

from osvhpc.vm import qemu
from osvhpc.vm.machine import Machine

_BOOT_SECONDS, _RUN_SECONDS = 0.2, 1.0
_POLLS = 5  # Linux also halts like this for a moment, while it waits for a spin lock
_INTERRUPTS_ON = 0x200
_STATE = re.compile(r"[ER]FL=([0-9a-f]+) .* HLT=([01])")
_HLT = "0xf4"


async def _ask(machine: Machine, command: str) -> str:
    return str(await machine.execute("human-monitor-command", {"command-line": command}))


async def _halts_unseen(machine: Machine) -> bool:
    """A vCPU that keeps its core halts without KVM's knowledge, and is found just past its HLT."""
    return machine.spec.keeps_cores and (await _ask(machine, "x/1xb $pc-1")).strip().endswith(_HLT)


async def _is_halted(machine: Machine) -> bool:
    """Whether the first vCPU sleeps with interrupts off. A kernel that gives up stops them all."""
    state = _STATE.search(await _ask(machine, "info registers"))
    if not state or int(state[1], 16) & _INTERRUPTS_ON:
        return False
    if state[2] == "0" and not await _halts_unseen(machine):
        return False
    return bool((await machine.execute("query-status"))["running"])


async def noticed(machine: Machine, has_booted: Callable[[], bool]) -> str:
    """Returns once the guest has halted. Looking interrupts a vCPU, so a guest that has booted is
    only looked at after it has written to its console."""
    console, size, polls = machine.folder / qemu.CONSOLE_LOG, 0, 0
    while polls < _POLLS:
        await asyncio.sleep(_RUN_SECONDS if has_booted() and not polls else _BOOT_SECONDS)
        before, size = size, console.stat().st_size
        if polls or size != before or not has_booted():
            polls = polls + 1 if await _is_halted(machine) else 0
    return "its kernel halted"
