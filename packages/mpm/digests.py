"""Digests of files, by which packages are stored, pinned and checked."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path


def checked_sha256(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", text):
        raise ValueError(f"{text[:70]!r} is not a SHA-256 digest")
    return text


def digest(path: Path, algorithm: str = "sha256") -> str:
    total = hashlib.new(algorithm, usedforsecurity=algorithm != "md5")
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            total.update(block)
    return total.hexdigest()
