"""Writes the archive that Linux unpacks as its first root."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import BinaryIO

_CONSOLE = (5, 1)


def _member(
    out: BinaryIO, name: str, mode: int, data: bytes = b"", device: tuple[int, int] = (0, 0)
) -> None:
    path = os.fsencode(name.lstrip("/")) + b"\0"
    fields = (0, mode, 0, 0, 1, 0, len(data), 0, 0, *device, len(path), 0)
    for part in (b"070701" + b"".join(b"%08x" % field for field in fields) + path, data):
        out.write(part + bytes(-len(part) % 4))


def write(files: Mapping[str, bytes], out: BinaryIO) -> None:
    """FILES are absolute paths with their contents. /dev/console is always added."""
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents}
    for folder in sorted(folders - {"/"} | {"/dev"}):
        _member(out, folder, stat.S_IFDIR | 0o755)
    _member(out, "/dev/console", stat.S_IFCHR | 0o600, device=_CONSOLE)
    for name, data in sorted(files.items()):
        _member(out, name, stat.S_IFREG | 0o755, data)
    _member(out, "TRAILER!!!", 0)
