"""Reads a disk image back by its format alone, sharing no code with the writer."""

import os
import struct
from dataclasses import dataclass

SECTOR = 512
FOLDER = "folder"


@dataclass(frozen=True)
class Symlink:
    target: str


def read_disk(disk):
    """Maps each path in the root partition to its bytes, a Symlink, or FOLDER."""
    assert disk[510:512] == b"\x55\xaa"
    chs_sector, kind, first, count = struct.unpack_from("<2xBxB3xII", disk, 0x1CE)
    assert chs_sector & 0x3F, "OSv would skip the partition"
    assert kind == 0x83
    assert 0 < first < first + count <= len(disk) // SECTOR
    return read_rofs(disk[first * SECTOR : (first + count) * SECTOR])


def read_rofs(data):
    """The same for a bare file system. The root itself is left out."""
    magic, version, block, first, blocks, *counts = struct.unpack_from("<8Q", data)
    assert (magic, version, block) == (0xDEADBEAD, 1, SECTOR)
    assert (first + blocks) * SECTOR <= len(data)
    tables, at = data[first * SECTOR : (first + blocks) * SECTOR], 0

    def take(layout):
        nonlocal at
        fields = struct.unpack_from(layout, tables, at)
        at += struct.calcsize(layout)
        return fields

    def text():
        (length,) = take("<H")
        return os.fsdecode(take(f"{length}s")[0])

    entries = [(take("<Q")[0], text()) for _ in range(counts[0])]
    links = [text() for _ in range(counts[1])]
    inodes = [take("<4Q") for _ in range(counts[2])]
    assert [inode[1] % 2**32 for inode in inodes] == list(range(1, len(inodes) + 1))

    tree, pending = {}, [("", 1)]
    while pending:
        path, number = pending.pop()
        assert path not in tree
        mode, _, offset, count = inodes[number - 1]
        if mode == 0x4000:
            assert offset + count <= len(entries)
            tree[path] = FOLDER
            pending += [(f"{path}/{name}", child) for child, name in entries[offset:][:count]]
        elif mode == 0xA000:
            tree[path] = Symlink(links[offset])
        else:
            assert mode == 0x8000
            assert SECTOR <= offset * SECTOR <= first * SECTOR - count
            tree[path] = data[offset * SECTOR : offset * SECTOR + count]
    assert len(tree) == len(inodes)
    assert tree.pop("") == FOLDER
    return tree
