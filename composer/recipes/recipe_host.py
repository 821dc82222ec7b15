"""Finds on the host what a recipe names. Nothing there is run."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from osvhpc.composer.elf import elf_file, ldcache
from osvhpc.packages.mpm import versions
from osvhpc.packages.mpm.file_tree import MOST_LINKS, Item

_USUAL_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib")
_SLOT = re.compile(r"\{(\w+)\}")


def fill(text: str, values: Mapping[str, str]) -> str | None:
    """TEXT with each `{NAME}` put in, or None if one of them has no value."""
    if not all(values.get(name) for name in _SLOT.findall(text)):
        return None
    return _SLOT.sub(lambda slot: values[slot[1]], text)


def filled(texts: Iterable[str], values: Mapping[str, str]) -> list[str]:
    return [done for text in texts if (done := fill(text, values))]


def _facts(path: str) -> elf_file.ElfFacts | None:
    try:
        found = elf_file.facts(os.path.realpath(path))
    except (elf_file.BadElfError, OSError):
        return None
    return found if found.native else None


def find_library(pattern: str, folders: Iterable[str]) -> str | None:
    """Looks in FOLDERS, the loader's cache and the usual folders; takes the newest in the first."""

    def matches(folder: str) -> list[str]:
        return glob.glob(os.path.join(glob.escape(folder), pattern))

    def groups() -> Iterator[list[str]]:
        yield from map(matches, folders)
        yield [path for name, path in ldcache.read().items() if fnmatch.fnmatchcase(name, pattern)]
        yield from map(matches, _USUAL_FOLDERS)

    for paths in groups():
        for path in sorted(paths, key=lambda p: versions.key(os.path.basename(p)), reverse=True):
            if _facts(path):
                return path
    return None


def find_program(lower_name: str, needs: str, folders: Iterable[str]) -> str | None:
    """The program of that name, in any case, which is linked to the library NEEDS if one is given.
    A script, such as a version manager puts on PATH, does not count."""
    for folder in filter(os.path.isabs, folders):
        for path in sorted(glob.glob(os.path.join(glob.escape(folder), "*"))):
            if os.path.basename(path).lower() == lower_name:
                found = _facts(path)
                if found and (not needs or needs in found.needed):
                    return path
    return None


def find_version(path: str, pattern: str) -> str | None:
    try:
        data = os.fsencode(os.path.basename(path)) + b"\n" + Path(path).read_bytes()
    except OSError:
        return None
    match = re.search(pattern.encode(), data)
    return match[1].decode(errors="replace") if match else None


def prefix_of(library: str) -> str:
    """The folder above the library's `lib` or `lib64`, under which its data is installed."""
    above = next((p.parent for p in Path(library).parents if p.name in ("lib", "lib64")), None)
    return "/usr" if above in (None, Path("/")) else str(above)


def is_among(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, each) for each in patterns)


class HostFiles:
    """Host files by their real paths, with every link and folder on the way to each."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.tree: dict[str, Item] = {}

    def add(self, path: str) -> None:
        here, links = "", 0
        pending = os.path.join(os.getcwd(), path).split("/")[::-1]
        while pending and links <= MOST_LINKS:
            name = pending.pop()
            step = f"{here}/{name}"
            if name in ("", ".", ".."):
                here = here.rpartition("/")[0] if name == ".." else here
            elif os.path.islink(step):
                target = os.readlink(step)
                self.tree[step] = Item("link", None, target, False, self.package)
                pending += target.split("/")[::-1]
                here, links = "" if target.startswith("/") else here, links + 1
            elif os.path.isdir(step):
                self.tree[step] = Item("folder", None, None, False, self.package)
                here = step
            else:
                if os.path.isfile(step):
                    executable = bool(os.stat(step).st_mode & 0o111)
                    self.tree[step] = Item("file", Path(step), None, executable, self.package)
                return

    def add_matches(self, pattern: str, without: Sequence[str] = ()) -> None:
        for path in glob.glob(pattern):
            self.add(path)
            for folder, folders, files in os.walk(path):
                folders[:] = [name for name in folders if not is_among(name, without)]
                for name in folders + [name for name in files if not is_among(name, without)]:
                    self.add(os.path.join(folder, name))

    def add_link(self, path: str, target: str) -> None:
        """Adds a link that the host does not have, unless the host has something at PATH."""
        self.add(os.path.dirname(path))
        real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        self.tree.setdefault(real, Item("link", None, target, False, self.package))
