"""Puts a package into the store, from an archive or from its files."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from osvhpc.core.errors import UsageError
from osvhpc.core.files import Identity
from osvhpc.packages.mpm import archive_reader, archive_writer, digests
from osvhpc.packages.mpm.file_tree import Item
from osvhpc.packages.mpm.manifest import Notify
from osvhpc.packages.store import integrity, package_store
from osvhpc.packages.store.package_store import Stored


def add(
    write: Callable[[Path], object],
    source: object,
    origin: str,
    notify: Notify,
    *,
    name: str | None = None,
    release: str | None = None,
    recipe_inputs: str | None = None,
    made_here: bool = False,
    contents: archive_reader.Contents | None = None,
) -> Stored:
    """WRITE makes the archive, which messages call SOURCE. If given, NAME must be its package's.

    CONTENTS are those of an archive that has been examined already.
    """
    with package_store.staging() as scratch:
        folder = scratch / "package"
        folder.mkdir()
        path = folder / package_store.ARCHIVE
        write(path)
        contents = contents or archive_reader.examine(path, source, notify, made_here=made_here)
        if name not in (None, contents.manifest.name):
            raise archive_reader.BadArchiveError(
                source, f"it holds {contents.manifest.name}, not {name}"
            )
        archive_reader.unpack(path, contents, folder / package_store.FILES)
        with path.open("rb") as file:
            os.fsync(file.fileno())
        digest, size = digests.digest(path), path.stat().st_size
        stored = Stored(
            contents.manifest, digest, size, origin, release, recipe_inputs, time.time_ns()
        )
        package_store.commit(folder, stored)
        if not folder.exists():  # or the store kept the copy that it already had
            integrity.require(stored, just_unpacked=True)
    return stored


def check_file(path: Path) -> Path:
    if not path.is_file():
        raise UsageError(f"{path} is not a file", "name a .mpm file or a package's folder")
    if path.stat().st_size > archive_reader.MAX_BYTES:
        raise archive_reader.BadArchiveError(
            path, f"it is larger than {archive_reader.MAX_BYTES >> 30} GiB"
        )
    return path


def add_archive(path: Path, origin: str, notify: Notify, name: str | None = None) -> Stored:
    identity = Identity.of(check_file(path))
    identity.settle()
    contents = archive_reader.examine(path, path, notify)

    def write(target: Path) -> None:
        shutil.copyfile(path, target)
        if Identity.of(path) != identity:
            raise archive_writer.ChangedError(path)

    return add(write, path, origin, notify, name=name, contents=contents)


def add_entries(
    entries: Mapping[str, Item | bytes],
    source: object,
    origin: str,
    notify: Notify,
    recipe_inputs: str | None = None,
) -> Stored:
    def write(target: Path) -> None:
        archive_writer.write(entries, target)

    return add(write, source, origin, notify, recipe_inputs=recipe_inputs, made_here=True)
