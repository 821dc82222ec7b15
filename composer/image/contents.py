"""The packages and files that go into an image, from a folder, a program or a stored package."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from osvhpc.composer.elf import closure, elf_file
from osvhpc.composer.formats import rofs
from osvhpc.composer.image import image_reader, link_check, own_builds
from osvhpc.composer.recipes import recipe_build
from osvhpc.composer.recipes.recipe_build import Resolution
from osvhpc.core import cache
from osvhpc.core.errors import NotExecutableError, NotFoundError
from osvhpc.core.files import PARTIAL, Identity
from osvhpc.packages.mpm import cmdline
from osvhpc.packages.mpm.file_tree import Item, follow
from osvhpc.packages.mpm.manifest import Notify
from osvhpc.packages.resolve import config_sets, tree_merge
from osvhpc.packages.store import integrity, package_store

_SMALLEST_IMAGE = 1 << 20
_DIGESTS_KEPT = 1 << 20
_PROGRAMS, _LIBRARIES = "/usr/local/bin", "/usr/local/lib"


@dataclass
class Contents:
    resolution: Resolution
    tree: dict[str, Item]
    boot: str
    """The boot line, unless the user gives another."""
    library_path: tuple[str, ...]
    provides: dict[str, str]
    loose: dict[str, str] = field(default_factory=dict)
    """The names and versions of the packages that are not in the store."""
    environment: dict[str, str] = field(default_factory=dict)
    """The variables that those need."""
    path: tuple[str, ...] = ()
    """Folders to search for programs, before the usual ones."""

    def add(self, path: str, source: str | Path, package: str) -> None:
        """Adds the file, unless the tree already has something at PATH."""
        self.put(follow(self.tree, path), Item("file", Path(source), None, False, package))

    def put(self, path: str, item: Item) -> None:
        self.tree.setdefault(path, item)
        while (path := posixpath.dirname(path)) != "/":
            self.tree.setdefault(path, Item("folder", None, None, False, item.package))

    def add_copy(self, copy: own_builds.Copy) -> None:
        """All of it but the files that the recipes have brought."""
        own = {
            path: it for path, it in copy.files.items() if path not in self.tree or not it.source
        }
        for path, item in own.items():
            self.put(own_builds.ROOT + path, own_builds.moved(item))
        held = {posixpath.dirname(path) for path, item in own.items() if item.source}
        folders = [own_builds.ROOT + folder for folder in copy.library_path if folder in held]
        self.library_path = tuple(dict.fromkeys((*folders, *self.library_path)))
        self.environment |= copy.environment


def boot_line(sets: Sequence[str]) -> str:
    return "; ".join(f"runscript {cmdline.quote(f'/run/{name}')}" for name in sets)


def of_packages(root: Path | Sequence[str], notify: Notify) -> Contents:
    resolution = recipe_build.resolve(root, notify)
    packages = resolution.packages
    for package in packages:
        if package.sha256 and (stored := package_store.find(package.name, package.sha256)):
            integrity.require(stored)
    return Contents(
        resolution,
        tree_merge.merge(resolution, notify),
        boot_line(config_sets.default_sets(resolution)),
        resolution.library_path,
        {name: path for each in packages for name, path in each.manifest.provides.items()},
        {each.name: each.version for each in packages if not each.sha256},
    )


def of_folder(folder: Path, output: Path, notify: Notify) -> Contents:
    """Images in the folder are left out, or each new image would contain the previous one."""
    contents = of_packages(folder, notify)
    for path, item in list(contents.tree.items()):
        if not item.source or item.package not in contents.loose:
            continue
        name = item.source.name
        if name.startswith(PARTIAL) or (name == output.name and _same(item.source, output)):
            del contents.tree[path]
        elif item.source.stat().st_size > _SMALLEST_IMAGE and image_reader.is_image(item.source):
            notify(f"{item.source} is left out: it is an image itself")
            del contents.tree[path]
    return contents


def _same(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def of_program(program: str, name: str, notify: Notify) -> Contents:
    """A host's program with the libraries that it loads, and the recipes that those belong to."""
    from osvhpc.composer.check.compatibility import check

    if elf_file.facts(program).interpreter:
        report = check(program, os.environ, os.getcwd())
        if report.problems or not report.closure:
            problem = report.problems[0]
            kind = NotFoundError if problem.kind == "missing-library" else NotExecutableError
            raise kind(f"cannot run on OSv: {problem}", f"`osvhpc check {name}` lists all reasons")
        loaded = report.closure
        wanted, copies = own_builds.choose(loaded, name)
    else:
        loaded, wanted, copies = closure.resolve(program, os.environ, os.getcwd()), [], []
    contents = of_packages(wanted, notify)
    for copy in copies:
        contents.add_copy(copy)
    folder = _LIBRARIES if wanted else "/usr/lib"
    for member in loaded.members[1:]:
        supplied = not wanted and link_check.IN_OSV_KERNEL.match(member.name)
        places = (member.path, own_builds.ROOT + member.path)
        if not (
            member.late or supplied or any(tree_merge.locate(contents.tree, p) for p in places)
        ):
            contents.add(f"{folder}/{os.path.basename(member.path)}", member.real_path, name)
            contents.library_path = tuple(dict.fromkeys((folder, *contents.library_path)))
    contents.add(path := f"{_PROGRAMS}/{name}", program, name)
    contents.boot, contents.provides[name], contents.loose[name] = cmdline.quote(path), path, ""
    return contents


def entries(items: Mapping[str, Item]) -> dict[str, rofs.Entry]:
    def entry(path: str, item: Item) -> rofs.Entry:
        if item.source:
            return rofs.Copy(source := str(item.source), Identity.of(source))
        if item.target is None:
            return rofs.Folder()
        # OSv cannot follow a relative link in the root, nor one to a name that starts with a dot.
        if path.count("/") == 1 or re.match(r"\.(?!\.?(/|$))", item.target):
            return rofs.Link(posixpath.join(posixpath.dirname(path), item.target))
        return rofs.Link(item.target)

    try:
        return {path: entry(path, item) for path, item in items.items()}
    except FileNotFoundError as error:
        raise rofs.FileChangedError(error.filename) from None


def digest(own: Mapping[str, rofs.Entry]) -> str:
    """A digest of paths and contents. Files are read again only when one has changed."""
    listed = sorted(own.items())

    def compute(output: Path) -> None:
        whole = hashlib.sha256()
        for path, entry in listed:
            content = hashlib.sha256(os.fsencode(getattr(entry, "target", "")))
            if isinstance(entry, rofs.Copy):
                entry.identity.settle()
                with open(entry.source, "rb") as file:
                    while block := file.read(1 << 20):
                        content.update(block)
            whole.update(os.fsencode(f"{type(entry).__name__} {path}\0") + content.digest())
        output.write_text(whole.hexdigest())

    return cache.cached("digests", listed, compute, _DIGESTS_KEPT).read_text()
