"""QEMU's qcow2 format, written with no tool and no second copy, and read back."""

from __future__ import annotations

import functools
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import BinaryIO

MAGIC = b"QFI\xfb"
_CLUSTER_BITS = 16
CLUSTER = 1 << _CLUSTER_BITS
_HEADER = struct.Struct(">4sIQIIQIIQQIIQQQQII")
_UNSHARED = 1 << 63
_COMPRESSED = 1 << 62
_OFFSET = (1 << 56) - 512
_ZEROS = 1
_DIRTY = 1
_REFCOUNT_ORDER = 4  # 16 bits to a count


def _clusters(size: int) -> int:
    return -(-size // CLUSTER)


def _table(first: int, count: int, flags: int) -> Iterable[bytes]:
    yield from (struct.pack(">Q", (first + index) * CLUSTER | flags) for index in range(count))
    yield bytes(-8 * count % CLUSTER)


def _finish(out: BinaryIO, size: int, numbers: Sequence[int]) -> None:
    """Adds the tables and the header. After its first cluster, OUT has the disk's clusters with
    these NUMBERS, in that order."""
    data, leaves = len(numbers), _clusters(8 * _clusters(size))
    entries = bytearray(leaves * CLUSTER)
    for place, number in enumerate(numbers, 1):
        struct.pack_into(">Q", entries, 8 * number, place * CLUSTER | _UNSHARED)
    top = 1 + data + leaves
    counts = top + _clusters(8 * leaves)
    blocks = 0
    while _clusters(2 * (total := counts + blocks + _clusters(8 * blocks))) > blocks:
        blocks += 1
    out.seek((1 + data) * CLUSTER)
    out.write(entries)
    out.writelines(_table(1 + data, leaves, _UNSHARED))
    out.write((b"\0\1" * total).ljust(blocks * CLUSTER, b"\0"))
    out.writelines(_table(counts, blocks, 0))
    out.seek(0)
    places = (leaves, top * CLUSTER, (counts + blocks) * CLUSTER, _clusters(8 * blocks))
    rest = (0, 0, 0, 0, 0, _REFCOUNT_ORDER, _HEADER.size)
    out.write(_HEADER.pack(MAGIC, 3, 0, 0, _CLUSTER_BITS, size, 0, *places, *rest))


def wrap(out: BinaryIO, size: int) -> None:
    """Makes an image of the SIZE bytes that follow OUT's first cluster."""
    _finish(out, size, range(_clusters(size)))


def write_overlay(
    out: BinaryIO, size: int, changes: Mapping[int, bytes], original: Callable[[int], bytes]
) -> None:
    """Writes an image that has only the clusters touched by CHANGES, which are bytes by their
    offsets. ORIGINAL gives the cluster at an offset of the backing disk, which QEMU is told of
    when it starts."""
    clusters: dict[int, bytearray] = {}
    for offset, data in changes.items():
        while data:
            number, skipped = divmod(offset, CLUSTER)
            if number not in clusters:
                clusters[number] = bytearray(original(number * CLUSTER).ljust(CLUSTER, b"\0"))
            part, data = data[: CLUSTER - skipped], data[CLUSTER - skipped :]
            clusters[number][skipped : skipped + len(part)] = part
            offset += len(part)
    out.seek(CLUSTER)
    out.writelines(clusters.values())
    _finish(out, size, list(clusters))


class Reader:
    """Raises ValueError for what it cannot read: damage, encryption or a backing file."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._file_size = os.fstat(fd).st_size
        fields = _HEADER.unpack(self._stored(0, _HEADER.size))
        _, version, backing, _, self._bits, self.size, encrypted, _, self._top = fields[:9]
        unknown = version > 2 and fields[13] & ~_DIRTY
        if backing or encrypted or unknown or not 9 <= self._bits <= 21:
            raise ValueError("it uses a qcow2 feature that osvhpc does not read")
        self._cluster = functools.lru_cache(4)(self._read_cluster)

    def _stored(self, offset: int, size: int) -> bytes:
        if offset + size > self._file_size:
            raise ValueError("it is cut off")
        return os.pread(self._fd, size, offset)

    def _entry(self, table: int, index: int) -> int:
        return int.from_bytes(self._stored(table + 8 * index, 8), "big") if table else 0

    def _read_cluster(self, number: int) -> bytes:
        size = 1 << self._bits
        leaf, index = divmod(number, size // 8)
        entry = self._entry(self._entry(self._top, leaf) & _OFFSET, index)
        if entry & _COMPRESSED:
            packed = os.pread(self._fd, 2 * size, entry & (1 << 70 - self._bits) - 1)
            try:
                return zlib.decompressobj(-15).decompress(packed, size).ljust(size, b"\0")
            except zlib.error as error:
                raise ValueError(str(error)) from None
        if entry & _ZEROS or not entry & _OFFSET:
            return bytes(size)
        return self._stored(entry & _OFFSET, size)

    def read(self, offset: int, size: int) -> bytes:
        numbers = range(offset >> self._bits, (offset + size - 1 >> self._bits) + 1)
        skipped = offset % (1 << self._bits)
        return b"".join(map(self._cluster, numbers))[skipped : skipped + size]
