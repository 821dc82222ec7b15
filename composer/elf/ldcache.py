"""The dynamic loader's cache, /etc/ld.so.cache."""

from __future__ import annotations

import functools
import os
import struct

from osvhpc.core.filesystem import HOST, FileSystem

PATH = "/etc/ld.so.cache"
_MAGIC = b"glibc-ld.so.cache1.1"
_HEADER_SIZE = 48
_ENTRY = struct.Struct("<iIIIQ")
_X86_64 = 0x0303


@functools.lru_cache(1)
def parse(data: bytes) -> dict[str, str]:
    """Library names and their paths. Like the loader, it takes a damaged cache for an empty one."""
    start = data.find(_MAGIC)  # an older table may come first
    if start < 0:
        return {}
    data = data[start:]
    result: dict[str, str] = {}

    def text(offset: int) -> str:
        return os.fsdecode(data[offset : data.index(0, offset)])

    try:
        (count,) = struct.unpack_from("<I", data, len(_MAGIC))
        table = data[_HEADER_SIZE : _HEADER_SIZE + count * _ENTRY.size]
        for flags, name, path, _, capabilities in _ENTRY.iter_unpack(table):
            if flags == _X86_64 and not capabilities:
                result.setdefault(text(name), text(path))
    except (struct.error, ValueError):
        return {}
    return result


def read(path: str = PATH, files: FileSystem = HOST) -> dict[str, str]:
    try:
        with files.open(path) as file:
            return parse(file.read())
    except OSError:
        return {}
