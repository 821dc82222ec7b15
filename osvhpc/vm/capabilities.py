"""What a QEMU binary offers. Builds differ widely, so each is asked once, and the answer cached."""

from __future__ import annotations

import functools
import json
import os
import re
import struct
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from osvhpc.core import cache
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import Identity

OLDEST = (6, 2)
_FORMAT = 2
_KEPT = 1 << 20
_SECONDS = 60
_BARE = ("-machine", "pc", "-nodefaults", "-no-user-config", "-display", "none", "-m", "16")
_PVH_ADDRESS = 1 << 20


class Capabilities(NamedTuple):
    version: tuple[int, int, int]
    devices: frozenset[str]
    pvh: bool
    """Whether -kernel boots an ELF file, through its PVH entry point."""
    most_vcpus: int
    user_network: bool
    cpu_flags: tuple[str, ...]

    @property
    def migrates_to_files(self) -> bool:
        """Whether it has `file:` migration. From 9.1 on, `fd:` is not for plain files."""
        return self.version >= (8, 2)

    @property
    def remaps_memory_atomically(self) -> bool:
        """Whether it stops all vCPUs while it changes KVM's map of the guest's memory."""
        return self.version >= (8, 0)


def _run(qemu: str, *words: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [qemu, *words],
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OsvhpcError(
            f"{qemu} did not answer within {_SECONDS} s", "check the `qemu` setting"
        ) from None


def _ask(qemu: str, commands: dict[str, dict[str, str]], *words: str) -> dict[str, Any]:
    """The answer to each QMP command, from a machine that never runs. If QEMU does not start,
    there is only its "error"."""
    script = "\n".join(
        json.dumps({"execute": name, "arguments": arguments, "id": name})
        for name, arguments in {"qmp_capabilities": {}, **commands, "quit": {}}.items()
    )
    accelerators = ("-accel", "tcg", "-accel", "kvm")  # a build may have either alone
    done = _run(qemu, *_BARE, *accelerators, *words, "-S", "-qmp", "stdio", stdin=script)
    replies = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    answers = {reply["id"]: reply["return"] for reply in replies if "return" in reply}
    return answers if commands.keys() <= answers.keys() else {"error": done.stderr.strip()}


def _smallest_pvh_kernel() -> bytes:
    """An ELF header, a loaded segment, and the note that gives the PVH entry point."""
    note = struct.pack("<III4sQ", 4, 8, 18, b"Xen", _PVH_ADDRESS)
    note_at, segment = 64 + 2 * 56, struct.Struct("<IIQQQQQQ")
    header = struct.pack(
        "<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", 2, 62, 1, _PVH_ADDRESS, 64, 0, 0, 64, 56, 2, 0, 0, 0
    )
    loaded = segment.pack(1, 5, 0, _PVH_ADDRESS, _PVH_ADDRESS, note_at, note_at, 4)
    notes = segment.pack(4, 4, note_at, 0, 0, len(note), len(note), 4)
    return header + loaded + notes + note


def _has_pvh(qemu: str, scratch: Path) -> bool:
    """Without PVH, QEMU refuses the kernel, or takes it for an ancient Linux and hangs in it."""
    scratch.write_bytes(_smallest_pvh_kernel())
    command = {"human-monitor-command": {"command-line": "info roms"}}
    answers = _ask(qemu, command, "-kernel", str(scratch))
    return "pvh.bin" in answers.get("human-monitor-command", "")


def _survey(qemu: str, path: Path) -> None:
    answers = _ask(qemu, {"query-version": {}, "query-machines": {}})
    if "error" in answers:
        raise OsvhpcError(
            f"{qemu} does not start a PC: {answers['error'][-500:] or 'it gives no reason'}",
            "name an x86-64 QEMU, such as qemu-system-x86_64 or qemu-kvm, in the `qemu` setting",
        )
    version = answers["query-version"]["qemu"]
    machines = [m for m in answers["query-machines"] if "pc" in (m["name"], m.get("alias"))]
    found = {
        "version": [version[part] for part in ("major", "minor", "micro")],
        "devices": re.findall(r'^name "([^"]+)"', _run(qemu, "-device", "help").stdout, re.M),
        "pvh": _has_pvh(qemu, path),
        "most_vcpus": machines[0]["cpu-max"],
        "user_network": "user" in _run(qemu, *_BARE, "-netdev", "help").stdout.split(),
        "cpu_flags": _run(qemu, "-cpu", "help").stdout.partition("CPUID flags:")[2].split(),
    }
    path.write_text(json.dumps(found))


@functools.cache
def of(qemu: str) -> Capabilities:
    """QEMU is the program's path."""
    key = (_FORMAT, os.path.abspath(qemu), Identity.of(qemu))
    found = json.loads(cache.cached("qemu", key, lambda p: _survey(qemu, p), _KEPT).read_bytes())
    kinds = {"version": tuple, "devices": frozenset, "cpu_flags": tuple}
    result = Capabilities(**found | {name: kind(found[name]) for name, kind in kinds.items()})
    if result.version < OLDEST:
        raise OsvhpcError(
            f"{qemu} is QEMU {result.version[0]}.{result.version[1]}, which is too old",
            f"install {OLDEST[0]}.{OLDEST[1]} or later, and name it in the `qemu` setting",
        )
    return result
