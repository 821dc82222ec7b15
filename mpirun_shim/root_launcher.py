"""With `root=`, the launcher is the root's own, since only that is sure to suit the root's MPI."""

from __future__ import annotations

import os
import shlex
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from mpirun_shim import kinds, launch
from osvhpc.composer.roots import mpi_survey
from osvhpc.composer.roots.mounted import Mounted
from osvhpc.composer.roots.root_file import RootFile
from osvhpc.core import cache, places, stubs
from osvhpc.core.config.options import Settings
from osvhpc.core.files import PARTIAL
from osvhpc.core.filesystem import FileSystem
from osvhpc.guests import root_ranks, view

_FORMAT = 2
_KEPT_SECONDS = 30 * 86400
_SIZES = "sizes"
_DAEMONS = {"OMPI_MCA_orte_launch_agent": "orted", "PRTE_MCA_prte_launch_agent": "prted"}


class _Programs:
    """Finds what mpirun's arguments name, as its ranks will."""

    def __init__(self, root: RootFile, chosen: Settings) -> None:
        self.root, self.cwd = root, os.getcwd()
        self.files: FileSystem = view.of(root, chosen, [(self.cwd, os.environ)]).files
        self.env = root_ranks.environment(os.environ, root)

    def find(self, word: str) -> str | None:
        return root_ranks.find_program(word, self.env["PATH"], self.cwd, self.files)

    def families(self, arguments: list[str]) -> list[str]:
        """Of the first program that has an MPI library."""
        for program in filter(None, map(self.find, arguments)):
            libraries = root_ranks.libraries_of(program, self.env, self.cwd, self.files)
            if found := mpi_survey.families_of(libraries):
                return found
        return []


def _admit(programs: _Programs, arguments: list[str]) -> list[str]:
    """mpirun starts only what it finds on the host, so each word that could be a command of the
    root's gets a stub. The agent takes the stubs' paths out again. This adds to PATH."""
    root, result = programs.root, []
    elsewhere = mpi_survey.of(root).commands if root.record.scripts else []
    for word in arguments:
        if word.startswith("/") and programs.find(word) and not os.access(word, os.X_OK):
            word = stubs.make(word)
        elif "/" not in word and (word in elsewhere or programs.find(word)):
            stubs.make(word, root.record.digest)
        result.append(word)
    os.environ["PATH"] = os.pathsep.join((*os.get_exec_path(), stubs.folder(root.record.digest)))
    return result


def _choose(programs: _Programs, name: str, arguments: list[str]) -> str | None:
    """Of several, the one that suits the program, and then the nearest to the one on PATH."""
    launchers = mpi_survey.of(programs.root).launchers
    wanted = programs.families(arguments) if len({*launchers.values()}) > 1 else []
    on_path = programs.find(name) or programs.find("mpiexec") or "/"
    return max(
        launchers,
        key=lambda path: (launchers[path] in wanted, len(os.path.commonpath([path, on_path]))),
        default=None,
    )


def _sizes(folder: Path) -> str:
    paths = sorted(os.path.join(top, n) for top, _, names in os.walk(folder) for n in names)
    return " ".join(str(os.path.getsize(p)) for p in paths if not p.endswith(f"/{_SIZES}"))


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _SIZES).read_text() == _sizes(folder)
    except OSError:
        return False


def _copy(root: RootFile, launcher: str) -> Path:
    """Its folder in the cache. The scripts in it hold that path."""
    folder = cache.entry(
        root_ranks.LAUNCHERS, (_FORMAT, root.record.digest, launcher, places.cache())
    )
    if _is_whole(folder):
        if os.access(folder, os.W_OK):
            os.utime(folder)
        return folder
    from osvhpc.composer.roots import launcher_copy

    (partial := folder.with_name(PARTIAL + os.urandom(8).hex())).mkdir(parents=True)
    try:
        commands, unset = stubs.folder(root.record.digest), [*root_ranks.HOSTS_MPI]
        launcher_copy.write(Mounted(root), launcher, partial, folder, commands, unset)
        (partial / _SIZES).write_text(_sizes(partial))
        if not _is_whole(folder):  # or another job has made it meanwhile
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
    except OSError:
        if not _is_whole(folder):
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for other in folder.parent.iterdir():
        if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
            shutil.rmtree(other, ignore_errors=True)
    return folder


def _find(programs: _Programs, name: str, arguments: list[str]) -> tuple[str, str] | None:
    """The path of the root's launcher on the host, and its kind. It sets the variables by which
    that finds its daemon on other nodes."""
    if not (launcher := _choose(programs, name, arguments)):
        return None
    folder = _copy(programs.root, launcher)
    for variable, daemon in _DAEMONS.items():
        before = os.environ.get(variable, daemon).rpartition(" ")[0]
        os.environ[variable] = f"{before} {shlex.quote(f'{folder}/programs/{daemon}')}".lstrip()
    kind = mpi_survey.of(programs.root).launchers[launcher]
    if kind == mpi_survey.MPICH:
        is_intels = (folder / "programs/hydra_bstrap_proxy").exists()
        kind = kinds.INTEL if is_intels else kinds.HYDRA
    return f"{folder}/commands/{os.path.basename(launcher)}", kind


def prepare(
    chosen: Settings, name: str, arguments: list[str], notify: Callable[[str], None]
) -> tuple[str, str, list[str]]:
    """The launcher's path and kind, and its arguments. It is the host's if a setting names one, if
    the root has none, or in a sandbox, whose code must not run on the host."""
    root = view.root_of(chosen, notify)
    assert root
    programs = _Programs(root, chosen)
    if chosen.mpirun or chosen.vm.sandbox or not (found := _find(programs, name, arguments)):
        real = launch.find_real(name, chosen.mpirun)
        found = real, kinds.identify(real)
    return *found, _admit(programs, arguments)
