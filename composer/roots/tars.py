"""Adds a tar file to a root: a whole root's, or one layer of a container image."""

from __future__ import annotations

import bz2
import gzip
import hashlib
import io
import lzma
import posixpath
import tarfile
import zlib
from typing import TYPE_CHECKING, cast

import zstandard

from osvhpc.composer.roots.builder import Builder
from osvhpc.composer.roots.root_file import UnfitError
from osvhpc.packages.mpm.tar_reader import BadTarError, TarStream

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_BUFFER = 1 << 18
_DAMAGE = (tarfile.TarError, ValueError, zlib.error, lzma.LZMAError, zstandard.ZstdError)


class _Digesting(io.RawIOBase):
    """Checks FILE's digest when its end is reached, and then gives ZEROS more bytes."""

    def __init__(self, file: io.BufferedIOBase, digest: str, zeros: int = 0) -> None:
        self._file, self._digest, self._zeros = file, digest, zeros
        self._total = hashlib.new(digest.partition(":")[0])

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        room = memoryview(buffer)
        if count := self._file.readinto(room):
            self._total.update(room[:count])
            return count
        if f"{self._total.name}:{self._total.hexdigest()}" != self._digest:
            raise UnfitError(f"the layer {self._digest[:19]} does not have that digest")
        count = min(self._zeros, len(room))
        room[:count] = bytes(count)
        self._zeros -= count
        return count


def _expanded(file: io.BufferedReader) -> io.BufferedIOBase:
    start = file.peek(6)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        frames = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
        return io.BufferedReader(cast(io.RawIOBase, frames), _BUFFER)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(file)
    return bz2.BZ2File(file) if start[:3] == b"BZh" and start[4:6] == b"1A" else file


def _add_members(stream: TarStream, root: Builder, *, is_layer: bool) -> None:
    devices = set()  # they are left out, since ranks get the host's /dev
    for member in stream:
        path, time = member.name, member.mtime
        folder, name = posixpath.split(path.rstrip("/"))
        if is_layer and name.startswith(_WHITEOUT):
            root.white_out(folder, None if name == _OPAQUE else name.removeprefix(_WHITEOUT))
        elif member.issparse():
            raise UnfitError(f"{path[:200]!r} is stored as sparse", "pack it without --sparse")
        elif member.isdir():
            root.folder(path, member.mode, time)
        elif member.isreg():
            root.file(path, member.mode, time, stream.data())
        elif member.issym():
            root.link(path, member.linkname, time)
        elif member.islnk() and member.linkname not in devices:
            root.hard_link(path, member.linkname)
        else:
            root.charge(len(path) * _BUFFER >> 10)  # its name is kept in memory
            devices.add(path)


def add(file: io.BufferedReader, root: Builder, *, packed: str = "", plain: str = "") -> None:
    """A layer comes with its digests: the PLAIN tar's, and perhaps that of the PACKED file."""
    data = _expanded(io.BufferedReader(_Digesting(file, packed), _BUFFER) if packed else file)
    try:
        if plain:  # some tools end a layer without tar's closing blocks
            data = io.BufferedReader(_Digesting(data, plain, 3 * tarfile.BLOCKSIZE), _BUFFER)
            root.next_layer()
        _add_members(TarStream(data, root.limit), root, is_layer=bool(plain))
    except BadTarError as error:
        raise UnfitError(str(error)) from None
    except (*_DAMAGE, EOFError, OSError) as error:
        is_too_short_to_tell = data is file and file.tell() < tarfile.BLOCKSIZE
        if isinstance(error, EOFError) and not is_too_short_to_tell:
            raise UnfitError("it is cut off") from None
        if getattr(error, "errno", None):  # a full disk, and not gzip's or bzip2's complaint
            raise
        raise UnfitError(
            "it is damaged, or is of no known kind",
            "give a folder, a tar file, an OCI or `docker save` archive, or a SIF or squashfs file",
        ) from None
