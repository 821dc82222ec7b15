"""Which MPI libraries and launchers a root has. It is searched once, and the answer is cached."""

from __future__ import annotations

import json
import posixpath
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from osvhpc.composer.roots.root_file import RootFile
from osvhpc.core import cache

OPEN_MPI_4, OPEN_MPI_5, MPICH = "Open MPI 4", "Open MPI 5", "MPICH"
"""Intel MPI and MVAPICH are built on MPICH, and count as that."""
_FORMAT, _KEPT = 1, 4 << 20
_LAUNCHERS = {"orterun": OPEN_MPI_4, "mpiexec.hydra": MPICH}
_LAUNCHERS |= dict.fromkeys(("mpirun", "mpirun.openmpi"), OPEN_MPI_5)  # if prterun is there
_HELPERS = ("orted", "prterun", "prted", "hydra_pmi_proxy", "hydra_bstrap_proxy")


class Survey(NamedTuple):
    families: list[str]
    launchers: dict[str, str]
    """Each one's real path, and its family."""
    helpers: list[str]
    """The paths of the programs that launchers start."""
    commands: list[str]
    """The names in all its bin folders, if only a script can tell which are on PATH."""


def families_of(library_names: Iterable[str]) -> list[str]:
    """Of a program's libraries, or of a root's."""
    stems = {name.partition(".so")[0]: name for name in library_names if ".so" in name}
    found = [OPEN_MPI_4] if "libopen-rte" in stems else []
    found = found or ([OPEN_MPI_5] if "libopen-pal" in stems else [])
    is_mpich = "libmpich" in stems or stems.get("libmpi", "").startswith("libmpi.so.12")
    return found + [MPICH] * is_mpich


def _search(root: RootFile) -> Survey:
    libraries: dict[str, list[str]] = {}
    launchers: dict[str, str] = {}
    helpers, commands = [], set()
    for path, entry in root.walk():
        folder, name = posixpath.split(path)
        if name.startswith(("libmpi", "libopen-")):
            libraries.setdefault(folder, []).append(name)
        elif name in _HELPERS:
            helpers.append(path)
        elif name in _LAUNCHERS and stat.S_ISREG(entry.mode):
            launchers |= {path: _LAUNCHERS[name]} if root.open(entry).read(4) == b"\x7fELF" else {}
        if root.record.scripts and folder.endswith("bin"):
            commands.add(name)
    if not any(path.endswith("/prterun") for path in helpers):
        launchers = {path: family for path, family in launchers.items() if family != OPEN_MPI_5}
    families = {family for names in libraries.values() for family in families_of(names)}
    return Survey(sorted(families), launchers, helpers, sorted(commands))


def of(root: RootFile) -> Survey:
    def make(path: Path) -> None:
        path.write_text(json.dumps(_search(root)))

    known = cache.cached("mpi-surveys", (_FORMAT, root.record.digest, root.count), make, _KEPT)
    return Survey(*json.loads(known.read_bytes()))
