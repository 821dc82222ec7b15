"""The root file: a whole tree of files in one, which is read in place and never unpacked.

    header   a page
    data     each file's bytes and each link's target, not compressed
    table    an ENTRY for each path, sorted by its key
    keys
    record   JSON

A path's key is the path with a NUL for its last slash, so a folder's entries are neighbours in the
table. The top folder's key is empty. runtime/proxy/root/file.c reads the same format.
"""

from __future__ import annotations

import bisect
import io
import json
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from osvhpc.core.errors import OsvhpcError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAGIC, FORMAT = b"osvhpcrt", 1
KIND = "roots"
"""Their folder in the cache."""
USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
HEADER_SIZE = 4096
HEADER = struct.Struct("<8sII4Q")
"""Magic, format, entries; where the table and the record start; the file's size; the stamp."""
ENTRY = struct.Struct("<3Qq4I")
DEVICE = 0xFFF_FF
"""The st_dev of a root's files."""


class BadRootError(OsvhpcError):
    def __init__(self, source: object, reason: str, cure: str = "build or fetch it again") -> None:
        super().__init__(f"{source} cannot be a root: {reason}", cure)


class UnfitError(Exception):
    """Why a source cannot be a root, as a clause, and perhaps the cure."""


class Entry(NamedTuple):
    key_at: int
    data_at: int
    size: int
    modified: int
    """In seconds."""
    key_size: int
    mode: int
    inode: int
    links: int


class Record(NamedTuple):
    digest: str
    """The source's SHA-256. For a container image it is the image's id."""
    environment: dict[str, str]
    scripts: list[str]
    """Shell scripts that must run before a program, since no list of values can replace them."""
    command: list[str]
    """What the image runs by default."""


def key_of(path: bytes) -> bytes:
    folder, _, name = path.rpartition(b"/")
    return folder + b"\0" + name if name else b""


def is_root_file(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class _Slice(io.RawIOBase):
    """One file's bytes."""

    def __init__(self, fd: int, entry: Entry) -> None:
        self._fd, self._entry, self._at = fd, entry, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._entry.size)[whence])
        return self._at

    def readinto(self, buffer: WriteableBuffer) -> int:
        room = memoryview(buffer)[: max(0, self._entry.size - self._at)]
        count = os.preadv(self._fd, [room], self._entry.data_at + self._at) if len(room) else 0
        self._at += count
        return count


def _record(text: bytes) -> Record:
    data = json.loads(text)
    record = Record(*(data[name] for name in Record._fields))
    texts = (record.digest, *record.environment.values(), *record.scripts, *record.command)
    if not all(isinstance(each, str) for each in texts) or not record.digest.isalnum():
        raise ValueError
    return record


class RootFile:
    """Its paths are absolute, and hold no link, `.` or `..`."""

    fd = -1

    def __init__(self, path: str) -> None:
        self.path = path
        self.fd = os.open(path, os.O_RDONLY)
        size = os.fstat(self.fd).st_size
        start = os.pread(self.fd, HEADER.size, 0).ljust(HEADER.size)
        magic, version, count, table_at, record_at, whole, stamp = HEADER.unpack(start)
        if magic == MAGIC and size >= HEADER.size and version > FORMAT:
            raise BadRootError(path, f"its format is {version}", "upgrade osvhpc")
        if whole > size:
            raise BadRootError(path, "it is cut off")
        self.count: int = count
        self.stamp: int = stamp
        """The ctime of all its files, in seconds. It tells them from those of another root."""
        try:
            if magic != MAGIC or not count or not table_at + count * ENTRY.size <= record_at < size:
                raise ValueError
            self._table_at: int = table_at
            self._map = mmap.mmap(self.fd, size, access=mmap.ACCESS_READ)
            self.record = _record(self._map[record_at:whole])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise BadRootError(path, "it is damaged") from None

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.fd >= 0:
            close(self.fd)  # when Python exits, the name `os` may be gone first

    def _entry(self, index: int) -> Entry:
        return Entry._make(ENTRY.unpack_from(self._map, self._table_at + index * ENTRY.size))

    def _key(self, index: int) -> bytes:
        fields = ENTRY.unpack_from(self._map, self._table_at + index * ENTRY.size)
        return self._map[fields[0] : fields[0] + fields[4]]

    def _first_from(self, key: bytes) -> int:
        return bisect.bisect_left(range(self.count), key, key=self._key)

    def find(self, path: str) -> Entry | None:
        index = self._first_from(key := key_of(os.fsencode(path)))
        return self._entry(index) if index < self.count and self._key(index) == key else None

    def names(self, folder: str) -> list[str]:
        start = os.fsencode(folder.rstrip("/"))
        indexes = range(self._first_from(start + b"\0"), self._first_from(start + b"\1"))
        return [os.fsdecode(self._key(index)[len(start) + 1 :]) for index in indexes]

    def walk(self) -> Iterator[tuple[str, Entry]]:
        """All but the top folder, each folder before what it holds."""
        for index in range(1, self.count):
            yield os.fsdecode(self._key(index).replace(b"\0", b"/")), self._entry(index)

    def open(self, entry: Entry) -> io.BufferedReader:
        """It can be read for as long as this object lasts."""
        return io.BufferedReader(_Slice(self.fd, entry))

    def target(self, link: Entry) -> str:
        return os.fsdecode(self._map[link.data_at : link.data_at + min(link.size, HEADER_SIZE)])
