"""Writing files so that no reader, crash or concurrent job ever meets half of one."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

PARTIAL = ".partial-"
_CLOCK_TICK_NS = 20_000_000
_SECOND_NS = 1_000_000_000


class Identity(NamedTuple):
    """What changes whenever a file does. The device is left out: it differs between NFS clients."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: str | Path | int) -> Identity:
        status = os.stat(file)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def settle(self) -> None:
        """Waits until another change would get another time stamp. Call it before reading."""
        tick = _CLOCK_TICK_NS if self.changed % _SECOND_NS else _SECOND_NS + _CLOCK_TICK_NS
        remaining = self.changed + tick - time.time_ns()
        if remaining > 0:
            time.sleep(min(remaining, tick) / _SECOND_NS)


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in folders)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which becomes PATH if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}{os.urandom(8).hex()}")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def short_name(path: Path) -> Iterator[str]:
    """A name for PATH that fits in a socket's address, which has room for 107 bytes."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(os.fsencode(text))


@contextlib.contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Holds a lock that ends with its holder. Callers use it to share work, not for safety:
    some cluster file systems have no locks, and there the block runs without one,
    and is given False."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        held = True
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            held = False
        yield held
