"""Squashfs images, alone or inside Apptainer's SIF files. unsquashfs reads them."""

from __future__ import annotations

import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path

from osvhpc.composer.roots import folders
from osvhpc.composer.roots.builder import MOST_ENTRIES, OTHER_ARCHITECTURE, Builder
from osvhpc.composer.roots.root_file import UnfitError
from osvhpc.core import tools

_MAGIC = b"hsqs"
_BYTES_USED = struct.Struct("<40xQ")
_SIF_MAGIC, _SIF_MAGIC_AT = b"SIF_MAGIC", 32
_SIF_HEADER = struct.Struct("<88x2q")  # how many descriptors there are, and where
# Type, whether it is used, offset, size; and for a partition its file system, use and architecture.
_SIF_DESCRIPTOR = struct.Struct("<i?12x2q168x2i2s374x")
_MOST_DESCRIPTORS = 4096
_PARTITION, _OCI_INDEX, _PRIMARY, _SQUASHFS, _AMD64 = 0x4004, 0x400A, 2, 1, b"02"
_ARCHITECTURES = {b"01": "386", b"03": "arm", b"04": "arm64", b"06": "ppc64le", b"12": "riscv64"}
_LISTED = re.compile(rb"([-dlcbps])\S{9} \S+ +(\d+)")
_QUEUES = ("-da", "16", "-fr", "16")  # MiB, where it would take 256 for each
_PACKAGE = "squashfs-tools"


def _in_sif(fd: int) -> int:
    count, at = _SIF_HEADER.unpack(os.pread(fd, _SIF_HEADER.size, 0))
    size = _SIF_DESCRIPTOR.size
    if not 0 <= at < 1 << 40:
        raise UnfitError("it is damaged")
    for index in range(min(count, _MOST_DESCRIPTORS)):
        fields = _SIF_DESCRIPTOR.unpack(os.pread(fd, size, at + index * size))
        kind, is_used, offset, _, system, use, architecture = fields
        if is_used and kind == _OCI_INDEX:
            raise UnfitError("it is an OCI-SIF file", "build it without --oci")
        if is_used and (kind, use) == (_PARTITION, _PRIMARY) and 0 <= offset < 1 << 40:
            if architecture != _AMD64:
                name = _ARCHITECTURES.get(architecture, "another architecture")
                raise UnfitError(f"it is for {name}", OTHER_ARCHITECTURE)
            if system != _SQUASHFS:
                raise UnfitError("its file system is encrypted or is ext3", "build a plain SIF")
            return int(offset)
    raise UnfitError("it has no system partition")


def offset_in(path: Path) -> int | None:
    """Where the squashfs image starts. None if the file is of another kind."""
    with path.open("rb") as file:
        start, fd = file.read(_SIF_MAGIC_AT + len(_SIF_MAGIC)), file.fileno()
        if not start.startswith(_MAGIC) and start[_SIF_MAGIC_AT:] != _SIF_MAGIC:
            return None
        try:
            offset = 0 if start.startswith(_MAGIC) else _in_sif(fd)
            (size,) = _BYTES_USED.unpack(os.pread(fd, _BYTES_USED.size, offset))
        except struct.error:
            raise UnfitError("it is cut off") from None
        if offset + size > os.fstat(fd).st_size:
            raise UnfitError("it is cut off")
        return offset


def _check_size(unsquashfs: list[str], image: Path, limit: int) -> None:
    """By its listing, before anything is unpacked."""
    words, total = [*unsquashfs, "-lls", str(image)], 0
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as lister:
        for count, line in enumerate(lister.stdout or ()):
            if (found := _LISTED.match(line)) and found[1] == b"-":
                total += int(found[2])
            if total > limit or count > MOST_ENTRIES:
                lister.kill()
                most = f"{limit >> 20} MiB" if total > limit else f"{MOST_ENTRIES:,} entries"
                raise UnfitError(f"it expands past its limit of {most}")


def add(image: Path, offset: int, root: Builder) -> None:
    """It passes through a folder in TMPDIR."""
    image = image.absolute()
    unsquashfs = [tools.find("unsquashfs", _PACKAGE), *(["-o", str(offset)] if offset else [])]
    _check_size(unsquashfs, image, root.limit)
    with tempfile.TemporaryDirectory(prefix="osvhpc-root-") as scratch:
        top = Path(scratch, "root")
        words = [*unsquashfs, "-n", "-no-xattrs", "-p", "4", *_QUEUES, "-d", str(top), str(image)]
        # Without umask 0 it would take the user's umask off every mode.
        result = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, umask=0)
        lines = os.fsdecode(result.stderr).splitlines()
        problems = [line for line in lines if line.strip() and "not superuser" not in line]
        if result.returncode and (problems or not lines):  # devices are not needed
            cure = "build it again, or name a folder with more room in TMPDIR"
            raise UnfitError(f"unsquashfs says {' '.join(problems[:2])[:300]!r}", cure)
        folders.add(top, root, is_scratch=True)
