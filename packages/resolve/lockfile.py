"""meta/package.lock: the exact build of each package that a folder requires."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypedDict

from osvhpc.core import records
from osvhpc.packages.mpm import digests, versions
from osvhpc.packages.mpm.manifest import LOCK
from osvhpc.packages.store.package import Package

FORMAT = 1
RENEW = "`osvhpc package lock` writes the lock file again"


class Pin(NamedTuple):
    version: str
    sha256: str


class _Row(TypedDict):
    name: str
    version: str | None
    sha256: str


class _Record(TypedDict):
    packages: list[_Row]


def read(folder: Path) -> dict[str, Pin] | None:
    """None if FOLDER has no lock file."""
    path = folder / LOCK
    if not path.is_file():
        return None
    with records.reading(path, RENEW):
        pins = {
            row["name"]: Pin(row["version"] or "", digests.checked_sha256(row["sha256"]))
            for row in records.load(path.read_bytes(), _Record, path, FORMAT)["packages"]
        }
        for name, pin in pins.items():
            versions.check_label(name, pin.version)
        return pins


def write(folder: Path, packages: Iterable[Package]) -> None:
    with contextlib.suppress(records.DamagedError):
        read(folder)  # a newer osvhpc's file is not overwritten
    rows = [
        {"name": each.name, "version": each.version or None, "sha256": each.sha256}
        for each in sorted(packages, key=lambda each: each.name)
        if each.sha256
    ]
    records.save(folder / LOCK, FORMAT, {"packages": rows})
