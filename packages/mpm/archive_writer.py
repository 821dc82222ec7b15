"""Writes a .mpm whose bytes depend on its contents alone."""

from __future__ import annotations

import gzip
import io
import os
import tarfile
from collections.abc import Mapping
from pathlib import Path

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import Identity, replacing
from osvhpc.packages.mpm.file_tree import Item

_LEVEL = 1  # recipes are packed while a user waits for an image
_TYPES = {"file": tarfile.REGTYPE, "link": tarfile.SYMTYPE, "folder": tarfile.DIRTYPE}


class ChangedError(OsvhpcError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} changed while it was being read", "try again once it is written")


def _add_file(archive: tarfile.TarFile, header: tarfile.TarInfo, source: Path) -> None:
    with source.open("rb") as file:
        before = Identity.of(file.fileno())
        header.size = before.size
        try:
            archive.addfile(header, file)
        except OSError:
            if Identity.of(file.fileno()) == before:
                raise
        if Identity.of(file.fileno()) != before:
            raise ChangedError(source)


def _add(archive: tarfile.TarFile, path: str, entry: Item | bytes) -> None:
    header = tarfile.TarInfo(path.lstrip("/"))  # no owner, no time
    if isinstance(entry, bytes):
        header.size = len(entry)
        archive.addfile(header, io.BytesIO(entry))
        return
    header.type, header.linkname = _TYPES[entry.kind], entry.target or ""
    header.mode = 0o755 if entry.executable or entry.kind != "file" else 0o644
    if entry.source:
        _add_file(archive, header, entry.source)
    else:
        archive.addfile(header)


def write(entries: Mapping[str, Item | bytes], target: Path) -> None:
    """ENTRIES are by absolute path. TARGET appears whole or not at all."""
    with (
        replacing(target) as partial,
        partial.open("wb") as file,
        gzip.GzipFile("", "wb", _LEVEL, file, mtime=0) as packed,
        tarfile.TarFile(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive,
    ):
        for path in sorted(entries, key=os.fsencode):
            _add(archive, path, entries[path])
