"""Lays the packages of a resolution over one another, into the tree that a guest will see."""

from __future__ import annotations

import filecmp
from dataclasses import replace

from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm.file_tree import Item, LinkLoopError, follow
from osvhpc.packages.mpm.manifest import Notify
from osvhpc.packages.resolve.resolver import Resolution

__all__ = ["ClashError", "Item", "locate", "merge"]


class ClashError(OsvhpcError):
    """Two packages, neither of which requires the other, disagree about a path."""


def _same(one: Item, other: Item) -> bool:
    if one.source and other.source:
        return filecmp.cmp(one.source, other.source, shallow=False)
    return (one.kind, one.target) == (other.kind, other.target)


class _Merger:
    def __init__(self, resolution: Resolution) -> None:
        self.chains = resolution.chains
        self.tree: dict[str, Item] = {}
        self.rivals: dict[str, list[Item]] = {}  # a later package may yet override them all
        self.below: dict[str, set[str]] = {}
        for package in resolution.packages:
            direct = resolution.direct[package.name]
            self.below[package.name] = set(direct).union(*(self.below[name] for name in direct))

    def clash(self, path: str, one: Item, other: Item) -> ClashError:
        return ClashError(
            f"{path!r} differs between two packages:\n"
            f"  a {one.kind} from {self.chains[one.package]}\n"
            f"  a {other.kind} from {self.chains[other.package]}",
            "make one require the other, or put your own at that path in the top package",
        )

    def unbeaten(self, path: str, item: Item) -> list[Item]:
        """The items at PATH from packages that ITEM's does not require, and so cannot override."""
        holders = self.rivals.pop(path, []) or [self.tree[path]]
        return [each for each in holders if each.package not in self.below[item.package]]

    def folder(self, path: str, item: Item) -> str:
        """Makes sure of a folder at PATH, or where links lead from there, and returns its path."""
        real = follow(self.tree, path).rstrip("/")
        if self.tree.get(real, item).kind == "file":  # PATH links to a file: the clash is the link
            parent, _, name = path.rpartition("/")
            real = f"{follow(self.tree, parent).rstrip('/')}/{name}"
        here = ""
        for name in real.split("/")[1:]:
            here = f"{here}/{name}"
            if self.tree.setdefault(here, item).kind != "folder":
                if others := self.unbeaten(here, item):
                    raise self.clash(here, others[0], item)
                self.tree[here] = item
        return real

    def replace_folder(self, path: str, item: Item) -> None:
        """A link takes the folder's contents to where it leads, so /lib may become usr/lib."""
        inside = [
            (name, self.rivals.pop(name, []) or [self.tree[name]])
            for name in self.tree
            if name == path or name.startswith(f"{path}/")
        ]
        for name, _ in inside:
            del self.tree[name]
        self.tree[path] = item
        for name, holders in inside:
            for each in holders:
                if item.kind == "link":
                    self.move(name, each)
                elif each.package not in self.below[item.package]:
                    raise self.clash(path, replace(each, kind="folder"), item)

    def move(self, path: str, item: Item) -> None:
        if item.kind == "folder":
            self.folder(path, item)
        else:
            parent, _, name = path.rpartition("/")
            self.put(f"{follow(self.tree, parent).rstrip('/')}/{name}", item)

    def put(self, path: str, item: Item) -> None:
        earlier = self.tree.setdefault(path, item)
        if earlier is item or item.package in self.below[earlier.package]:
            return
        if earlier.kind == "folder":
            self.replace_folder(path, item)
            return
        if others := self.unbeaten(path, item):
            self.rivals[path] = [*others, item]
        self.tree[path] = item

    def finish(self) -> dict[str, Item]:
        for path, (*others, last) in self.rivals.items():
            for other in others:
                if not _same(other, last):
                    raise self.clash(path, other, last)
        return self.tree


def merge(resolution: Resolution, notify: Notify) -> dict[str, Item]:
    """Every absolute path of the guest but `/`. Each parent is there too, as a folder.

    meta/ is left out, and so is what the folder's .capstanignore names. What a package puts under
    a link to a folder goes where the link leads. A package overrides those that it requires;
    unrelated ones must agree, and only then are files read.
    """
    merger = _Merger(resolution)
    for package in resolution.packages:
        folder = Item("folder", None, None, False, package.name)
        latest = real = ""
        for path, item in package.walk(notify):
            parent, _, name = path.rpartition("/")
            if parent != latest:  # a folder's entries come together
                latest, real = parent, merger.folder(parent, folder)
            if item.kind == "folder":
                merger.folder(f"{real}/{name}", item)
            else:
                merger.put(f"{real}/{name}", item)
    return merger.finish()


def locate(tree: dict[str, Item], path: str) -> Item | None:
    """The file or folder that PATH names in a guest, with links followed inside TREE."""
    try:
        return tree.get(follow(tree, path))
    except LinkLoopError:
        return None
