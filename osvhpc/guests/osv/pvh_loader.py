"""OSv's kernel as a file that this QEMU's -kernel can start."""

from __future__ import annotations

import struct
from pathlib import Path

from osvhpc.composer.elf import elf_file
from osvhpc.core import cache
from osvhpc.core.errors import OsvhpcError
from osvhpc.guests import toolchain
from osvhpc.packages.kernels.osv_kernels import Kernel
from osvhpc.vm import capabilities

_KEPT = 64 << 20
_LOAD_ADDRESS = 1 << 20  # where QEMU puts all of a bzImage but its real-mode part
_HIGHEST_ADDRESS = 256 << 20
_PVH_ENTRY_NOTE = "Xen 18"  # its owner and type


def _real_mode_part(entry: int) -> bytes:
    with elf_file.opened(str(toolchain.build("boot", ("-nostdlib", "-r")))) as loader:
        code = next(each for each in loader.iter_sections() if each.name == ".text").data()
    return bytes(code[:-4]) + struct.pack("<I", entry)


def _wrap(source: Path) -> bytes:
    """The kernel's segments as they lie in memory, behind runtime/boot/pvh_loader.S."""
    from elftools.elf.segments import NoteSegment  # slow to import

    with elf_file.opened(str(source)) as kernel:
        parts = (part for part in kernel.iter_segments() if isinstance(part, NoteSegment))
        notes = (note for part in parts for note in part.iter_notes())
        entries = [n for n in notes if f"{n['n_name']} {n['n_type']}" == _PVH_ENTRY_NOTE]
        segments = [(s["p_paddr"], s["p_memsz"], s.data()) for s in kernel.iter_segments("PT_LOAD")]
    end = max(address + size for address, size, _ in segments)
    if not entries or min(segments)[0] < _LOAD_ADDRESS or end > _HIGHEST_ADDRESS:
        raise OsvhpcError(f"{source} is not a PVH kernel", "use a release of OSv's")
    memory = bytearray(end)
    for address, _, data in segments:
        memory[address : address + len(data)] = data
    entry = int.from_bytes(entries[0]["n_descdata"][:4], "little")
    return _real_mode_part(entry) + memory[_LOAD_ADDRESS:]


def boot_file(kernel: Kernel, qemu: str) -> Path:
    if capabilities.of(qemu).pvh:
        return kernel.elf

    def make(path: Path) -> None:
        path.write_bytes(_wrap(kernel.elf))

    loader = [path.read_bytes() for path in toolchain.files_of("boot")]
    return cache.cached("wrapped-kernels", (kernel.sha256, loader), make, _KEPT)
