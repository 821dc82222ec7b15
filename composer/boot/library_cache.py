"""An OSv guest's library cache: a read-only disk with copies of what its programs load."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from osvhpc.composer.elf.closure import Closure
from osvhpc.composer.formats import osv_disk, rofs
from osvhpc.core import cache
from osvhpc.core.filesystem import HOST, FileSystem

# The runtime's fs/library_cache.c has the same two paths.
COPIES = "/host"
INDEX = "/osvhpc/index"
_FORMAT = 2
_KIND = "images"  # the cache's folder for all disks that the cache_size setting limits
_PAGE = 4096  # OSv cannot map a smaller file from ROFS


class Plan(msgspec.Struct, frozen=True):
    entries: tuple[tuple[str, rofs.Entry], ...]


def plan(
    closures: Iterable[Closure],
    own_files: Mapping[str, rofs.Entry],
    more: Iterable[str] = (),
    files: FileSystem = HOST,
) -> Plan:
    """Copies of all that the programs load, with an index from host files to their copies."""
    paths = sorted(
        {member.real_path for closure in closures for member in closure.members} | {*more}
    )
    copies = [rofs.Copy(path, files.identity(path), files) for path in paths]
    copies = [copy for copy in copies if copy.identity.size >= _PAGE]
    index = b"".join(
        b"%d %d %d %d %s\0" % (*c.identity, os.fsencode(c.source))
        for c in copies
        if min(c.identity) >= 0
    )
    entries = {**own_files, INDEX: index, **{COPIES + copy.source: copy for copy in copies}}
    return Plan(tuple(sorted(entries.items())))


def compose(planned: Plan, cache_size: int) -> Path:
    """The plan is the cache's key and holds each file's identity, so no copy goes stale."""
    short = (hashlib.sha256(e).digest() if isinstance(e, bytes) else e for _, e in planned.entries)
    key = ascii((_FORMAT, [name for name, _ in planned.entries], list(short)))

    def make(path: Path) -> None:
        series = int(cache.entry(_KIND, key).name[:7], 16) + 1
        osv_disk.write(dict(planned.entries), path, series)

    return cache.cached(_KIND, key, make, cache_size)
