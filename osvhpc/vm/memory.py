"""A guest's memory, read and written from outside its QEMU.

QEMU's own transfer visits every page, used or not, and cannot leave out those that an earlier save
has. The host's kernel knows which pages were ever touched, and a parent may read them.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from osvhpc.vm.machine import Machine, MonitorError

PAGE = 4096
EXTENT = 64 * PAGE
"""Memory is looked at in pieces of this size, and a block's size is a multiple of it."""
RAM = "ram"
_PAST_FIRMWARE = 1 << 20
_ENTRY = 8  # of /proc/PID/pagemap. The top two bits of its last byte say "present" and "swapped".
_IN_USE = bytes(bool(byte >> 6) for byte in range(256))
_MAPPED_AT_ONCE = 256 << 20


class Block(NamedTuple):
    """The guest's RAM, or one of its DIMMs: SIZE bytes of the file PATH, from START on."""

    path: Path
    start: int
    size: int

    def used(self) -> Iterator[int]:
        """The offset of each extent that may hold more than zeros."""
        return self._resident() if self.path.name == "mem" else self._allocated()

    def _resident(self) -> Iterator[int]:
        pages = EXTENT // PAGE
        with open(self.path.with_name("pagemap"), "rb", buffering=0) as file:
            for base in range(0, self.size, _MAPPED_AT_ONCE):
                count = min(_MAPPED_AT_ONCE, self.size - base) // PAGE
                table = os.pread(
                    file.fileno(), count * _ENTRY, (self.start + base) // PAGE * _ENTRY
                )
                if len(table) < count * _ENTRY:
                    raise ProcessLookupError(errno.ESRCH, "QEMU has ended")
                in_use, page = table[_ENTRY - 1 :: _ENTRY].translate(_IN_USE), 0
                while (page := in_use.find(1, page)) >= 0:
                    yield base + page // pages * EXTENT
                    page += pages - page % pages

    def _allocated(self) -> Iterator[int]:
        with open(self.path, "rb", buffering=0) as file:
            offset = 0
            while True:
                try:
                    offset = os.lseek(file.fileno(), self.start + offset, os.SEEK_DATA) - self.start
                except OSError as error:
                    if error.errno != errno.ENXIO:
                        raise
                    return
                if offset >= self.size:
                    return
                yield (offset := offset - offset % EXTENT)
                offset += EXTENT


def _block_at(process: Path, address: int, size: int) -> Block | None:
    """Shared pages may be in memory without being in QEMU's page tables, so their file is used."""
    for line in (process / "maps").read_text(errors="replace").splitlines():
        span, rights, offset, device, inode = line.split()[:5]
        first, last = (int(end, 16) for end in span.split("-"))
        if not first <= address < last:
            continue
        if not rights.endswith("s"):
            return Block(process / "mem", address, size)
        wanted = os.makedev(*(int(part, 16) for part in device.split(":"))), int(inode)
        for path in (process / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if ((status := path.stat()).st_dev, status.st_ino) == wanted:
                    return Block(path, int(offset, 16) + address - first, size)
    return None


async def _host_address(machine: Machine, physical: int) -> int:
    text = await machine.execute("human-monitor-command", {"command-line": f"gpa2hva {physical}"})
    return int(text.split()[-1], 16)


async def blocks(machine: Machine) -> dict[str, Block] | None:
    """By QEMU's ids. None if this host keeps a process from its child's memory."""
    process, found = Path(f"/proc/{machine.process.qemu.pid}"), {}
    try:
        start = await _host_address(machine, _PAST_FIRMWARE) - _PAST_FIRMWARE
        places = {RAM: (start, machine.spec.ram)}
        for dimm in (each["data"] for each in await machine.execute("query-memory-devices")):
            places[dimm["id"]] = await _host_address(machine, dimm["addr"]), dimm["size"]
        for name, (address, size) in places.items():
            if not (block := _block_at(process, address, size)):
                return None
            os.close(os.open(block.path, os.O_RDWR))
            next(block.used(), None)
            found[name] = block
    except (OSError, ValueError, IndexError, MonitorError):
        return None
    return found
