"""Trees of files, links and folders, and following links inside one and never on the host."""

from __future__ import annotations

import os
import posixpath
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm.manifest import Notify

if TYPE_CHECKING:
    from osvhpc.packages.mpm.capstanignore import Ignore

MOST_LINKS = 40  # in one path, as in Linux

Kind = Literal["file", "link", "folder"]


@dataclass(frozen=True, slots=True)
class Item:
    kind: Kind
    source: Path | None
    """The host file that holds a file's bytes."""
    target: str | None
    """What a link says. An absolute target is a path in the guest."""
    executable: bool
    package: str


class LinkLoopError(OsvhpcError):
    """A path never ends."""


class OutsideError(OsvhpcError):
    """A path climbs above the root."""


def follow(tree: Mapping[str, Item], path: str, *, confined: bool = False) -> str:
    """PATH with every link of TREE followed. What it names need not exist.

    `..` at the root stays there, as in a guest, unless CONFINED makes that an error.
    """
    here, links = "", 0
    pending = path.split("/")[::-1]
    while pending:
        name = pending.pop()
        if name == "..":
            if confined and not here:
                raise OutsideError(f"{path!r} leads out of the package", "keep links inside it")
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            item = tree.get(f"{here}/{name}")
            if item is None or item.target is None:
                here = f"{here}/{name}"
                continue
            links += 1
            if links > MOST_LINKS:
                raise LinkLoopError(
                    f"the links on the way to {path!r} form a loop", f"mend them in {item.package}"
                )
            pending += item.target.split("/")[::-1]
            here = "" if item.target.startswith("/") else here
    return here or "/"


def _link(entry: os.DirEntry[str], path: str, package: str) -> Item:
    target = os.readlink(entry.path)
    reached = posixpath.normpath(posixpath.join(posixpath.dirname(path[1:]), target))
    if reached.partition("/")[0] == "..":
        raise OutsideError(
            f"the link {entry.path!r} leads out of the package, to {target!r}",
            "copy the file in, make the link absolute, or list it in .capstanignore",
        )
    return Item("link", None, target, False, package)


def walk(root: Path, package: str, ignore: Ignore, notify: Notify) -> Iterator[tuple[str, Item]]:
    """All under ROOT by its absolute path in a guest, each folder before what it holds."""
    folder_item = Item("folder", None, None, False, package)
    pending = [(root, "", ignore)]
    while pending:
        folder, prefix, rules = pending.pop()
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if (inside := rules.enter(entry.name)) is None:
                continue
            path = f"{prefix}/{entry.name}"
            mode = entry.stat(follow_symlinks=False).st_mode
            if stat.S_ISREG(mode):
                yield path, Item("file", folder / entry.name, None, bool(mode & 0o100), package)
            elif stat.S_ISLNK(mode):
                yield path, _link(entry, path, package)
            elif stat.S_ISDIR(mode):
                yield path, folder_item
                pending.append((folder / entry.name, path, inside))
            else:
                notify(f"{entry.path!r} is left out: it is not a file, a link or a folder")
