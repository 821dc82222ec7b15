"""A repository that is a plain folder, here or on a web server: its index, and publishing."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from osvhpc.core import records
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import locked, replacing
from osvhpc.packages.mpm import digests, package_yaml, versions
from osvhpc.packages.mpm.manifest import Manifest

FORMAT = 1
INDEX = "index.json"


@dataclass(frozen=True)
class Row:
    manifest: Manifest
    sha256: str
    size: int

    @property
    def path(self) -> str:
        """Named by its digest, so that a reader of an older index still finds the right bytes."""
        return f"archives/{self.manifest.name}/{self.sha256}.mpm"


class _Listed(TypedDict):
    manifest: dict[str, Any]
    sha256: str
    size: int


class _Record(TypedDict):
    packages: list[_Listed]


def parse(data: bytes, name: str) -> list[Row]:
    with records.reading(name, "remove it and publish the packages again"):
        return [
            Row(
                Manifest.from_json(row["manifest"]),
                digests.checked_sha256(row["sha256"]),
                row["size"],
            )
            for row in records.load(data, _Record, name, FORMAT)["packages"]
        ]


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as partial:
        shutil.copyfile(source, partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())


def _serve_capstan(folder: Path, row: Row) -> None:
    """Capstan knows one version of a package, as packages/NAME.mpm and packages/NAME.yaml."""
    stem = f"packages/{row.manifest.name}"
    with replacing(folder / f"{stem}.mpm") as partial:
        try:
            os.link(folder / row.path, partial)
        except OSError:
            shutil.copyfile(folder / row.path, partial)
    with replacing(folder / f"{stem}.yaml") as partial:
        partial.write_bytes(package_yaml.dump(row.manifest))


def publish(archives: Sequence[tuple[Manifest, Path]], folder: Path, *, replace: bool) -> list[Row]:
    """Adds ARCHIVES to the repository in FOLDER. The index changes last, and in one step."""
    new = [Row(each, digests.digest(path), path.stat().st_size) for each, path in archives]
    index = folder / INDEX
    with locked(folder / ".lock"):
        old = parse(index.read_bytes(), str(index)) if index.exists() else []
        rows: dict[tuple[str, str], Row] = {}
        for row in old + new:
            key = row.manifest.name, row.manifest.version
            if rows.get(key, row).sha256 != row.sha256 and not replace:
                raise OsvhpcError(
                    f"{folder} already has {row.manifest.label}, with other contents",
                    "give the package a new version, or use --replace",
                )
            rows[key] = row
        for row, (_, path) in zip(new, archives, strict=True):
            _copy(path, folder / row.path)
        ordered = [rows[key] for key in sorted(rows, key=lambda k: (k[0], versions.key(k[1]), k))]
        newest = {row.manifest.name: row for row in ordered}
        for name in {row.manifest.name for row in new}:
            _serve_capstan(folder, newest[name])
        listed = [vars(row) | {"manifest": row.manifest.to_json()} for row in ordered]
        records.save(index, FORMAT, {"packages": listed})
    return new
