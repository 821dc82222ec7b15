"""Running the host's own programs, with an error that says which package has a missing one."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from osvhpc.core.errors import OsvhpcError

_IN_RHEL = {
    "apt": None,
    "build-essential": "gcc, gcc-c++",
    "iproute2": "iproute",
    "libopenmpi-dev": "openmpi-devel",
    "mmdebstrap": None,
    "mount": "util-linux",
    "openssh-client": "openssh-clients",
    "qemu-utils": "qemu-img",
    "slurm-client": "slurm",
}
"""Debian's packages that have another name in RHEL, or no counterpart."""


class ToolError(OsvhpcError):
    """The program ran, and failed."""


def find(name: str, package: str) -> str:
    found = shutil.which(name) or shutil.which(name, path="/usr/bin:/usr/sbin:/sbin")
    if not found:
        other = _IN_RHEL.get(package, package)
        where = f"Debian: {package}" + (f"; RHEL: {other}" if other else "")
        raise OsvhpcError(f"{name} was not found", f"install it ({where})")
    return found


def run(
    command: Sequence[str | Path],
    package: str,
    *,
    data: bytes = b"",
    cwd: Path | None = None,
    fine: int = 0,
) -> bytes:
    """The program's output, given DATA as its input. FINE is a status that is no failure."""
    words = [find(str(command[0]), package), *command[1:]]
    result = subprocess.run(words, input=data, capture_output=True, cwd=cwd)
    if result.returncode not in (0, fine):
        lines = os.fsdecode(result.stderr or result.stdout).strip().splitlines()
        raise ToolError(f"{command[0]} failed: " + "\n  ".join(lines[-8:]))
    return result.stdout
