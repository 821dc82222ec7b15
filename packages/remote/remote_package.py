"""What a repository offers, and getting it checked against what the repository said."""

from __future__ import annotations

import functools
import shutil
from dataclasses import dataclass
from pathlib import Path

from osvhpc.core.config import yamlfile
from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm import archive_reader, digests, package_yaml
from osvhpc.packages.mpm.manifest import Manifest, silent
from osvhpc.packages.mpm.versions import Requirement
from osvhpc.packages.mpm.yaml_keys import Keys
from osvhpc.packages.remote import download
from osvhpc.packages.store import importer

Location = str | Path
"""A web address, or a file."""


class DigestError(OsvhpcError):
    """What arrived is not what was announced."""


def read(location: Location, limit: int) -> bytes:
    if isinstance(location, str):
        return download.read(location, limit).body
    with location.open("rb") as file:
        return file.read(limit + 1)


def shown(location: Location) -> str:
    return download.shown(str(location))


@dataclass(frozen=True)
class Offer:
    name: str
    repository: str
    archive: Location
    described_by: Manifest | Location
    """Its manifest, or where that is: it is read only when it is needed."""
    size: int | None = None
    sha256: str | None = None
    md5: str | None = None
    release: str | None = None

    @functools.cached_property
    def manifest(self) -> Manifest:
        if isinstance(self.described_by, Manifest):
            return self.described_by
        data = read(self.described_by, yamlfile.MAX_BYTES)
        node = yamlfile.parse(data, shown(self.described_by), silent)
        return package_yaml.read(node, Keys(silent, own=False))

    @property
    def version(self) -> str:
        return self.manifest.version

    @property
    def requires(self) -> tuple[Requirement, ...]:
        return self.manifest.require

    def fetch(self, target: Path, progress: download.Progress) -> None:
        """Raises DigestError unless TARGET then has the announced size and digests."""
        if isinstance(self.archive, Path):
            shutil.copyfile(importer.check_file(self.archive), target)
        else:
            download.fetch(
                self.archive,
                target,
                archive_reader.MAX_BYTES,
                lambda _, done, total: progress(self.manifest.label, done, total),
            )
        for what, expected in (("sha256", self.sha256), ("md5", self.md5), ("size", self.size)):
            if expected is None:
                continue
            found = target.stat().st_size if what == "size" else digests.digest(target, what)
            if found != expected:
                raise DigestError(
                    f"{shown(self.archive)} has the {what} {found}, but {expected} was expected",
                    "nothing of it was stored; try again, or tell the repository's maintainer",
                )
