"""Boots a guest while mpirun is still starting, on the guess that a job is like its last run.

The guess is only used if the job's own plan turns out to be the very same.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from osvhpc.core import cache
from osvhpc.core.files import write_text
from osvhpc.job.rendezvous import GUESS, LAUNCHER
from osvhpc.net.addresses import guest_name
from osvhpc.vm import spec
from osvhpc.vm.process import Process

_FORMAT = 1
_KEPT = 1 << 20


def _note() -> Path | None:
    key = os.environ.get(GUESS)
    return cache.entry("guesses", (_FORMAT, key)) if key else None


def boot(folder: Path) -> Process | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if note := _note():
            machine = spec.from_json(json.loads(note.read_bytes()))
            return Process(machine, folder / guest_name(socket.gethostname(), 1))
    return None


def remember(machine: spec.MachineSpec) -> None:
    """Only a guest that can change nothing outside itself may be booted on a guess."""
    writes = any(disk.writes != "refused" for disk in machine.disks)
    harmless = not (writes or machine.lan or machine.passed_through) and machine.boot
    with contextlib.suppress(OSError):
        if (note := _note()) and harmless:
            text = json.dumps(spec.to_json(machine))
            if not note.exists() or note.read_text() != text:
                write_text(note, text)
                cache.prune(note.parent, _KEPT)


@contextlib.contextmanager
def while_launcher_lives(otherwise: Callable[[], object]) -> Iterator[None]:
    """An mpirun may end without starting a rank here."""
    import asyncio

    if LAUNCHER not in os.environ:
        yield
        return
    loop, launcher = asyncio.get_running_loop(), int(os.environ[LAUNCHER])
    loop.add_reader(launcher, otherwise)
    try:
        yield
    finally:
        loop.remove_reader(launcher)
