"""What went into a composed image. The image holds this as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from osvhpc.core import records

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


def load(text: bytes, image: object) -> Record:
    with records.reading(image, "compose it again"):
        return records.load(text, Record, image, FORMAT)
