"""Reads a composed image on the host: its record and its files."""

from __future__ import annotations

import contextlib
import os
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from osvhpc.composer.formats import osv_disk, qcow2, rofs
from osvhpc.composer.image import record
from osvhpc.core.errors import UsageError
from osvhpc.core.records import DamagedError
from osvhpc.packages.mpm.file_tree import Item, LinkLoopError, follow

_LARGEST_TABLES = 1 << 28
_FOLDER = Item("folder", None, None, False, "the image")
_FILE = Item("file", None, None, False, "the image")


class ImageFile:
    def __init__(self, path: Path, fd: int) -> None:
        self.path, self.fd = path, fd
        is_qcow2 = os.pread(fd, len(qcow2.MAGIC), 0) == qcow2.MAGIC
        self.format = "qcow2" if is_qcow2 else "raw"
        self._qcow2 = qcow2.Reader(fd) if is_qcow2 else None
        self.size = self._qcow2.size if self._qcow2 else os.fstat(fd).st_size
        self.tree: dict[str, Item] = {}
        self.root_offset = 0
        self.inode_ends: dict[str, int] = {}
        """For each file, where on the disk its inode ends."""
        self._extents: dict[str, tuple[int, int]] = {}

    def read_at(self, offset: int, size: int) -> bytes:
        if offset + size > self.size:
            raise ValueError("it is cut off")
        return self._qcow2.read(offset, size) if self._qcow2 else os.pread(self.fd, size, offset)

    def is_ours(self) -> bool:
        line = self.read_at(0, osv_disk.COMMAND_LINE.stop)[osv_disk.COMMAND_LINE].partition(b"\0")[
            0
        ]
        return line.endswith(f" {record.RUNTIME}".encode())

    def load(self) -> None:
        start = osv_disk.PARTITION.unpack(self.read_at(osv_disk.ROOT_ENTRY, 16))[3] * rofs.BLOCK
        self.root_offset = start
        magic, _, _, first, blocks, *counts = struct.unpack("<8Q", self.read_at(start, 64))
        if magic != rofs.MAGIC or blocks * rofs.BLOCK > _LARGEST_TABLES:
            raise ValueError("it has no file system")
        tables = self.read_at(start + first * rofs.BLOCK, blocks * rofs.BLOCK)
        at = 0

        def texts(count: int, header: struct.Struct) -> Iterator[tuple[int, str]]:
            nonlocal at
            for _ in range(count):
                fields = header.unpack_from(tables, at)
                at += header.size + fields[-1]
                yield fields[0], os.fsdecode(tables[at - fields[-1] : at])

        names = list(texts(counts[0], struct.Struct("<QH")))
        links = list(texts(counts[1], struct.Struct("<H")))
        inodes = list(struct.iter_unpack("<4Q", tables[at : at + 32 * counts[2]]))
        pending = [(1, "")]
        for number, path in pending:  # grows as folders are met
            mode, _, offset, count = inodes[number - 1]
            if len(pending) > len(inodes):
                raise ValueError("its folders form a loop")
            if stat.S_ISDIR(mode):
                pending += [
                    (each, f"{path}/{name}") for each, name in names[offset : offset + count]
                ]
                self.tree[path] = _FOLDER
            elif stat.S_ISLNK(mode):
                self.tree[path] = Item("link", None, links[offset][1], False, "the image")
            else:
                self.tree[path] = _FILE
                self.inode_ends[path] = start + first * rofs.BLOCK + at + 32 * number
                self._extents[path] = (start + offset * rofs.BLOCK, count)
        del self.tree[""]
        self.record = record.load(self.read(record.RECORD) or b"", self.path)

    def read(self, path: str, limit: int | None = None) -> bytes | None:
        """None if PATH names no file."""
        try:
            offset, size = self._extents[follow(self.tree, path)]
        except (KeyError, LinkLoopError):
            return None
        return self.read_at(offset, size if limit is None else min(size, limit))


def is_image(path: str | Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return ImageFile(Path(path), file.fileno()).is_ours()
    return False


@contextlib.contextmanager
def opened(path: Path) -> Iterator[ImageFile]:
    """Damage that is met inside the block becomes a DamagedError."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file", "name an image that `osvhpc compose` wrote")
    with path.open("rb") as file:
        try:
            image = ImageFile(path, file.fileno())
            if image.size < osv_disk.COMMAND_LINE.stop or not image.is_ours():
                raise UsageError(
                    f"{path} is not an image of osvhpc's", "`osvhpc compose` makes one"
                )
            image.load()
            yield image
        except (ValueError, IndexError, OverflowError, struct.error) as error:
            raise DamagedError(path, str(error), "compose it again") from None
