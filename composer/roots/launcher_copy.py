"""Unpacks a root's own mpirun, so that it runs on the host, with the root's libraries and loader.

    commands/  a script that starts the launcher
    programs/  the launcher, and a script for each program that it starts. Hydra looks for them here
    helpers/   those programs
    lib/       their libraries
    tree/      plug-ins, help texts and settings, at their paths in the root

The scripts name the libraries to the loader alone, so the host's programs that the launcher starts,
such as ssh and the rank proxy, keep the host's.
"""

from __future__ import annotations

import os
import posixpath
import re
import shlex
import shutil
import stat
from pathlib import Path

from osvhpc.composer.elf import closure
from osvhpc.composer.elf.elf_file import BadElfError
from osvhpc.composer.roots import mpi_survey
from osvhpc.composer.roots.mounted import Mounted
from osvhpc.core.errors import NotFoundError

_HELPERS = {
    mpi_survey.OPEN_MPI_4: ("orted",),
    mpi_survey.OPEN_MPI_5: ("prterun", "prted"),
    mpi_survey.MPICH: ("hydra_pmi_proxy", "hydra_bstrap_proxy"),
}
_TEXT = re.compile(r"help-[\w.-]+\.txt|[\w-]+-mca-params\.conf|prte\.conf|\w+-default-hostfile")
_PLUGIN_PATH = re.compile(r"^([ \t]*\w*component_path[ \t]*=[ \t]*)(.*)", re.MULTILINE)
_PLUGIN = re.compile(r"(pmix_|prte_)?mca_\w+\.so")
_FOR_RANKS = re.compile(
    r"(mca_|help-(mpi-|opal-)?)(btl|bml|coll|pml|mtl|osc|io|fs|fbtl|fcoll|sharedfp|topo|op|vprotocol"
    r"|spml|scoll|sshmem|memheap|atomic|mpool|rcache|allocator|accelerator|oshmem|shmem-[ai])[_.-]"
)
_NAME_SERVICES = ("libnss_files.so.2", "libnss_dns.so.2")  # glibc before 2.34 loads them late


class _Copy:
    def __init__(self, files: Mounted, partial: Path, final: Path) -> None:
        self.files, self.partial, self.final = files, partial, final
        self.env = files.root.record.environment
        self.libraries: dict[str, str] = {}

    def file(self, source: str, place: str) -> Path:
        (target := self.partial / place).parent.mkdir(parents=True, exist_ok=True)
        with self.files.open(source) as original, target.open("wb") as copy:
            shutil.copyfileobj(original, copy)
        target.chmod(0o755 if self.files.access(source, os.X_OK) else 0o644)
        return self.final / place

    def loaded_by(self, path: str) -> closure.Closure:
        return closure.resolve(self.files.realpath(path), self.env, "/", self.files)

    def add_libraries(self, loaded: closure.Closure) -> None:
        for member in loaded.members[1:]:
            if not member.late:
                self.libraries.setdefault(member.name, member.real_path)

    def program(self, source: str, place: str) -> list[str | Path]:
        """Gives the words that start it."""
        loaded = self.loaded_by(source)
        for name, _ in loaded.missing:
            raise NotFoundError(
                f"the root's {source} needs {name}, which the root lacks",
                "add it, or name one of the host's launchers in OSVHPC_MPIRUN",
            )
        self.add_libraries(loaded)
        copy = self.file(source, place)
        if not (interpreter := loaded.program.facts.interpreter):
            return [copy]
        loader = self.files.realpath(interpreter)
        for name in _NAME_SERVICES:
            if self.files.isfile(path := f"{posixpath.dirname(loader)}/{name}"):
                self.libraries[name] = path
        words: list[str | Path] = [self.file(loader, "ld.so"), "--library-path", self.final / "lib"]
        if "musl" not in interpreter:  # an RPATH would be searched first, and on the host
            owners = [f"{self.final}/lib/{m.name}" for m in loaded.members[1:] if m.facts.rpath]
            words += ["--inhibit-rpath", ":".join(["", str(copy), *owners])]
        return [*words, copy]

    def open_mpis_files(self) -> None:
        for path, entry in self.files.root.walk():
            name = posixpath.basename(path)
            if not stat.S_ISREG(entry.mode) or _FOR_RANKS.match(name) or "/../" in path:
                continue
            try:
                if _PLUGIN.fullmatch(name):
                    self.add_libraries(self.loaded_by(path))
            except BadElfError:
                continue
            if _PLUGIN.fullmatch(name) or _TEXT.fullmatch(name):
                self.file(path, f"tree{path}")
                if name.endswith(".conf"):
                    self.redirect_plugins(self.partial / f"tree{path}")

    def redirect_plugins(self, settings: Path) -> None:
        """Debian's settings name the plug-ins' folder by its full path, which on the host is
        missing or holds those of another version."""

        def in_tree(folder: str) -> str:
            if not folder.startswith("/"):
                return folder
            place = f"tree{posixpath.normpath(folder)}"
            (self.partial / place).mkdir(parents=True, exist_ok=True)
            return str(self.final / place)

        text = _PLUGIN_PATH.sub(
            lambda line: line[1] + ":".join(map(in_tree, line[2].strip().split(":"))),
            os.fsdecode(settings.read_bytes()),
        )
        settings.write_bytes(os.fsencode(text))

    def script(self, place: str, lines: list[str], words: list[str | Path]) -> None:
        (path := self.partial / place).parent.mkdir(exist_ok=True)
        text = ["#!/bin/sh", *lines, f'exec {shlex.join(map(str, words))} "$@"\n']
        path.write_bytes(os.fsencode("\n".join(text)))
        path.chmod(0o755)


def _variables(family: str, final: Path) -> dict[str, str]:
    if family == mpi_survey.MPICH:
        return {}
    found = {f"{part}_DESTDIR": f"{final}/tree" for part in ("OPAL", "PMIX", "PRTE")}
    return found | {"OMPI_PRTERUN": f"{final}/programs/prterun", "HWLOC_PLUGINS_PATH": "/dev/null"}


def write(
    files: Mounted, launcher: str, partial: Path, final: Path, stubs: str, unset: list[str]
) -> None:
    """Fills PARTIAL, which is to be renamed FINAL. The launcher's daemons will find commands in the
    folder STUBS, and will not have the variables UNSET."""
    survey, copy = mpi_survey.of(files.root), _Copy(files, partial, final)
    family, name = survey.launchers[launcher], posixpath.basename(launcher)
    lines = [f"unset {' '.join(unset)}", f'export PATH="$PATH":{shlex.quote(stubs)}']
    lines += [f"export {n}={shlex.quote(value)}" for n, value in _variables(family, final).items()]
    copy.script(f"commands/{name}", lines, copy.program(launcher, f"programs/{name}"))
    for helper in _HELPERS[family]:
        paths = [p for p in survey.helpers if p.endswith(f"/{helper}") and files.isfile(p)]
        if paths:
            nearest = max(paths, key=lambda path: len(posixpath.commonpath([path, launcher])))
            copy.script(f"programs/{helper}", lines, copy.program(nearest, f"helpers/{helper}"))
    if family != mpi_survey.MPICH:
        copy.open_mpis_files()
    for soname, source in copy.libraries.items():
        copy.file(source, f"lib/{posixpath.basename(soname)}")
