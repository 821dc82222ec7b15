"""Whether KVM really works. Where it is nested it may open, and be far slower than emulation."""

from __future__ import annotations

import os
import select
import struct
import subprocess
import time
from pathlib import Path

from osvhpc.core import places
from osvhpc.core.descriptors import memory_file
from osvhpc.core.files import locked, write_text
from osvhpc.core.processes import die_with_parent
from osvhpc.vm.qemu import bare_arguments

_ITERATIONS = 2_000_000  # about 1 ms on real hardware and 10 ms emulated
_LOOP_SECONDS = 0.25
_START_SECONDS = 20.0


def probe_rom() -> bytes:
    """Firmware that writes a byte to the debug port, counts down, and writes another."""
    code = (
        b"\xe6\xe9"  # out 0xe9, al
        + (b"\x66\xb9" + struct.pack("<I", _ITERATIONS))  # mov ecx, ITERATIONS
        + b"\x66\x49\x75\xfc"  # again: dec ecx; jnz again
        + b"\xe6\xe9\xf4"  # out 0xe9, al; hlt
    )
    reset = b"\xea\x00\x00\x00\xf0"  # jmp 0xf000:0
    return code.ljust(0xFFF0, b"\0") + reset.ljust(0x10, b"\0")


def probe(qemu: str, accel: str) -> str | None:
    """None if the loop runs at a usable speed, else what went wrong."""
    with open(memory_file("probe"), "wb", buffering=0) as rom:
        rom.write(probe_rom())
        command = [*bare_arguments(qemu, accel), "-m", "16", "-debugcon", "stdio"]
        with subprocess.Popen(
            [*command, "-bios", f"/proc/self/fd/{rom.fileno()}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[rom.fileno()],
            preexec_fn=die_with_parent(),
        ) as process:
            assert process.stdout
            try:
                if not _byte_within(process.stdout.fileno(), _START_SECONDS):
                    return "QEMU cannot start with it"
                if not _byte_within(process.stdout.fileno(), _LOOP_SECONDS):
                    return "it is slower than emulation on this host"
                return None
            finally:
                process.kill()


def _byte_within(fd: int, seconds: float) -> bool:
    return bool(select.select([fd], [], [], seconds)[0] and os.read(fd, 1))


def kvm_problem(qemu: str) -> str | None:
    """Why KVM cannot be used, or None. The probe runs once for each boot of the host."""
    if not os.path.exists("/dev/kvm"):
        return "this host has no /dev/kvm"
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "you may not open /dev/kvm"
    stamp = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {qemu!a}\n"
    verdict = Path(places.running(), "kvm")
    with locked(verdict.with_suffix(".lock")):
        known = verdict.read_text() if verdict.exists() else ""
        # A busy host can spoil a probe, so a bad verdict is not kept for the host's whole life.
        stale = known != stamp and known and time.time() - verdict.stat().st_mtime > 3600
        if stale or not known.startswith(stamp):
            known = stamp + (probe(qemu, "kvm") or "")
            write_text(verdict, known)
    return known.removeprefix(stamp) or None


def choose(qemu: str, wanted: str) -> tuple[str, str | None]:
    """The accelerator to use, and a notice for the user if it is not the one hoped for."""
    if wanted != "auto":
        return wanted, None
    if problem := kvm_problem(qemu):
        return "tcg", f"emulating the CPU, which is slow, instead of using KVM: {problem}"
    return "kvm", None
