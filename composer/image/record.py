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
# The runtime's boot_script.h and compat/nfs/mount.c have the same three paths.
SCRIPT = "/osvhpc/boot"
SETS = "/osvhpc/sets"
"""Holds, below each set's own path, its steps."""
LIBNFS = "/osvhpc/libnfs.so"


@dataclass(frozen=True)
class Part:
    name: str
    version: str
    sha256: str
    """The digest of a package's .mpm, a folder's paths and contents, or a kernel or runtime."""
    size: int
    """The bytes that its files take in the image."""
    files: int


@dataclass(frozen=True)
class Record:
    format: int
    kernel: Part
    runtime: Part
    packages: tuple[Part, ...]
    features: tuple[str, ...]
    boot: str
    """The boot line, in OSv's syntax."""
    env: dict[str, str]
    """The variables given with `compose --env`."""
    environment: dict[str, str]
    """The variables that the packages need."""
    defaults: dict[str, str]
    """Variables such as PATH, which a rank gets from its launcher instead."""
    provides: dict[str, str]

    def dump(self) -> bytes:
        return json.dumps(asdict(self), indent=1, sort_keys=True).encode() + b"\n"


def load(text: bytes, image: object) -> Record:
    with records.reading(image, "compose it again"):
        return records.load(text, Record, image, FORMAT)
