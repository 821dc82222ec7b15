"""What the suite knows of a program: how to set it up, and what counts as its result."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from osvhpc.core.errors import OsvhpcError

RANKS = 2
Results = Mapping[str, str | float]


class NotInstalledError(OsvhpcError):
    """The case cannot be tried on this host."""


class WrongError(OsvhpcError):
    """A run left no result, or failed the program's own verification."""


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Output:
    folder: Path
    stdout: str
    stderr: str

    def file(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError:
            raise WrongError(f"it wrote no {name}") from None


@dataclass(frozen=True)
class Case:
    name: str
    prepare: Callable[[Path], Command]
    """Fills an empty folder, of which each run gets a copy."""
    read: Callable[[Output], Results]
    mpirun: str | None = None
    """By default, the user's own."""
    vm: str = ""
    tolerance: float = 0
    """Relative, for results that are numbers."""


def installed(program: str, package: str) -> str:
    if found := shutil.which(program):
        return found
    raise NotInstalledError(f"{program} was not found (Debian: {package})")


def difference(bare: Results, guest: Results, tolerance: float) -> str | None:
    """The first result that is not bare metal's."""
    for name in {**bare, **guest}:
        ours, theirs = guest.get(name, "nothing"), bare.get(name, "nothing")
        if isinstance(ours, float) and isinstance(theirs, float):
            same = math.isclose(ours, theirs, rel_tol=tolerance)
        else:
            same = ours == theirs
        if not same:
            return f"{name}: {ours} in the guest, {theirs} on bare metal"
    return None
