"""Tells what kind a source is, and writes its root file into the cache."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import stat
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path

from osvhpc.composer.roots import builder, folders, oci, root_file, scripts, squashfs, tars
from osvhpc.composer.roots.builder import Builder
from osvhpc.composer.roots.mounted import Mounted
from osvhpc.composer.roots.root_file import KIND, Entry, Record, RootFile, UnfitError
from osvhpc.core import cache
from osvhpc.core.files import PARTIAL
from osvhpc.packages.mpm import digests
from osvhpc.packages.mpm.manifest import Notify

_USTAR = slice(257, 262)


def _entry(digest: str) -> Path:
    return cache.entry(KIND, (root_file.FORMAT, digest))


@contextlib.contextmanager
def _building(limit: int) -> Iterator[tuple[Builder, Path]]:
    (folder := _entry("").parent).mkdir(parents=True, exist_ok=True)
    partial = folder / f"{PARTIAL}{os.urandom(8).hex()}"
    try:
        with partial.open("w+b") as file:
            yield Builder(file, limit), partial
    finally:
        partial.unlink(missing_ok=True)


def _keep(root: Builder, partial: Path, record: Record) -> Path:
    if not root.names("/"):
        raise UnfitError("it is empty")
    root.finish(record)
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path := _entry(record.digest))
    cache.seal(path)
    return path


def cached(digest: str, limit: int, fill: Callable[[Builder], Record]) -> Path:
    """The root file for DIGEST, which FILL makes if there is none."""
    if cache.is_intact(path := _entry(digest)):
        return path
    with _building(limit) as (root, partial):
        return _keep(root, partial, fill(root))


def _of_layout(opener: oci.Opener, *, is_oci: bool, most: int = builder.MOST_BYTES) -> Path:
    image = oci.examine(opener, is_oci=is_oci)

    def fill(root: Builder) -> Record:
        oci.add(opener, image, root)
        return image.record

    return cached(image.record.digest, min(builder.limit_for(image.size), most), fill)


def _opener(top: Path) -> oci.Opener:
    def opener(name: str) -> io.BufferedReader:
        if not (path := (top / name).resolve()).is_relative_to(top):
            raise UnfitError(f"{name[:200]!r} leaves its folder")
        if not path.is_file():
            raise FileNotFoundError(errno.ENOENT, "", name)
        return path.open("rb")

    return opener


def write_image(layout: Path, target: Path) -> None:
    """Writes the root file of an OCI layout, outside the cache."""
    image = oci.examine(_opener(layout), is_oci=True)
    with target.open("w+b") as file:
        oci.add(_opener(layout), image, root := Builder(file, builder.limit_for(image.size)))
        root.finish(image.record)


def _of_folder(top: Path, digest: str, notify: Notify) -> Path:
    def fill(root: Builder) -> Record:
        if folders.is_conda(top):
            return scripts.record(root, digest, folders.add_conda(top, root, notify))
        folders.add(top, root, notify)
        return scripts.record(root, digest)

    if oci.is_layout(lambda name: (top / name).exists()):
        return _of_layout(_opener(top), is_oci=(top / "oci-layout").exists())
    return cached(digest, builder.MOST_BYTES, fill)


def _require_whole(file: io.BufferedReader, size: int) -> None:
    """A plain tar's end shows a cut without its being read."""
    end = os.pread(file.fileno(), tarfile.BLOCKSIZE, max(0, size - tarfile.BLOCKSIZE))
    if file.peek(tarfile.BLOCKSIZE)[_USTAR] == b"ustar" and any(end):
        raise UnfitError("it is cut off")


def _of_tar(source: Path, size: int) -> Path:
    """It is unpacked as a root. If that then holds a layout, the layout's image is the root."""
    limit = builder.limit_for(size)
    with source.open("rb") as file, _building(limit) as (root, partial):
        _require_whole(file, size)
        tars.add(file, root)
        digest = digests.digest(source)
        if not oci.is_layout(root.has):
            return _keep(root, partial, scripts.record(root, digest))
        root.finish(Record(digest, {}, [], []))
        layout = Mounted(RootFile(str(partial)))

        def opener(name: str) -> io.BufferedReader:
            entry = layout.locate(name) if layout.exists(name) else None
            if not isinstance(entry, Entry) or not stat.S_ISREG(entry.mode):
                raise FileNotFoundError(errno.ENOENT, "", name)
            return layout.root.open(entry)

        return _of_layout(opener, is_oci=root.has("oci-layout"), most=limit)


def convert(source: Path, state: object, notify: Notify) -> Path:
    """SOURCE is a real path. A folder's STATE is its digest."""
    if source.is_dir():
        return _of_folder(source, str(state), notify)
    size = source.stat().st_size
    if (offset := squashfs.offset_in(source)) is None:
        return _of_tar(source, size)
    digest = digests.digest(source)

    def fill(root: Builder) -> Record:
        squashfs.add(source, offset, root)
        return scripts.record(root, digest)

    return cached(digest, builder.limit_for(size), fill)
