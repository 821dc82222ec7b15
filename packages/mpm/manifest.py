"""What a package says of itself. Cheap to import: package_yaml.py reads and writes the YAML."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict

from osvhpc.core import records
from osvhpc.packages.mpm import versions
from osvhpc.packages.mpm.versions import Requirement

Notify = Callable[[str], None]
"""Takes a line that the user should see, though nothing failed."""

BOOTSTRAP = "osv.bootstrap"  # comes with the kernel
FEATURES = ("nfs", "cloud-init", "rest")
MANIFEST = "meta/package.yaml"
RUN = "meta/run.yaml"
LOCK = "meta/package.lock"


def silent(_line: str) -> None:
    """The Notify for files whose notices were given when they were stored."""


def label(name: str, version: str) -> str:
    return f"{name} {version}".rstrip()


class _AsJson(TypedDict):
    name: str
    title: str
    author: str
    version: str | None
    require: list[str]
    created: str | None
    platform: str | None
    binary: dict[str, str]
    provides: dict[str, str]
    features: tuple[str, ...]
    environment: dict[str, str]
    library_path: tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    name: str
    title: str
    author: str
    version: str = ""
    require: tuple[Requirement, ...] = ()
    created: str | None = None
    """RFC 3339."""
    platform: str | None = None
    binary: dict[str, str] = field(default_factory=dict)
    provides: dict[str, str] = field(default_factory=dict)
    """Commands, and their absolute paths in the package."""
    features: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    library_path: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return label(self.name, self.version)

    def to_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {
            "version": self.version or None,
            "require": [str(each) for each in self.require],
            "features": list(self.features),
            "library_path": list(self.library_path),
        }

    @classmethod
    def from_json(cls, data: object) -> Manifest:
        """The reverse of to_json. Call it inside `records.reading`."""
        given: dict[str, Any] = dict(records.convert(data, _AsJson))
        given["version"] = given["version"] or ""
        given["require"] = tuple(map(versions.requirement, given["require"]))
        manifest = cls(**given)
        versions.check_label(manifest.name, manifest.version)
        return manifest
