"""Boots a guest while mpirun is still starting, on the guess that a job is like its last run.

The guest is used only if it is what the job's own plan asks for: see provision.suits.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from osvhpc.core import cache, places
from osvhpc.core.descriptors import exit_descriptor
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import Identity, write_text
from osvhpc.net.addresses import guest_name
from osvhpc.vm import booted, spec
from osvhpc.vm.process import Process

_FORMAT = 3
_KEPT = 1 << 20
_SAVING_SECONDS = 5


class Preboot:
    """With no COMMAND, the agent started with its first rank, and this does nothing."""

    def __init__(self, command: str, launcher: int) -> None:
        # COMMAND covers the flags and the environment. Another config file makes another command.
        files = (places.site_settings(), places.user_settings())
        key = (_FORMAT, command, [Identity.of(path) for path in files if os.path.exists(path)])
        self._note = cache.entry("guesses", key) if command else None
        self._launcher = exit_descriptor(launcher) if launcher else None
        self.guess: Process | None = None

    def boot(self, folder: Path) -> None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if self._note:
                machine = spec.from_json(json.loads(self._note.read_bytes()))
                state = booted.place(machine)
                self.guess = Process(
                    machine,
                    folder / guest_name(socket.gethostname(), 1),
                    booted=state if state and cache.is_intact(state) else None,
                )

    async def remember(self, machine: spec.MachineSpec, folder: Path, *, boots_alike: bool) -> None:
        """Only a guest that can change nothing outside itself may be booted on a guess. One that
        was guessed right is likely to come again, so it is worth saving."""
        import asyncio

        writes = any(disk.writes != "refused" for disk in machine.disks)
        harmless = not (writes or machine.lan or machine.passed_through) and machine.boot
        if not (self._note and harmless):
            return
        with contextlib.suppress(OSError, OsvhpcError, asyncio.TimeoutError):
            if not self.guess or self.guess.spec != machine:
                write_text(self._note, json.dumps(spec.to_json(machine)))
                cache.prune(self._note.parent, _KEPT)
            elif boots_alike and (state := booted.place(machine)) and not cache.is_intact(state):
                saving = booted.keep(machine, folder / "booted", state)
                await asyncio.wait_for(saving, _SAVING_SECONDS)

    @contextlib.contextmanager
    def while_launcher_lives(self, otherwise: Callable[[], object]) -> Iterator[None]:
        """An mpirun may end without starting a rank here."""
        import asyncio

        with contextlib.ExitStack() as stack:
            if self._launcher is not None:
                loop = asyncio.get_running_loop()
                loop.add_reader(self._launcher, otherwise)
                stack.callback(loop.remove_reader, self._launcher)
            yield
