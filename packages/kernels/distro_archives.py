"""Reads files out of .deb and .rpm packages, on a host that has neither dpkg nor rpm."""

from __future__ import annotations

import bz2
import gzip
import hashlib
import io
import lzma
import os
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import arpy  # type: ignore[import-untyped]
import rpmfile  # type: ignore[import-untyped]
import zstandard

from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm.tar_reader import BadTarError, TarStream

LARGEST = 8 << 30
"""Of one package's files together."""
_DEB, _RPM = b"!<arch>\n", b"\xed\xab\xee\xdb"
_BLOCK = 1 << 20
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"data.tar": lambda file: file,
    b"data.tar.gz": gzip.open,
    b"data.tar.bz2": bz2.open,
    b"data.tar.xz": lzma.open,
    b"data.tar.zst": zstandard.open,
}

Wanted = Callable[[str], object]
Files = Iterator[tuple[str, bytes]]


def _in_deb(file: io.BufferedReader, wanted: Wanted) -> Files:
    archive = arpy.Archive(fileobj=file)
    names = [name for name in archive.namelist() if name in _OPENERS]
    if not names:
        raise BadTarError("it has no data.tar")
    files = TarStream(_OPENERS[names[0]](archive.open(names[0])), LARGEST)
    for member in files:
        if member.isfile() and wanted(name := posixpath.normpath(member.name)):
            yield name, b"".join(files.data())


def _in_rpm(file: io.BufferedReader, wanted: Wanted) -> Files:
    package = rpmfile.open(fileobj=file)
    if package.headers.get("size", 0) > LARGEST:
        raise BadTarError(f"it expands past its limit of {LARGEST >> 20} MiB")
    # rpmfile takes a zstd payload that is cut off for a whole one. rpm 4.14 and later write this.
    if expected := package.headers.get("payloaddigest"):
        digest = hashlib.sha256()
        file.seek(package.data_offset)
        while block := file.read(_BLOCK):
            digest.update(block)
        if digest.hexdigest().encode() not in expected:
            raise BadTarError("its contents do not match its digest")
    for member in package.getmembers():
        if not member.issymlink and wanted(name := posixpath.normpath(member.name).lstrip("/")):
            yield name, package.extractfile(member).read()


def files(path: Path, wanted: Wanted) -> Files:
    """The path and content of each plain file that is WANTED. Paths have no leading slash."""
    with path.open("rb") as file:
        start = os.pread(file.fileno(), len(_DEB), 0)
        if not start.startswith((_DEB, _RPM)):
            raise OsvhpcError(
                f"{path} is neither a .deb nor an .rpm package",
                "check the name, or download it again",
            )
        kind, read = ("Debian", _in_deb) if start == _DEB else ("RPM", _in_rpm)
        try:
            yield from read(file, wanted)
        except Exception as error:  # the readers and decompressors have no errors in common
            cause = f": {error}" if isinstance(error, BadTarError) else ""
            raise OsvhpcError(
                f"{path} is not a whole {kind} package{cause}", "download it again"
            ) from None
