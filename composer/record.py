"""What went into a composed image. The image holds this as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from osvhpc.core.errors import OsvhpcError

FORMAT = 1
OWN_FOLDER = "/osvhpc"
RECORD = "/osvhpc/image.json"
RUNTIME = "/osvhpc/runtime.so"
KERNEL = "/osvhpc/loader.elf"
# The runtime's boot.h and nfs.c know these two.
SCRIPT = "/osvhpc/boot"
LIBNFS = "/osvhpc/libnfs.so"


@dataclass(frozen=True)
class Part:
    name: str
    version: str
    sha256: str
    """Of a package's .mpm; of a folder's paths and contents; of a kernel's or runtime's file."""
    size: int
    """Of its files that are in the image."""
    files: int


@dataclass(frozen=True)
class Record:
    format: int
    kernel: Part
    runtime: Part
    packages: tuple[Part, ...]
    features: tuple[str, ...]
    boot: str
    """In OSv's syntax."""
    env: dict[str, str]
    """What the composer's user set."""
    environment: dict[str, str]
    """What the packages need."""
    defaults: dict[str, str]
    """For a program that no launcher starts."""
    provides: dict[str, str]

    def dump(self) -> bytes:
        return json.dumps(asdict(self), indent=1, sort_keys=True).encode() + b"\n"


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(value)
    return value


def _part(fields: Any) -> Part:
    texts = {name: _typed(fields[name], str) for name in ("name", "version", "sha256")}
    return Part(**texts, size=_typed(fields["size"], int), files=_typed(fields["files"], int))


def load(text: bytes, image: object) -> Record:
    """Raises ValueError if it is damaged."""
    try:
        fields = json.loads(text)
        if fields["format"] > FORMAT:
            raise OsvhpcError(f"{image} was composed by a newer osvhpc", "upgrade osvhpc")
        tables = {
            table: {name: _typed(value, str) for name, value in fields[table].items()}
            for table in ("env", "environment", "defaults", "provides")
        }
        return Record(
            format=fields["format"],
            kernel=_part(fields["kernel"]),
            runtime=_part(fields["runtime"]),
            packages=tuple(map(_part, fields["packages"])),
            features=tuple(_typed(name, str) for name in fields["features"]),
            boot=_typed(fields["boot"], str),
            **tables,
        )
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise ValueError("its record is malformed") from None
