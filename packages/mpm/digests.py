"""Digests of files, by which packages are stored, pinned and checked."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from osvhpc.core import cache
from osvhpc.core.files import Identity


def checked_sha256(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise ValueError(f"{text[:70]!r} is not a SHA-256 digest")
    return text


def of_blocks(blocks: Iterable[bytes], algorithm: str = "sha256") -> str:
    total = hashlib.new(algorithm, usedforsecurity=algorithm != "md5")
    for block in blocks:
        total.update(block)
    return total.hexdigest()


def digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return of_blocks(iter(lambda: file.read(1 << 18), b""), algorithm)


def first_seen(record: Path) -> dict[str, str]:
    """The digest of each file below RECORD's folder by its relative path, as it was at the first
    call for this record. A kernel's record does not hold these, so the cache keeps them."""

    def make(output: Path) -> None:
        folder = record.parent
        files = sorted(path for path in folder.rglob("*") if path.is_file() and path != record)
        output.write_text(json.dumps({str(p.relative_to(folder)): digest(p) for p in files}))

    try:
        return dict(json.loads(cache.cached("stored", Identity.of(record), make).read_bytes()))
    except OSError:  # a full or read-only cache must not keep a kernel from being used
        return {}


def require_unchanged(folder: Path, recorded: Mapping[str, str]) -> None:
    """RECORDED is as from `first_seen`. Files are read again only when one of them has changed.
    Call it inside `records.reading`."""
    try:
        identities = {name: Identity.of(folder / name) for name in recorded}
    except (FileNotFoundError, NotADirectoryError) as error:
        raise ValueError(f"{Path(error.filename).relative_to(folder)} is missing") from None

    def check() -> None:
        for name, identity in identities.items():
            identity.settle()
            if digest(folder / name) != recorded[name]:
                raise ValueError(f"{name} has changed since it was stored")

    cache.check_once((recorded, identities), check)
