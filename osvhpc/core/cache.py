"""A folder of files that are made once, found by a key, and dropped when least recently used."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path

from osvhpc.core import places
from osvhpc.core.files import PARTIAL, locked, replacing

_KEEP_SECONDS = 600  # a job may be about to open what it was just given
_PARTIAL_SECONDS = 3600


def entry(kind: str, key: object) -> Path:
    """Where the file for KEY is or would be. The key's repr must say all that shapes the file."""
    return Path(places.cache(), kind, hashlib.sha256(ascii(key).encode()).hexdigest()[:32])


def cached(kind: str, key: object, make: Callable[[Path], None], limit: int | None = None) -> Path:
    """The file for KEY, made now if it is missing. LIMIT is the most bytes to keep of its kind."""
    path = entry(kind, key)
    with contextlib.suppress(OSError):  # a node may see the cache read-only
        os.utime(path)
    if path.exists():
        return path
    with locked(path.parent / ".locks" / path.name[0]):
        if not path.exists():
            with replacing(path) as partial:
                make(partial)
                with partial.open("rb") as file:
                    os.fsync(file.fileno())
    if limit is not None:
        prune(path.parent, limit)
    return path


def prune(folder: Path, limit: int) -> None:
    """Removes the oldest files beyond LIMIT bytes, and what killed jobs left half written."""
    files = []
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            if path.name.startswith(PARTIAL) and _age(path) > _PARTIAL_SECONDS:
                path.unlink()
            elif not path.name.startswith(".") and stat.S_ISREG(status.st_mode):
                files.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        with contextlib.suppress(OSError):
            if total > limit and _age(path) > _KEEP_SECONDS:  # it may have been used since
                path.unlink()


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime
