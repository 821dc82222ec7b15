"""The JSON files that osvhpc writes for itself. Each carries the version of its format."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.files import replacing

_WRONG_SHAPE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    UsageError,
)


class DamagedError(OsvhpcError):
    """The file is not what osvhpc or a repository writes."""


class NewerError(OsvhpcError):
    """The file's format is a later one."""


@contextlib.contextmanager
def understood(name: object, cure: str) -> Iterator[None]:
    """Data of the wrong shape inside the block becomes DamagedError."""
    try:
        yield
    except _WRONG_SHAPE:
        raise DamagedError(f"{name} is damaged", cure) from None


def load(data: bytes, name: object, newest: int) -> Any:
    """Call it inside `understood`."""
    record = json.loads(data)
    if record["format"] > newest:
        raise NewerError(
            f"{name} has format {record['format']}, which a newer osvhpc wrote",
            f"upgrade osvhpc: this one reads format {newest}",
        )
    return record


def save(path: Path, version: int, record: dict[str, Any]) -> None:
    with replacing(path) as partial, partial.open("w") as file:
        file.write(json.dumps({"format": version, **record}, indent=1) + "\n")
        file.flush()
        os.fsync(file.fileno())


def checked_sha256(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise ValueError("not a SHA-256 digest")
    return text


def digest(path: Path, algorithm: str = "sha256") -> str:
    total = hashlib.new(algorithm, usedforsecurity=algorithm != "md5")
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            total.update(block)
    return total.hexdigest()
