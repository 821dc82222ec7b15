"""A rank as it starts in a root: with the root's variables, program and MPI."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping

from osvhpc.composer.roots import mpi_survey
from osvhpc.composer.roots.root_file import USUAL_PATH, RootFile
from osvhpc.core import places, stubs
from osvhpc.core.errors import NotExecutableError, NotFoundError, UsageError
from osvhpc.core.filesystem import FileSystem
from osvhpc.core.ranks import RankRequest

LAUNCHERS = "launchers"
"""The cache's folder for copies of roots' launchers."""
HOSTS_MPI = (
    *(f"{part}_{place}" for part in ("OPAL", "PMIX", "PRTE") for place in ("PREFIX", "DESTDIR")),
    *("OPAL_LIBDIR", "PMIX_INSTALL_PREFIX", "I_MPI_ROOT", "FI_PROVIDER_PATH"),
)
"""Variables that lead to the files of the host's MPI."""
_HOSTS_OWN = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "LD_AUDIT", *HOSTS_MPI)
_OWN_LAUNCHER = "use `osvhpc mpirun` with no OSVHPC_MPIRUN, and a root that holds its own mpirun"
_OVERRIDE = re.compile(r"(?:APPTAINER|SINGULARITY)ENV_(.+)")


def _overrides(env: Mapping[str, str]) -> dict[str, str]:
    return {found[1]: value for n, value in env.items() if (found := _OVERRIDE.fullmatch(n))}


def environment(env: Mapping[str, str], root: RootFile) -> dict[str, str]:
    """As in Apptainer: the host's variables, then the root's, then APPTAINERENV_NAME. The home
    stays the user's."""
    copies = os.path.join(places.cache(), LAUNCHERS)
    kept = {n: value for n, value in env.items() if n not in _HOSTS_OWN and copies not in value}
    home = {"HOME": env["HOME"]} if "HOME" in env else {}
    return {**kept, "PATH": USUAL_PATH, **root.record.environment, **home, **_overrides(env)}


def find_program(name: str, path: str, cwd: str, files: FileSystem) -> str | None:
    """Its real path. PATH is the list of folders to search."""
    for folder in [""] if "/" in name else path.split(":"):
        if files.isfile(found := os.path.join(cwd, folder, name)) and files.access(found, os.X_OK):
            return files.realpath(found)
    return None


def _absent(name: str, cwd: str, files: FileSystem) -> tuple[str, str, int]:
    if "/" in name and files.exists(os.path.join(cwd, name)):
        return f"{name} is not an executable file", "name a program", NotExecutableError.status
    hint = "check the root's PATH; a program of the host's needs its folder in share="
    return f"{name}: no such program in the root", hint, NotFoundError.status


def _is_served(family: str, env: Mapping[str, str], *, has_pmix: bool) -> bool:
    """Whether a rank of this FAMILY will find its launcher. If not, it would think itself alone."""
    by_orte, by_pmix = "OMPI_MCA_orte_hnp_uri" in env, "PMIX_NAMESPACE" in env
    by_srun = not {"OMPI_COMM_WORLD_RANK", "MPI_LOCALNRANKS"} & env.keys()
    if family == mpi_survey.OPEN_MPI_4:
        return by_orte or (by_srun and by_pmix)
    if family == mpi_survey.OPEN_MPI_5:
        return by_pmix and not by_orte
    return "PMI_FD" in env or "PMI_PORT" in env or (by_srun and by_pmix and has_pmix)


def libraries_of(program: str, env: Mapping[str, str], cwd: str, files: FileSystem) -> list[str]:
    from osvhpc.composer.elf import closure, elf_file

    try:
        return [member.name for member in closure.resolve(program, env, cwd, files).members]
    except (elf_file.BadElfError, OSError):  # a script
        return []


def _require_one_job(rank: RankRequest, root: RootFile, files: FileSystem, cure: str) -> None:
    """A program without an MPI library may load one later, or start another that does."""
    libraries = libraries_of(rank.program, rank.env, rank.cwd, files) if rank.program else []
    families = mpi_survey.families_of(libraries) or mpi_survey.of(root).families
    has_pmix = any(name.startswith("libpmix") for name in libraries)
    if families and not any(_is_served(each, rank.env, has_pmix=has_pmix) for each in families):
        raise UsageError(
            f"the root's {' and '.join(families)} cannot join this launcher's job, so "
            f"{rank.argv[0]} would run as {rank.world_size} jobs of one rank",
            cure,
        )


def _after_scripts(rank: RankRequest, root: RootFile, files: FileSystem) -> RankRequest:
    """The root's own shell runs them, in the guest."""
    shell = next(filter(files.isfile, ("/bin/bash", "/bin/sh")), None)
    if not shell:
        raise UsageError(f"the root has no /bin/sh to run {root.record.scripts[0]}", "add one")
    lines = [f". {shlex.quote(path)}" for path in root.record.scripts]
    lines += [
        f'export {name}="${variable}"'
        for variable in rank.env
        if variable.isidentifier() and (found := _OVERRIDE.fullmatch(variable))
        if (name := found[1]).isidentifier()
    ]
    # In a function, the scripts see no arguments, and cannot change the program's.
    script = "\n".join(["set_up() {", *lines, "}", 'set_up; exec "$@"'])
    argv = [shell, "-c", script, "osvhpc", *rank.argv]
    return rank._replace(program=files.realpath(shell), not_found=None, argv=argv)


def adapt(
    ranks: tuple[RankRequest, ...], root: RootFile, files: FileSystem, cure: str = _OWN_LAUNCHER
) -> tuple[RankRequest, ...]:
    """CURE is the advice for a launcher that the root's MPI cannot join."""
    result, checked = [], set()
    for rank in ranks:
        argv, env = [stubs.meaning(word) for word in rank.argv], environment(rank.env, root)
        path = env["PATH"] + (":." if rank.launched else "")
        program = find_program(argv[0], path, rank.cwd, files) or ""
        not_found = None if program else _absent(argv[0], rank.cwd, files)
        rank = rank._replace(program=program, not_found=not_found, argv=argv, env=env)
        if rank.world_size > 1 and program not in checked and (program or root.record.scripts):
            _require_one_job(rank, root, files, cure)
            checked.add(program)
        result.append(_after_scripts(rank, root, files) if root.record.scripts else rank)
    return tuple(result)
