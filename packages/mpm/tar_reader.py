"""Reads a tar from start to end. Unlike tarfile, it bounds every read and notices every cut."""

from __future__ import annotations

import contextlib
import gzip
import io
import os
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

_BLOCK = tarfile.BLOCKSIZE
_CHUNK = 1 << 18
_LONGEST_HEADER = 1 << 20
_LONGEST_TAIL = 16 << 20
_LONG_NAMES = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_EXTENSIONS = (*_LONG_NAMES, tarfile.XHDTYPE, tarfile.XGLTYPE)
_MOST_EXTENSIONS = 8  # of one member


class BadTarError(Exception):
    """Its text says why, as a clause about the archive."""


def _extended_fields(data: bytes) -> dict[str, str]:
    """Records of the form `LENGTH KEY=VALUE` and a newline."""
    fields = {}
    at = 0
    while at < len(data):
        space = data.index(b" ", at, at + 12)
        end = at + int(data[at:space])
        if not space < end <= len(data):
            raise ValueError("a record's length is wrong")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        fields[os.fsdecode(key)] = os.fsdecode(value)
        at = end
    return fields


class TarStream:
    def __init__(self, file: io.BufferedIOBase, limit: int) -> None:
        self._file = file
        self._limit = limit
        self._used = 0
        self._unread = 0
        self._padding = 0

    def charge(self, size: int) -> None:
        """Counts SIZE against the limit, before any of it is read."""
        self._used += size
        if self._used > self._limit:
            raise BadTarError(f"it expands past its limit of {self._limit >> 20} MiB")

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def data(self) -> Iterator[bytes]:
        """The bytes of the latest member."""
        while self._unread:
            size = min(self._unread, _CHUNK)
            self._unread -= size
            yield self._read(size)

    def _expect(self, size: int) -> None:
        if size < 0:
            raise ValueError("a size is negative")
        self.charge(size + _BLOCK)
        self._unread, self._padding = size, -size % _BLOCK

    def _header(self) -> tarfile.TarInfo | None:
        for _ in self.data():
            pass
        block = self._read(self._padding + _BLOCK)[-_BLOCK:]
        if not any(block):
            return None
        return tarfile.TarInfo.frombuf(block, tarfile.ENCODING, "surrogateescape")

    def _member(self) -> tarfile.TarInfo | None:
        fields: dict[str, str] = {}
        for _ in range(_MOST_EXTENSIONS):
            if (header := self._header()) is None:
                return None
            if header.type not in _EXTENSIONS:
                if any(key.startswith("GNU.sparse") for key in fields):
                    header.type = tarfile.GNUTYPE_SPARSE
                header.name = fields.get("path", header.name)
                header.linkname = fields.get("linkpath", header.linkname)
                header.size = int(fields.get("size", header.size)) if header.isreg() else 0
                self._expect(header.size)
                return header
            if header.size > _LONGEST_HEADER:
                break
            self._expect(header.size)
            data = b"".join(self.data())
            if header.type in _LONG_NAMES:
                fields[_LONG_NAMES[header.type]] = os.fsdecode(data.rstrip(b"\0"))
            elif header.type == tarfile.XHDTYPE:
                fields |= _extended_fields(data)
        raise BadTarError("a member's header is too long")

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        while member := self._member():
            yield member
        # gzip checks its checksum only at the very end.
        tail = self._file.read(_LONGEST_TAIL + 1)
        if len(tail) > _LONGEST_TAIL or tail.strip(b"\0"):
            raise BadTarError("it has data after its end")


@contextlib.contextmanager
def opened(path: Path, limit: int) -> Iterator[TarStream]:
    """The tar in PATH, gzipped or not, which may expand to LIMIT bytes."""
    with path.open("rb") as file:
        start = file.peek(2)
        if start.lstrip()[:14].lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            raise BadTarError("it is a web page")
        try:
            yield TarStream(
                gzip.GzipFile(fileobj=file) if start[:2] == b"\x1f\x8b" else file, limit
            )
        except EOFError:
            raise BadTarError("it is cut off") from None
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, ValueError):
            raise BadTarError("it is damaged, or is not a tar file") from None
