"""The files that are on a node for one job alone: its agent's folder, and MPI's segments."""

from __future__ import annotations

import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from osvhpc.job.state.saved_ranks import PrivateFile
from osvhpc.vm.process import QEMU_LOG
from osvhpc.vm.qemu import CONSOLE_LOG

SEGMENTS = "/dev/shm/mpich_"
"""Open MPI is told to keep its own in the agent's folder."""
_OF_DAEMONS = ("ompi.", "prte")  # a new launcher's daemons make their own
_INLINE = 16 << 10
_one_at_a_time = threading.Lock()


def prefixes(folder: str, session: str) -> list[str]:
    """How their paths begin."""
    return [SEGMENTS, *(os.path.realpath(each) + "/" for each in (folder, session) if each)]


def _walk(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = (name for name in folders if not name.startswith(_OF_DAEMONS))
        yield from (os.path.join(parent, name) for name in (*folders, *files))


def collect(
    folder: str, opened: Iterable[str], store: Callable[[Path, int], str]
) -> Iterator[PrivateFile]:
    """All that is in FOLDER, and the others that are OPENED."""
    for path in sorted({*_walk(os.path.realpath(folder)), *opened}):
        mode, size = (status := os.lstat(path)).st_mode, status.st_size
        if stat.S_ISLNK(mode):
            yield PrivateFile(path, mode, contents=os.readlink(os.fsencode(path)))
        elif stat.S_ISDIR(mode):
            yield PrivateFile(path, mode)
        elif stat.S_ISREG(mode) and size > _INLINE and not path.endswith((QEMU_LOG, CONSOLE_LOG)):
            yield PrivateFile(path, mode, size, index=store(Path(path), size))
        elif stat.S_ISREG(mode) and not path.endswith((QEMU_LOG, CONSOLE_LOG)):
            yield PrivateFile(path, mode, size, Path(path).read_bytes())


def _put_back(files: Iterable[PrivateFile], load: Callable[[Path, int, str], None]) -> None:
    for file in files:
        (path := Path(file.path)).parent.mkdir(0o700, parents=True, exist_ok=True)
        if stat.S_ISDIR(file.mode):
            path.mkdir(0o700, exist_ok=True)
            continue
        path.unlink(missing_ok=True)
        if stat.S_ISLNK(file.mode):
            os.symlink(file.contents, path)
            continue
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as made:
            made.write(file.contents)
        if file.index:
            load(path, file.size, file.index)
        path.chmod(stat.S_IMODE(file.mode))


def put_back_once(
    files: Sequence[PrivateFile], load: Callable[[Path, int, str], None], made: set[str]
) -> None:
    """Leaves out those that are in MADE, which other guests may have open by now."""
    with _one_at_a_time:
        _put_back([file for file in files if file.path not in made], load)
        made.update(file.path for file in files)
