"""Digests of files, by which packages are stored, pinned and checked."""

from __future__ import annotations

import hashlib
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


def of_folder(folder: Path) -> dict[str, str]:
    """The digest of each file below FOLDER, by its relative path."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): digest(path) for path in files}


def require_unchanged(folder: Path, recorded: Mapping[str, str]) -> None:
    """RECORDED is as from `of_folder`. Files are read again only when one of them has changed.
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
