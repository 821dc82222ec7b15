"""What a package says of itself. Cheap to import: manifestfile.py reads and writes the YAML."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from osvhpc.packages import versions
from osvhpc.packages.versions import Requirement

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
    def from_json(cls, data: Any) -> Manifest:
        """Raises ValueError, TypeError, KeyError or AttributeError unless to_json made DATA."""
        manifest = cls(
            name=_text(data["name"]),
            title=_text(data["title"]),
            author=_text(data["author"]),
            version=_text(data["version"] or ""),
            require=tuple(versions.requirement(_text(each)) for each in data["require"]),
            created=_text(data["created"] or "") or None,
            platform=_text(data["platform"] or "") or None,
            binary=_texts(data["binary"]),
            provides=_texts(data["provides"]),
            features=tuple(map(_text, data["features"])),
            environment=_texts(data["environment"]),
            library_path=tuple(map(_text, data["library_path"])),
        )
        if not (versions.is_name(manifest.name) and versions.is_version(manifest.version)):
            raise ValueError("not a name and a version")
        return manifest


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("not text")
    return value


def _texts(values: Any) -> dict[str, str]:
    return {_text(name): _text(value) for name, value in values.items()}
