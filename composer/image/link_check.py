"""Finds the libraries and symbols that an image's programs would miss, before it boots."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from osvhpc.composer.elf import elf_file
from osvhpc.core import cache
from osvhpc.core.files import Identity
from osvhpc.packages.mpm.file_tree import Item, LinkLoopError, follow

_GLIBC_FOLDERS = (
    *("/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu"),
    *("/lib64", "/usr/lib64", "/lib", "/usr/lib"),
)
_OSV_FOLDERS = ("/", "/usr/lib")
IN_OSV_KERNEL = re.compile(
    r"(ld-linux-x86-64|lib(c|c\.musl-x86_64|m|dl|rt|util|pthread|resolv|crypt|aio|stdc\+\+"
    r"|xenstore))\.so"
)
_ORIGIN = re.compile(r"\$ORIGIN\b|\$\{ORIGIN\}")
_NAMES_SHOWN = 5
_VERDICTS_KEPT = 16 << 20


@dataclass(frozen=True)
class Lack:
    path: str
    message: str
    """The rest of a sentence that starts with PATH."""
    fatal: bool
    """False if the program starts, and fails only if it calls the missing function."""


class _Program:
    def __init__(self, tree: Mapping[str, Item], path: str, library_path: Sequence[str]) -> None:
        self.tree = tree
        self.members = {path: elf_file.facts(self.source(path))}
        loader = self.members[path].interpreter
        self.loader = self.find(loader) if loader else None
        self.library_path = library_path if self.loader else ()
        self.missing: list[tuple[str, str]] = []

    def source(self, path: str) -> str:
        return str(self.tree[path].source)

    def find(self, path: str) -> str | None:
        try:
            real = follow(self.tree, path)
        except LinkLoopError:
            return None
        return real if real in self.tree and self.tree[real].source else None

    def load(self) -> None:
        (program,) = self.members
        pending: list[tuple[str, list[str]]] = [(program, [])]
        seen = set()
        for path, inherited in pending:  # grows as libraries are met
            facts = self.members[path]
            listed = filter(None, (facts.runpath or facts.rpath or "").split(":"))
            origin = posixpath.dirname(path).replace("\\", r"\\")
            own = [_ORIGIN.sub(origin, folder) for folder in listed]
            inherited = inherited if facts.runpath else own + inherited
            folders = (
                [*self.library_path, *own] if facts.runpath else [*inherited, *self.library_path]
            )
            folders += _GLIBC_FOLDERS if self.loader else _OSV_FOLDERS
            for name in (*facts.needed, *filter(None, [self.loader])):
                if name in seen or (not self.loader and IN_OSV_KERNEL.match(name)):
                    continue
                seen.add(name)
                places = [name] if "/" in name else (f"{folder}/{name}" for folder in folders)
                found = next(filter(None, map(self.find, places)), None)
                if not found:
                    self.missing.append((path, name))
                elif found not in self.members:
                    self.members[found] = elf_file.facts(self.source(found))
                    seen.add(self.members[found].soname or name)
                    pending.append((found, inherited))
                if self.loader and found == self.loader:
                    seen.add(posixpath.basename(name))


def _unresolved(users: Sequence[str], others: Sequence[str]) -> list[list[str]]:
    """For each of USERS, the symbols that no file defines."""

    def analyse(path: Path) -> None:
        wanted = []
        for source in users:
            with elf_file.opened(source) as file:
                symbols = elf_file.dynamic_symbols(file, defined=False)
            wanted.append({each.name for each in symbols if each.name and not each.weak})
        left = set().union(*wanted)
        for source in (*users, *others):
            with elf_file.opened(source) as file:
                left.difference_update(s.name for s in elf_file.dynamic_symbols(file) if s.defined)
        path.write_text(json.dumps([sorted(names & left) for names in wanted]))

    key = [[(source, Identity.of(source)) for source in each] for each in (users, others)]
    verdict = cache.cached("symbols", key, analyse, _VERDICTS_KEPT)
    result: list[list[str]] = json.loads(verdict.read_bytes())
    return result


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def lacks(
    tree: Mapping[str, Item], path: str, library_path: Sequence[str], kernel: Path
) -> Iterator[Lack]:
    """PATH is the real path of a program. With no dynamic loader in TREE, OSv's own loads it."""
    with open(str(tree[path].source), "rb") as file:
        if file.read(len(elf_file.MAGIC)) != elf_file.MAGIC:
            yield Lack(path, "is not an ELF program, and OSv runs no scripts", True)
            return
    program = _Program(tree, path, library_path)
    facts = program.members[path]
    if not facts.native:
        yield Lack(path, "is not built for x86-64", True)
        return
    program.load()
    sources = [program.source(member) for member in program.members]
    symbols = _unresolved(sources, [] if program.loader else [str(kernel)])
    if program.loader or any(symbols):  # OSv's loader ignores a missing library
        for user, name in program.missing:
            yield Lack(user, f"needs {name}, which is not in the image", bool(program.loader))
        if program.missing:
            return
    where = "no library of the image" if program.loader else "neither OSv nor a library"
    for user, names in zip(program.members, symbols, strict=True):
        if names:
            fatal = bool(program.loader) and user == path
            yield Lack(user, f"needs {_some(names)}, which {where} defines", fatal)
