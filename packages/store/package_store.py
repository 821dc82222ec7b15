"""The user's store of packages, each as its .mpm and unpacked, in a folder named by its digest.

A folder enters and leaves by one rename, so a package is there whole or not at all. This module is
on the launcher's path, and imports nothing slow; importer.py puts packages in.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from osvhpc.core import places, records
from osvhpc.core.files import PARTIAL, locked
from osvhpc.packages.mpm import versions
from osvhpc.packages.mpm.manifest import Manifest

FORMAT = 1
RECORD = "package.json"
ARCHIVE = "package.mpm"
FILES = "files"
CAPSTAN = "capstan"  # the origin of copies unpacked from Capstan's own repository
_ABANDONED_SECONDS = 24 * 3600  # for file systems that have no locks


@dataclass(frozen=True)
class Stored:
    manifest: Manifest
    sha256: str
    size: int
    """The size of the .mpm."""
    origin: str
    """`import`, `recipe`, `capstan`, or the repository that it came from."""
    release: str | None = None
    """The tag of the GitHub release that it came from."""
    recipe_inputs: str | None = None
    """A digest of what a recipe made it from."""
    added: int = 0

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def version(self) -> str:
        return self.manifest.version

    @property
    def folder(self) -> Path:
        return root() / self.name / self.sha256

    @property
    def archive(self) -> Path:
        return self.folder / ARCHIVE

    @property
    def root(self) -> Path:
        """The unpacked files. An absolute link there means a guest's path: do not follow it."""
        return self.folder / FILES


class _Record(TypedDict):
    manifest: dict[str, Any]
    sha256: str
    size: int
    origin: str
    release: str | None
    recipe_inputs: str | None
    added: int


def root() -> Path:
    return Path(places.store(), "packages")


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def names() -> list[str]:
    return [name for name in _listing(root()) if _listing(root() / name)]


def find(name: str, sha256: str) -> Stored | None:
    folder = root() / name / sha256
    what, cure = f"the package in {folder}", f"`osvhpc package remove {name}`, then get it again"
    try:
        data, size = (folder / RECORD).read_bytes(), (folder / ARCHIVE).stat().st_size
        (folder / FILES).stat()
    except (FileNotFoundError, NotADirectoryError) as error:
        if not folder.exists():
            return None
        raise records.DamagedError(what, f"{Path(error.filename).name} is missing", cure) from None
    with records.reading(what, cure):
        record = records.load(data, _Record, what, FORMAT)
        manifest = Manifest.from_json(record["manifest"])
        if (manifest.name, record["sha256"], record["size"]) != (name, sha256, size):
            raise ValueError(f"{RECORD} describes another {ARCHIVE}")
        origin, release, inputs = record["origin"], record["release"], record["recipe_inputs"]
        return Stored(manifest, sha256, size, origin, release, inputs, record["added"])


def _age(stored: Stored) -> tuple[versions.Key, int]:
    return versions.key(stored.version), stored.added


def builds(name: str) -> list[Stored]:
    """All that is kept under NAME, newest first."""
    found = (find(name, sha256) for sha256 in _listing(root() / name))
    return sorted(filter(None, found), key=_age, reverse=True)


def current(name: str) -> list[Stored]:
    """The latest build of each version, newest first. Earlier builds stay for lock files."""
    latest: dict[str, Stored] = {}
    for stored in builds(name):
        if stored.origin != CAPSTAN:
            latest.setdefault(stored.version, stored)
    return list(latest.values())


def _says_it_provides(name: str, command: str) -> bool:
    """For a damaged package, as far as its records can still be read."""
    for sha256 in _listing(root() / name):
        path = root() / name / sha256 / RECORD
        with contextlib.suppress(OSError, records.DamagedError), records.reading(path, ""):
            record = records.load(path.read_bytes(), _Record, path, FORMAT)
            if command in Manifest.from_json(record["manifest"]).provides:
                return True
    return False


def providers(command: str) -> list[Stored]:
    """The stored packages that provide COMMAND, newest first. A damaged one that should provide
    it is an error, and other damaged ones are passed over.

    The program's path in a guest is `.manifest.provides[command]`; on the host it is under `.root`.
    """
    found = []
    for name in names():
        try:
            found += [each for each in current(name) if command in each.manifest.provides]
        except records.DamagedError:
            if _says_it_provides(name, command):
                raise
    return sorted(found, key=_age, reverse=True)


def _is_abandoned(scratch: Path) -> bool:
    try:
        with (scratch / ".held").open("r+") as held:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        with contextlib.suppress(FileNotFoundError):
            return time.time() - scratch.stat().st_mtime > _ABANDONED_SECONDS
    return True


@contextlib.contextmanager
def staging() -> Iterator[Path]:
    """A scratch folder in the store. It also clears away those of killed processes."""
    scratch = root() / f"{PARTIAL}{os.urandom(8).hex()}"
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        with locked(root() / ".lock"):
            abandoned = list(filter(_is_abandoned, root().glob(f"{PARTIAL}*")))
            stack.enter_context(locked(scratch / ".held"))
        for folder in abandoned:
            shutil.rmtree(folder, ignore_errors=True)
        yield scratch


def commit(folder: Path, stored: Stored) -> None:
    """Moves FOLDER, which is in a staging folder and holds ARCHIVE and FILES, into the store."""
    record = vars(stored) | {"manifest": stored.manifest.to_json()}
    records.save(folder / RECORD, FORMAT, record)
    with locked(root() / ".lock"):
        try:
            present = find(stored.name, stored.sha256)
        except records.DamagedError:
            os.rename(stored.folder, folder.with_name("damaged"))
            present = None
        if not present:
            stored.folder.parent.mkdir(exist_ok=True)
            try:
                os.rename(folder, stored.folder)
            except OSError:  # with no locks, another process may have got there first
                if not find(stored.name, stored.sha256):
                    raise
        elif stored.origin != CAPSTAN:  # only the record: the files are equal, and may be in use
            os.replace(folder / RECORD, stored.folder / RECORD)


def remove(folder: Path) -> None:
    """Takes out one build's folder, or a name's folder with all its builds."""
    with staging() as scratch, locked(root() / ".lock"), contextlib.suppress(FileNotFoundError):
        os.rename(folder, scratch / "removed")
