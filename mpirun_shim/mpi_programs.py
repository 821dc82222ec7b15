"""Whether a command starts an MPI program. srun starts anything, and only those go into guests."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence

from osvhpc.composer.elf import closure
from osvhpc.core.errors import OsvhpcError

_LIBRARY = re.compile(r"lib(mpi|mpich|mpi_\w+|mpitrampoline)\.so")
_PYTHON = re.compile(r"python[0-9.]*")
_IMPORT = re.compile(rb"^[ \t]*(from|import)[ \t]+(mpi4py|petsc4py)\b", re.M)
_MOST_OF_A_SCRIPT = 1 << 20
_PREFIXES = ("chrt", "env", "ionice", "nice", "numactl", "stdbuf", "taskset", "time", "timeout")
"""These set something up and then start the rest of their line, so they may stay on the host."""


def _find(word: str, cwd: str) -> str | None:
    """As Slurm finds a task's program: along PATH, and then in the working folder."""
    found = shutil.which(word) if "/" not in word else None
    found = found or shutil.which(os.path.join(cwd, word))
    return found and os.path.realpath(found)


def _start_of(path: str) -> bytes:
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(_MOST_OF_A_SCRIPT)
    except OSError:
        pass
    return b""


def _is_linked(program: str, cwd: str) -> bool:
    try:
        found = closure.resolve(program, os.environ, cwd)
    except (OsvhpcError, OSError):
        return False
    names = [member.name for member in found.members] + [name for name, _ in found.missing]
    return any(map(_LIBRARY.match, names))


def _is_mpi(command: Sequence[str], cwd: str) -> bool:
    if not (program := _find(command[0], cwd)):
        return False
    if _PYTHON.fullmatch(os.path.basename(program)):
        script = next((word for word in command[1:] if word.endswith(".py")), "")
        by_module = any(re.fullmatch(r"(-m)?mpi4py(\.\w+)*", word) for word in command[1:])
        return by_module or bool(_IMPORT.search(_start_of(os.path.join(cwd, script))))
    if (text := _start_of(program)).startswith(b"#!"):
        return b"python" in text.partition(b"\n")[0] and bool(_IMPORT.search(text))
    return _is_linked(program, cwd)


def place(command: Sequence[str], cwd: str) -> int | None:
    """Where in COMMAND the MPI program's name stands, if it starts one."""
    is_prefixed = bool(command) and os.path.basename(command[0]) in _PREFIXES
    for index, word in enumerate(command if is_prefixed else command[:1]):
        if os.path.basename(word) not in _PREFIXES and _find(word, cwd):
            return index if _is_mpi(command[index:], cwd) else None
    return None


def is_wrapper(command: Sequence[str], cwd: str) -> bool:
    """Whether COMMAND is a script that is handed an MPI program, and so may well start it."""
    program = _find(command[0], cwd) if command else None
    if not program or not _start_of(program).startswith(b"#!"):
        return False
    return any(_is_mpi(command[index:], cwd) for index in range(1, len(command)))
