"""The user's store of OSv kernels. A kernel is there whole, or not at all."""

from __future__ import annotations

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path

import msgspec

from osvhpc.core import places, records
from osvhpc.core.errors import OsvhpcError, UsageError, suggestion
from osvhpc.core.staging import staging as store_staging
from osvhpc.packages.mpm import digests

FORMAT = 1
RECORD = "kernel.json"
ELF = "loader.elf"
DISK_HEAD = "loader.img"
BOOTSTRAP = "bootstrap"
GET_ONE = "get one with `osvhpc kernel pull` or `osvhpc kernel import PATH`"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,99}")


class _Record(msgspec.Struct):
    version: str
    sha256: str
    size: int


class Kernel(msgspec.Struct, frozen=True):
    name: str
    version: str
    sha256: str
    folder: Path

    @property
    def elf(self) -> Path:
        return self.folder / ELF

    def bootstrap_files(self) -> dict[str, Path]:
        """Paths in a guest, and the files that belong there."""
        root = self.folder / BOOTSTRAP
        return {f"/{path.relative_to(root)}": path for path in root.rglob("*") if path.is_file()}


def _root() -> Path:
    return Path(places.store(), "kernels")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UsageError(f"{name!r} cannot name a kernel", "use letters, digits and . _ + -")
    return name


def _open(folder: Path) -> Kernel:
    what = f"the kernel in {folder}"
    with records.reading(what, "remove it, or import it again"):
        try:
            record = records.load((folder / RECORD).read_bytes(), _Record, what, FORMAT)
            size = (folder / ELF).stat().st_size
        except (FileNotFoundError, IsADirectoryError) as error:
            raise ValueError(f"{Path(error.filename).name} is missing") from None
        if not _NAME.fullmatch(record.version):
            raise ValueError(f"{RECORD} has no valid version")
        if size != record.size:
            raise ValueError(f"{ELF} has {size} bytes, not {record.size}")
        digests.require_unchanged(
            folder, digests.first_seen(folder / RECORD) | {ELF: record.sha256}
        )
    return Kernel(folder.name, record.version, record.sha256, folder)


def _age(name: str) -> list[int]:
    """v0.57.0-391-g0e34e4dc, which is 391 commits on, sorts after v0.57.0."""
    return [int(part) for part in re.findall(r"\d+", re.sub(r"-g[0-9a-f]+.*", "", name))]


def _folders() -> list[Path]:
    return [path for path in _root().glob("*") if _NAME.fullmatch(path.name) and path.is_dir()]


def survey() -> tuple[list[Kernel], list[OsvhpcError]]:
    """The usable kernels, newest first, and what is wrong with each of the others."""
    usable, faults = [], []
    for folder in sorted(_folders()):
        try:
            usable.append(_open(folder))
        except OsvhpcError as error:
            faults.append(error)
    return sorted(usable, key=lambda k: (_age(k.version), k.name), reverse=True), faults


def stored() -> list[Kernel]:
    """Newest first. One that cannot be read might be the newest, so it is an error."""
    usable, faults = survey()
    if faults:
        raise faults[0]
    return usable


def choose(name: str | None) -> Kernel | None:
    """The kernel of that name or, with no name, the newest; None if the store is empty."""
    if name is None:
        return next(iter(stored()), None)
    names = sorted(folder.name for folder in _folders())
    if name not in names:
        hint = suggestion(name, names) if names else GET_ONE
        raise OsvhpcError(f"no kernel is named {name}", hint)
    return _open(_root() / name)


def staging() -> AbstractContextManager[Path]:
    return store_staging(_root())


def commit(folder: Path, name: str, version: str, sha256: str) -> Kernel:
    """Moves FOLDER, which is inside the staging folder, into the store."""
    size = (folder / ELF).stat().st_size
    records.save(folder / RECORD, FORMAT, {"version": version, "sha256": sha256, "size": size})
    target = _root() / check_name(name)
    if os.path.lexists(target):
        os.rename(target, folder.with_name("replaced"))
    os.rename(folder, target)
    return _open(target)
