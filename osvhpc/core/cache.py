"""A folder of files that are made once, found by a key, and dropped when least recently used.

Each entry has a seal: a small file with the entry's checksum and identity. An entry that no longer
fits its seal is made again. A large entry is read only when its identity has changed, so a use is
recorded in the seal's time stamp, and the entry's own stays as it is.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from osvhpc.core import places
from osvhpc.core.files import PARTIAL, Identity, locked, replacing, write_text

_KEEP_SECONDS = 600  # a job may be about to open what it was just given
_PARTIAL_SECONDS = 3600
_SEALS = ".seals"
_ALWAYS_READ = 256 << 10
_CHECKS_KEPT = 8 << 10


def entry(kind: str, key: object) -> Path:
    """Where the file for KEY is or would be. The key's repr must say all that shapes the file."""
    return Path(places.cache(), kind, hashlib.sha256(ascii(key).encode()).hexdigest()[:32])


def _seal_of(path: Path) -> Path:
    return path.parent / _SEALS / path.name


def _read_seal(path: Path) -> tuple[int, Identity] | None:
    try:
        checksum, *numbers = map(int, _seal_of(path).read_bytes().split())
        return checksum, Identity(*numbers)
    except (OSError, ValueError, TypeError):
        return None


def _write_seal(path: Path, checksum: int, identity: Identity) -> None:
    write_text(_seal_of(path), " ".join(map(str, (checksum, *identity))))


def _examine(path: Path) -> tuple[int, Identity]:
    """The file's checksum, and an identity that any later change to a large file will alter."""
    with path.open("rb", buffering=0) as file:
        checksum, identity = 0, Identity.of(file.fileno())
        if identity.size > _ALWAYS_READ:
            identity.settle()
        while block := file.read(_ALWAYS_READ):
            checksum = zlib.crc32(block, checksum)
    return checksum, identity


def seal(path: Path) -> None:
    """Records what the entry at PATH holds. Call it once the entry is in its place."""
    _write_seal(path, *_examine(path))


def is_intact(path: Path) -> bool:
    """Whether the entry at PATH is there, and holds what it did when it was sealed. Asking counts
    as a use of it."""
    if not (sealed := _read_seal(path)):
        return False
    try:
        found = sealed
        if sealed[1].size <= _ALWAYS_READ or Identity.of(path) != sealed[1]:
            found = _examine(path)
    except OSError:
        return False
    if found[0] != sealed[0] or found[1].size != sealed[1].size:
        return False
    with contextlib.suppress(OSError):  # a node may see the cache read-only
        if found == sealed:
            os.utime(_seal_of(path))
        else:  # it was copied or touched, and need not be read again next time
            _write_seal(path, *found)
    return True


def cached(kind: str, key: object, make: Callable[[Path], None], limit: int | None = None) -> Path:
    """The file for KEY, made now if it is missing or damaged. LIMIT is the most bytes to keep of
    its kind."""
    path = entry(kind, key)
    if is_intact(path):
        return path
    with locked(path.parent / ".locks" / path.name[0]):
        if not is_intact(path):
            with replacing(path) as partial:
                make(partial)
                with partial.open("rb") as file:
                    os.fsync(file.fileno())
            seal(path)
    if limit is not None:
        prune(path.parent, limit)
    return path


def check_once(key: object, check: Callable[[], None]) -> None:
    """Runs CHECK, unless it has passed for KEY before. It fails by raising."""
    if not is_intact(path := entry("checked", key)):
        check()
        with contextlib.suppress(OSError):  # a full or read-only cache only costs time
            write_text(path, "passed")
            seal(path)
            prune(path.parent, _CHECKS_KEPT)


def prune(folder: Path, limit: int) -> None:
    """Removes the oldest files beyond LIMIT bytes, and what killed jobs left half written."""
    files = []
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            if path.name.startswith(PARTIAL) and _age(path) > _PARTIAL_SECONDS:
                path.unlink()
            elif not path.name.startswith(".") and stat.S_ISREG(status.st_mode):
                files.append((status.st_size, path))
    if sum(size for size, _ in files) <= limit:
        return
    total = 0
    for size, path in sorted(files, key=lambda file: _age(file[1])):
        total += size
        with contextlib.suppress(OSError):
            if total > limit and _age(path) > _KEEP_SECONDS:  # it may have been used since
                path.unlink()
                _seal_of(path).unlink()


def _age(path: Path) -> float:
    """Seconds since the file was last used or, if it has no seal that fits, last written."""
    try:
        sealed = _read_seal(path)
        stamped = _seal_of(path) if sealed and sealed[1] == Identity.of(path) else path
        return time.time() - stamped.stat().st_mtime
    except OSError:
        return 0  # another job has just pruned it
