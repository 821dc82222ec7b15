"""The proxy that serves the host's files to a Linux guest's FUSE server."""

from __future__ import annotations

import asyncio
import os
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from osvhpc.core.descriptors import exit_descriptor
from osvhpc.core.processes import die_with_parent
from osvhpc.guests.freezer import Freezer


class FileProxy(NamedTuple):
    port: int
    freezer: Freezer


_running: dict[Path, FileProxy] = {}


def of(folder: Path) -> FileProxy | None:
    """That of the guest whose own folder this is."""
    return _running.get(folder)


def start(
    program: Path,
    folder: Path,
    proxy: FileProxy,
    connection: socket.socket,
    options: Sequence[str] = (),
    bounce_buffer: int = -1,
) -> None:
    """It ends when CONNECTION does."""
    fds = [connection.fileno(), *proxy.freezer.fds]
    given = (f"{n}={fd}" for n, fd in zip(("connection", "freeze", "transcript"), fds, strict=True))
    process = subprocess.Popen(
        ["osvhpc-file-proxy", *given, f"bounce_buffer={bounce_buffer}", *options],
        executable=program,
        cwd="/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[fd for fd in (*fds, bounce_buffer) if fd >= 0],
        start_new_session=True,  # a terminal's signals are for the ranks
        preexec_fn=die_with_parent(),
    )
    loop, ended = asyncio.get_running_loop(), exit_descriptor(process.pid)
    _running[folder] = proxy

    def reap() -> None:
        loop.remove_reader(ended)
        os.close(ended)
        process.wait()
        proxy.freezer.close()
        if _running.get(folder) is proxy:
            del _running[folder]

    loop.add_reader(ended, reap)
