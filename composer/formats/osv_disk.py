"""A disk for OSv: a partition table, and a ROFS root in the partition where OSv looks."""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from osvhpc.composer.formats import rofs
from osvhpc.core.errors import UsageError

ROOT_OFFSET = 1 << 20
ROOT_ENTRY = 0x1CE
PARTITION = struct.Struct("<x3sB3sII")
COMMAND_LINE = slice(512, 32768)
_SIGNATURE = 0x1FE
_LINUX_PARTITION = 0x83
_BEYOND_CHS = b"\xfe\xff\xff"  # OSv skips an entry whose CHS sector is 0
# The boot sector keeps its stack in the page of its own code. An emulator then checks that code on
# every push, and unpacking the kernel takes ten times as long. This is `mov $0x7c00, %sp` and the
# next instruction, and the same with 0x7000.
_MOVE_STACK = (bytes.fromhex("bc007cb80124"), bytes.fromhex("bc0070b80124"))

FSTAB = b"""\
/dev/vblk0.1 / rofs defaults 0 0
none /dev devfs defaults 0 0
none /proc procfs defaults 0 0
none /sys sysfs defaults 0 0
"""
MOUNT_POINTS = ("/dev", "/proc", "/sys", "/tmp")
_SKELETON: dict[str, rofs.Entry] = {
    "/etc/fstab": FSTAB + b"none /tmp ramfs defaults 0 0\n",
    **{name: rofs.Folder() for name in MOUNT_POINTS},
}


def bootable(loader: bytes, command_line: str) -> bytes:
    """The start of a disk that a BIOS boots. LOADER is a kernel's loader.img."""
    room = COMMAND_LINE.stop - COMMAND_LINE.start
    if len(text := os.fsencode(command_line)) >= room:
        raise UsageError(f"the kernel's options take more than {room} bytes", "use fewer")
    sector = loader[: COMMAND_LINE.start].replace(*_MOVE_STACK)
    return sector + text.ljust(room, b"\0") + loader[COMMAND_LINE.stop :]


def append(
    entries: Mapping[str, rofs.Entry], out: BinaryIO, head: bytes = b"", series: int = 0
) -> int:
    """Writes a disk from OUT's position on, and returns its size."""
    start = out.tell()
    root = max(len(head) + -len(head) % ROOT_OFFSET, ROOT_OFFSET)
    out.write(head)
    out.truncate(start + root)
    out.seek(start + root)
    size = rofs.write({**_SKELETON, **entries}, out, series)
    out.seek(start + ROOT_ENTRY)
    sectors = (root // rofs.BLOCK, size // rofs.BLOCK)
    out.write(PARTITION.pack(_BEYOND_CHS, _LINUX_PARTITION, _BEYOND_CHS, *sectors))
    out.seek(start + _SIGNATURE)
    out.write(b"\x55\xaa")
    return root + size


def write(entries: Mapping[str, rofs.Entry], path: Path, series: int = 0) -> None:
    with path.open("wb") as out:
        append(entries, out, series=series)
