"""The used pages of a guest's RAM, at the end of a file. They are followed by the place and size
of each run of them, and then by the number of runs."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

_PAGE = 4096
_ZEROS = bytes(_PAGE)
_RUN, _COUNT = struct.Struct("<QQ"), struct.Struct("<Q")


def _allocated_pages(ram: int) -> Iterator[int]:
    end = 0
    with contextlib.suppress(OSError):  # ENXIO: no more data
        while True:
            start = os.lseek(ram, end, os.SEEK_DATA)
            yield from range(start, end := os.lseek(ram, start, os.SEEK_HOLE), _PAGE)


def append(file: BinaryIO, ram: int) -> None:
    runs: list[list[int]] = []
    for place in _allocated_pages(ram):
        if (page := os.pread(ram, _PAGE, place)) != _ZEROS:
            file.write(page)
            if not runs or sum(runs[-1]) != place:
                runs.append([place, 0])
            runs[-1][1] += _PAGE
    file.write(b"".join(_RUN.pack(*run) for run in runs) + _COUNT.pack(len(runs)))


def load(file: int, ram: int) -> None:
    """RAM must be empty. FILE's position stays as it is."""
    end = os.fstat(file).st_size - _COUNT.size
    table = _COUNT.unpack(os.pread(file, _COUNT.size, end))[0] * _RUN.size
    runs = list(_RUN.iter_unpack(os.pread(file, table, end - table)))
    at = end - table - sum(size for _, size in runs)
    for place, size in runs:
        os.lseek(ram, place, os.SEEK_SET)
        end = at + size
        while at < end:
            at += os.sendfile(ram, file, at, end - at)
