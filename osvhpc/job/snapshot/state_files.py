"""Carries a guest's state between its QEMU and a save's files, with a digest for each file."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import io
import os
import socket
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.tasks import in_thread
from osvhpc.guests import transfer
from osvhpc.guests.running import RunningGuest
from osvhpc.job.snapshot import pages
from osvhpc.vm import memory, qemu, state

STATE = "state"
_BLOCK = 1 << 20
Files = dict[str, dict[str, Any]]
"""Each file's name, size and sha256: the state, disks by their numbers, and the indexes of memory
by their blocks' names. A pack has no sha256, since its index has a digest of each page."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise OsvhpcError(
            f"cannot write {path}: {error.strerror}",
            f"the job runs on; {'make room there, and ' * is_full}try again",
        ) from None


def _store(read: Callable[[int], bytes], path: Path) -> dict[str, Any]:
    digest = hashlib.sha256()
    with writing(path), path.open("wb") as file:
        while data := read(_BLOCK):
            digest.update(data)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
        return {"name": path.name, "size": file.tell(), "sha256": digest.hexdigest()}


def store_bytes(data: bytes, path: Path) -> dict[str, Any]:
    return _store(io.BytesIO(data).read, path)


def _store_stream(stream: socket.socket, path: Path) -> dict[str, Any]:
    with stream:
        return _store(stream.recv, path)


def store_copy(source: Path, path: Path) -> dict[str, Any]:
    with source.open("rb") as file:
        return _store(file.read, path)


def store_index(key: str, writer: pages.Writer, path: Path) -> Files:
    index, packs = writer.finish()
    files = {each.name: {"name": each.name, "size": each.stat().st_size} for each in packs}
    return {key: store_bytes(index, path), **files}


def own_disks(guest: RunningGuest) -> dict[int, Path]:
    """Those that were made for this guest and end with its job, by their numbers."""
    folder = guest.request.place.disks
    disks = enumerate(guest.machine.spec.disks)
    return {n: disk.path for n, disk in disks if folder and disk.path.is_relative_to(folder)}


class Writer:
    """Saves one guest in files whose names start with STEM."""

    def __init__(self, guest: RunningGuest, stem: Path) -> None:
        self._guest, self._stem = guest, stem
        self._blocks: dict[str, pages.Writer] = {}

    def _index(self, block: str) -> Path:
        return self._stem.with_suffix(f".{block}.index")

    async def prepare(self, earlier: Path | None, *, with_shared_memory: bool) -> None:
        """EARLIER is the folder of the job's last save."""
        machine = self._guest.machine
        found = await memory.blocks(machine) if await state.can_save_devices(machine) else None
        for name, block in (found or {}).items():
            if with_shared_memory or name != qemu.SHARED_MEMORY:
                path = self._index(name)
                self._blocks[name] = pages.Writer(block, path, earlier and earlier / path.name)

    async def write_memory(self) -> None:
        """While the guest runs, this shortens the time for which `write` needs it stopped."""
        for name, block in self._blocks.items():
            try:
                with writing(self._index(name)):
                    await in_thread(block.scan)
            except BaseException:
                block.abandoned.set()
                raise

    async def _write_state(self) -> Files:
        machine, path = self._guest.machine, self._stem.with_suffix(f".{STATE}")
        if not self._blocks:
            ours, theirs = socket.socketpair()
            with theirs:
                await state.start_sending(machine, theirs.fileno(), live=False)
            stored = await in_thread(partial(_store_stream, ours, path))
            await state.reach(machine, "completed")
            return {STATE: stored}
        files = {STATE: await in_thread(partial(store_bytes, await state.devices(machine), path))}
        await self.write_memory()
        for name, block in self._blocks.items():
            files |= await in_thread(partial(store_index, name, block, self._index(name)))
        return files

    async def write(self, *, disks: bool) -> Files:
        """The guest must be stopped, and its ports drained."""
        files = await self._write_state()
        for number, path in own_disks(self._guest).items() if disks else ():
            target = self._stem.with_suffix(f".disk{number}")
            files[str(number)] = await in_thread(partial(store_copy, path, target))
        return files


def _damaged(path: Path, problem: str) -> OsvhpcError:
    return OsvhpcError(f"the save is damaged: {path} {problem}", "put it back from a backup")


def check(path: Path, expected: dict[str, Any]) -> None:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while data := file.read(_BLOCK):
                digest.update(data)
            problem = "is cut off" if file.tell() < expected["size"] else "has changed"
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    if digest.hexdigest() != expected["sha256"]:
        raise _damaged(path, problem)


async def verify(files: Files, folder: Path) -> None:
    for file in files.values():
        if "sha256" in file:
            await in_thread(partial(check, folder / file["name"], file))


def _load_pages(block: memory.Block, index: Path) -> None:
    try:
        pages.load(block, index)
    except pages.DamagedPackError as error:
        raise _damaged(error.path, error.problem) from None


def load_file(folder: Path, path: Path, size: int, index: str) -> None:
    """Gives the empty file PATH the contents that a save has under INDEX."""
    _load_pages(memory.Block(path, 0, size), folder / index)
    os.truncate(path, size)


async def _load_memory(guest: RunningGuest, files: Files, folder: Path) -> None:
    if not (blocks := await memory.blocks(guest.machine)):
        raise OsvhpcError(
            f"{socket.gethostname()} does not let a process write its child's memory",
            "use a node like the one that the job ran on; see kernel.yama.ptrace_scope",
        )
    for name in blocks.keys() & files.keys():
        await in_thread(partial(_load_pages, blocks[name], folder / files[name]["name"]))


async def load(guest: RunningGuest, entry: transfer.Description, folder: Path) -> None:
    """Gives the guest's new QEMU the state in a save. If that fails, the QEMU is ended."""
    try:
        await transfer.make_ready(guest, entry)
        if memory.RAM in entry["files"]:
            await _load_memory(guest, entry["files"], folder)
        with (folder / entry["files"][STATE]["name"]).open("rb") as file:
            await transfer.take_state(guest, file.fileno())
    except BaseException:
        await guest.end_machine()
        raise
