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
_STATE = re.compile(r"[ER]FL=([0-9a-f]+) .* HLT=1")


async def _is_halted(machine: Machine) -> bool:
    """Whether the first vCPU sleeps with interrupts off. A kernel that gives up stops them all."""
    registers = await machine.execute("human-monitor-command", {"command-line": "info registers"})
    state = _STATE.search(registers)
    if not state or int(state[1], 16) & _INTERRUPTS_ON:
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
