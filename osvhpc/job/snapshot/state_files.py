"""Carries a guest's state between its QEMU and a save's files, with a digest for each file."""

from __future__ import annotations

import hashlib
import os
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.tasks import in_thread
from osvhpc.guests.running import RunningGuest
from osvhpc.vm import state

STATE = "state"
_BLOCK = 1 << 20
Files = dict[str, dict[str, Any]]
"""For the state, and for disks by their numbers: the file's name, size and sha256."""


def _store(read: Callable[[int], bytes], path: Path) -> dict[str, Any]:
    digest = hashlib.sha256()
    try:
        with path.open("wb") as file:
            while data := read(_BLOCK):
                digest.update(data)
                file.write(data)
            file.flush()
            os.fsync(file.fileno())
            return {"name": path.name, "size": file.tell(), "sha256": digest.hexdigest()}
    except OSError as error:
        raise OsvhpcError(
            f"cannot write {path}: {error.strerror}",
            "the job runs on; make room there, and try again",
        ) from None


def _store_stream(stream: socket.socket, path: Path) -> dict[str, Any]:
    with stream:
        return _store(stream.recv, path)


def _store_copy(source: Path, path: Path) -> dict[str, Any]:
    with source.open("rb") as file:
        return _store(file.read, path)


def own_disks(guest: RunningGuest) -> dict[int, Path]:
    """Those that were made for this guest and end with its job, by their numbers."""
    folder = guest.request.place.disks
    disks = enumerate(guest.machine.spec.disks)
    return {n: disk.path for n, disk in disks if folder and disk.path.is_relative_to(folder)}


async def write(guest: RunningGuest, stem: Path, *, disks: bool) -> Files:
    """The guest must be stopped, and its ports drained. The files' names start with STEM."""
    ours, theirs = socket.socketpair()
    with theirs:
        await state.start_sending(guest.machine, theirs.fileno(), live=False)
    files = {STATE: await in_thread(partial(_store_stream, ours, stem.with_suffix(f".{STATE}")))}
    await state.reach(guest.machine, "completed")
    for number, path in own_disks(guest).items() if disks else ():
        target = stem.with_suffix(f".disk{number}")
        files[str(number)] = await in_thread(partial(_store_copy, path, target))
    return files


def _check(path: Path, expected: dict[str, Any]) -> None:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while data := file.read(_BLOCK):
                digest.update(data)
            problem = "is cut off" if file.tell() < expected["size"] else "has changed"
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    if digest.hexdigest() != expected["sha256"]:
        raise OsvhpcError(f"the save is damaged: {path} {problem}", "put it back from a backup")


async def verify(files: Files, folder: Path) -> None:
    for file in files.values():
        await in_thread(partial(_check, folder / file["name"], file))
