"""The libraries that a program loads, found in the order in which glibc's loader looks."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping

import msgspec

from osvhpc.composer.elf import ldcache, plugins
from osvhpc.composer.elf.elf_file import BadElfError, ElfFacts, facts
from osvhpc.core.filesystem import HOST, FileSystem

PRELOAD_FILE = "/etc/ld.so.preload"
_MULTIARCH = "x86_64-linux-gnu"
_MULTIARCH_FOLDERS = (f"/lib/{_MULTIARCH}/", f"/usr/lib/{_MULTIARCH}/", "/lib/", "/usr/lib/")
_LIB64_FOLDERS = ("/lib64/", "/usr/lib64/")
_STANDARD_LOADER = "/lib64/ld-linux-x86-64.so.2"
_CPU_LEVELS = tuple(f"glibc-hwcaps/x86-64-v{level}" for level in (4, 3, 2))
_TOKEN = re.compile(r"\$(?:(ORIGIN|LIB|PLATFORM)\b|\{(ORIGIN|LIB|PLATFORM)\})", re.ASCII)


class Member(msgspec.Struct, frozen=True):
    path: str
    """The path by which the loader opens it, links unresolved. $ORIGIN is this path's folder."""
    real_path: str
    facts: ElfFacts
    loaded_by: Member | None
    late: bool
    """It is a plug-in, or only a plug-in needs it, so the program can start without it."""

    @property
    def name(self) -> str:
        return self.facts.soname or os.path.basename(self.path)


class Closure(msgspec.Struct, frozen=True):
    members: tuple[Member, ...]
    """The program comes first."""
    missing: tuple[tuple[str, Member], ...]
    """Each name that was not found, with what needs it."""
    not_found: frozenset[str] = frozenset()
    """Paths at which the loader will look in vain."""
    files: FileSystem = HOST
    """Where all these paths lead."""

    @property
    def program(self) -> Member:
        return self.members[0]

    def uses(self, pattern: str) -> bool:
        return any(fnmatch.fnmatchcase(member.name, pattern) for member in self.members)


class _Search:
    def __init__(self, program: str, env: Mapping[str, str], cwd: str, files: FileSystem) -> None:
        self.cwd, self.files = cwd, files
        self.cache = ldcache.read(files=files)
        self.program = Member(program, program, facts(program, files), None, late=False)
        loader = files.realpath(self.program.facts.interpreter or _STANDARD_LOADER)
        self.multiarch = _MULTIARCH in loader
        standard = _MULTIARCH_FOLDERS if self.multiarch else _LIB64_FOLDERS
        # A glibc that is installed elsewhere also searches the folder that its loader is in.
        self.default_folders = (*standard, os.path.join(os.path.dirname(loader), ""))
        self.has_levels = functools.cache(lambda folder: files.isdir(f"{folder}/glibc-hwcaps"))
        self.library_path = self.folders(
            env.get("LD_LIBRARY_PATH", "").replace(";", ":"), self.program
        )
        self.members = {program: self.program}
        self.names: set[str] = set()
        self.missing: list[tuple[str, Member]] = []
        self.not_found: set[str] = set()
        self.queue = deque([self.program])

    def expand(self, text: str, owner: Member) -> str:
        known = {
            "ORIGIN": os.path.dirname(owner.path),
            "LIB": f"lib/{_MULTIARCH}" if self.multiarch else "lib64",
            "PLATFORM": "x86_64",
        }
        return os.path.join(self.cwd, _TOKEN.sub(lambda m: known[m[1] or m[2]], text))

    def folders(self, text: str | None, owner: Member) -> list[str]:
        return [self.expand(part, owner) for part in text.split(":")] if text else []

    def builds(self, folder: str, name: str) -> list[str]:
        """NAME in FOLDER and each glibc-hwcaps subfolder, as the guest's CPU is not known yet."""
        levels = _CPU_LEVELS if self.has_levels(folder) else ()
        return [os.path.join(folder, level, name) for level in (*levels, "")]

    def candidates(self, name: str, parent: Member) -> Iterator[list[str]]:
        if "/" in name:
            yield [self.expand(name, parent)]
            return
        folders = []
        ancestor = parent if parent.facts.runpath is None else None
        while ancestor:
            if ancestor.facts.runpath is None:
                folders += self.folders(ancestor.facts.rpath, ancestor)
            ancestor = ancestor.loaded_by
        folders += self.library_path + self.folders(parent.facts.runpath, parent)
        yield from (self.builds(folder, name) for folder in folders)
        cached = self.cache.get(name)
        if cached and (parent.facts.default_folders or not cached.startswith(self.default_folders)):
            yield [cached]
        if parent.facts.default_folders:
            yield from (self.builds(folder, name) for folder in self.default_folders)

    def take(self, path: str, parent: Member, late: bool) -> bool:
        """False if the loader would look further."""
        if not self.files.access(path, os.R_OK):
            self.not_found |= set() if self.files.lexists(path) else {path}
            return False
        if not self.files.isfile(path):
            raise BadElfError(
                f"{path} is not a file, so it cannot be loaded", "remove or rename it"
            )
        real_path = self.files.realpath(path)
        if real_path not in self.members:
            member = Member(path, real_path, facts(real_path, self.files), parent, late)
            if not member.facts.native:
                return False
            self.members[real_path] = member
            self.queue.append(member)
        if soname := self.members[real_path].facts.soname:
            self.names.add(soname)
        return True

    def load(self, name: str, parent: Member, *, late: bool, optional: bool = False) -> None:
        if name in self.names:
            return
        try:
            for builds in self.candidates(name, parent):
                if [path for path in builds if self.take(path, parent, late)]:
                    if "$" not in name:  # what $ORIGIN/x means depends on who needs it
                        self.names.add(name)
                    return
        except BadElfError:
            if not (late or optional):
                raise
        if not late and not optional:
            self.names.add(name)
            self.missing.append((name, parent))

    def load_needed(self) -> None:
        while self.queue:
            parent = self.queue.popleft()
            for name in parent.facts.needed:
                self.load(name, parent, late=parent.late)

    def load_plugins(self) -> None:
        seen = 0
        while seen < len(self.members):
            owners, seen = list(self.members.values())[seen:], len(self.members)
            for owner in owners:
                for path in _plugins(owner, self.files):
                    self.load(path, owner, late=True)
            self.load_needed()


def _plugins(owner: Member, files: FileSystem) -> list[str]:
    folder = os.path.dirname(owner.real_path)
    return [
        path
        for pattern in plugins.PLUGINS.get(owner.name.partition(".so")[0], ())
        for path in files.matching(folder, pattern)
        if not plugins.UNUSED_PLUGINS.search(os.path.basename(path))
    ]


def _preloads(env: Mapping[str, str], files: FileSystem) -> list[str]:
    names = re.split("[: ]", env.get("LD_PRELOAD", ""))
    with contextlib.suppress(OSError), files.open(PRELOAD_FILE) as file:
        names += re.split("[: \t\n]", re.sub("#.*", "", os.fsdecode(file.read())))
    return [name for name in names if name]


def resolve(program: str, env: Mapping[str, str], cwd: str, files: FileSystem = HOST) -> Closure:
    """PROGRAM is a real path, and ENV and CWD are those it will run with."""
    search = _Search(program, env, cwd, files)
    if interpreter := search.program.facts.interpreter:
        search.load(interpreter, search.program, late=False)
        for name in _preloads(env, files):
            search.load(name, search.program, late=False, optional=True)
    search.load_needed()
    search.load_plugins()
    members = tuple(search.members.values())
    return Closure(members, tuple(search.missing), frozenset(search.not_found), files)
