"""Notices a stored package whose files are no longer those that were stored."""

from __future__ import annotations

import os
from collections.abc import Iterator

from osvhpc.core import cache, records
from osvhpc.core.files import Identity
from osvhpc.packages.mpm import archive_reader, digests, tar_reader
from osvhpc.packages.mpm.manifest import silent
from osvhpc.packages.store.package_store import ARCHIVE, FILES, Stored


def _listing(root: str, folder: str = "") -> Iterator[tuple[str, Identity | str | None]]:
    """Each path in a guest, with a file's identity, a link's target, or None for a folder."""
    with os.scandir(root + folder) as entries:
        for entry in entries:
            path = f"{folder}/{entry.name}"
            if entry.is_symlink():
                yield path, os.readlink(entry.path)
            elif entry.is_dir():
                yield path, None
                yield from _listing(root, path)
            else:
                yield path, Identity.of(entry.path)


def _compare(stored: Stored, found: dict[str, Identity | str | None]) -> None:
    if digests.digest(stored.archive) != stored.sha256:
        raise ValueError(f"{ARCHIVE} has changed")
    contents = archive_reader.examine(stored.archive, stored.archive, silent, made_here=True)
    if path := min(found.keys() ^ contents.tree.keys(), default=None):
        raise ValueError(f"{FILES}{path} {'was added' if path in found else 'is missing'}")
    for path, now in found.items():
        is_file = path in contents.files
        if not (isinstance(now, Identity) if is_file else now == contents.tree[path].target):
            raise ValueError(f"{FILES}{path} has changed")
    with tar_reader.opened(stored.archive, archive_reader.MAX_BYTES) as stream:
        wanted = [digests.of_blocks(stream.data()) for _ in stream]
    for path, (member, _) in contents.files.items():
        if digests.digest(stored.root / path[1:]) != wanted[member]:
            raise ValueError(f"{FILES}{path} has changed")


def require(stored: Stored, *, just_unpacked: bool = False) -> None:
    """Compares the unpacked files with the archive, and that with its digest. They are read again
    only when one has changed. Files that were JUST_UNPACKED are only noted as good."""
    found, archive = dict(sorted(_listing(str(stored.root)))), Identity.of(stored.archive)

    def check() -> None:
        files = [archive, *(each for each in found.values() if isinstance(each, Identity))]
        max(files, key=lambda each: each.changed).settle()
        if not just_unpacked:
            _compare(stored, found)

    cure = f"`osvhpc package remove {stored.name}`, then get it again"
    with records.reading(f"the package in {stored.folder}", cure):
        cache.check_once((stored.sha256, archive, found), check)
