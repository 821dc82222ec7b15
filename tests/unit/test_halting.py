"""Telling a halted kernel from what QEMU's monitor says of its first vCPU."""

import asyncio
from types import SimpleNamespace

import pytest

from osvhpc.vm import halting


@pytest.mark.parametrize(
    ("flags", "sleeps", "last_byte", "keeps_cores", "halted"),
    [
        (0x046, 1, 0xF4, False, True),
        (0x246, 1, 0xF4, False, False),  # idle
        (0x046, 0, 0xF4, False, False),
        (0x046, 0, 0xF4, True, True),  # KVM never saw its HLT
        (0x246, 0, 0xF4, True, False),
        (0x046, 0, 0x90, True, False),
    ],
)
def test_a_halt_with_interrupts_off(flags, sleeps, last_byte, keeps_cores, halted):
    answers = {
        "info registers": f"EIP=0000b7b9 EFL={flags:08x} [---Z-P-] CPL=0 SMM=0 HLT={sleeps}\r\n",
        "x/1xb $pc-1": f"00000000000fb7b8: {last_byte:#x}\r\n",
    }

    async def execute(_command, arguments=None):
        return answers[arguments["command-line"]] if arguments else {"running": True}

    machine = SimpleNamespace(execute=execute, spec=SimpleNamespace(keeps_cores=keeps_cores))
    assert asyncio.run(halting._is_halted(machine)) == halted
