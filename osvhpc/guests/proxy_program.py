"""The native proxy, which makes a guest's system calls on the host, and its starter."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path

from osvhpc.core.descriptors import memory_file
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import replacing
from osvhpc.guests import toolchain

_FLAGS = ("-fstack-protector-strong", "-fPIE", "-pie", "-Wl,-z,now,-z,relro")
_STARTERS_FLAGS = ("-static", "-nostdlib", "-ffreestanding", "-fno-stack-protector", "-fno-pie")


@functools.cache
def _copy_in_memory(program: Path) -> Path:
    with open(memory_file("osvhpc-proxy"), "wb") as copy:
        copy.write(program.read_bytes())
        copy.flush()
        readable = os.open(f"/proc/self/fd/{copy.fileno()}", os.O_RDONLY)
    return Path(f"/proc/{os.getpid()}/fd/{readable}")


def build() -> Path:
    """A path that this user's processes on this node can run, even if the cache is noexec."""
    program = toolchain.build("proxy", _FLAGS)
    return program if os.access(program, os.X_OK) else _copy_in_memory(program)


def confiner(qemu: str) -> tuple[str, ...]:
    """For MachineSpec.confiner. A QEMU that is not the system's may have its libraries anywhere."""
    from osvhpc.composer.check.compatibility import check

    real = os.path.realpath(qemu)
    loaded = None if real.startswith("/usr/") else check(real, dict(os.environ), "/").closure
    return str(build()), *(f"read={each.path}" for each in (loaded.members if loaded else ()))


def install_starter(path: Path) -> None:
    """Launches work without it, so a failure is no error."""
    with contextlib.suppress(OSError, OsvhpcError), replacing(path) as partial:
        with partial.open("wb") as file:
            file.write(toolchain.build("starter", _STARTERS_FLAGS).read_bytes())
            file.flush()
            os.fsync(file.fileno())
        partial.chmod(0o700)
