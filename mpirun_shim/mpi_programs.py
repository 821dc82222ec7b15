"""Whether a command starts an MPI program. srun starts anything, and only those go into guests."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Mapping, Sequence

from osvhpc.composer.elf import closure
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.filesystem import HOST, FileSystem
from osvhpc.guests import root_ranks
from osvhpc.job.protocol import rendezvous

_LIBRARY = re.compile(r"lib(mpi|mpich|mpi_\w+|mpitrampoline)\.so")
_PYTHON = re.compile(r"python[0-9.]*")
_IMPORT = re.compile(rb"^[ \t]*(from|import)[ \t]+(mpi4py|petsc4py)\b", re.M)
_MOST_OF_A_SCRIPT = 1 << 20
_PREFIXES = ("chrt", "env", "ionice", "nice", "numactl", "stdbuf", "taskset", "time", "timeout")
"""These set something up and then start the rest of their line, so they may stay on the host."""


class Programs:
    """The programs of a job's ranks: the host's, or those of its root."""

    def __init__(self, cwd: str, env: Mapping[str, str], files: FileSystem = HOST) -> None:
        self.cwd, self.env, self.files = cwd, env, files

    def _find(self, word: str) -> str | None:
        """As Slurm finds a task's program: along PATH, and then in the working folder."""
        path = self.env.get("PATH", os.defpath) + ":."
        return root_ranks.find_program(word, path, self.cwd, self.files)

    def _start_of(self, path: str) -> bytes:
        with contextlib.suppress(OSError):
            if stat.S_ISREG(self.files.stat(path).st_mode):
                with self.files.open(path) as file:
                    return file.read(_MOST_OF_A_SCRIPT)
        return b""

    def _is_linked(self, program: str) -> bool:
        try:
            found = closure.resolve(program, self.env, self.cwd, self.files)
        except (OsvhpcError, OSError):
            return False
        names = [member.name for member in found.members] + [name for name, _ in found.missing]
        return any(map(_LIBRARY.match, names))

    def _is_mpi(self, command: Sequence[str]) -> bool:
        if not (program := self._find(command[0])):
            return False
        if _PYTHON.fullmatch(os.path.basename(program)):
            script = next((word for word in command[1:] if word.endswith(".py")), "")
            by_module = any(re.fullmatch(r"(-m)?mpi4py(\.\w+)*", word) for word in command[1:])
            return by_module or bool(_IMPORT.search(self._start_of(os.path.join(self.cwd, script))))
        if (text := self._start_of(program)).startswith(b"#!"):
            return b"python" in text.partition(b"\n")[0] and bool(_IMPORT.search(text))
        return self._is_linked(program)

    def place(self, command: Sequence[str]) -> int | None:
        """Where in COMMAND the MPI program's name stands, if it starts one."""
        is_prefixed = bool(command) and os.path.basename(command[0]) in _PREFIXES
        for index, word in enumerate(command if is_prefixed else command[:1]):
            if os.path.basename(word) not in _PREFIXES and self._find(word):
                return index if self._is_mpi(command[index:]) else None
        return None

    def is_wrapper(self, command: Sequence[str]) -> bool:
        """Whether COMMAND is a script that is handed an MPI program, and so may well start it."""
        program = self._find(command[0]) if command else None
        if not program or not self._start_of(program).startswith(b"#!"):
            return False
        return any(self._is_mpi(command[index:]) for index in range(1, len(command)))


class _Sandboxed(Programs):
    """Every command counts. Or a program could leave the sandbox by not being linked to MPI."""

    def place(self, command: Sequence[str]) -> int | None:
        return 0


def of_job(cwd: str) -> Programs:
    """For the job that this process is part of, and ranks that start in CWD."""
    if rendezvous.JOB_HAS_ROOT not in os.environ:
        return Programs(cwd, os.environ)
    from osvhpc.core.config import settings
    from osvhpc.guests import view
    from osvhpc.job.state.ledger import Ledger

    job = Ledger.of(os.environ[rendezvous.JOB]).job()
    chosen = settings.load(job.guest, job.vm or [], job.cwd, env=job.env or {})
    if chosen.vm.sandbox:
        return _Sandboxed(cwd, os.environ)
    root = view.root_of(chosen, lambda _: None)
    assert root
    files = view.of(root, chosen, [(cwd, os.environ)]).files
    return Programs(cwd, root_ranks.environment(os.environ, root), files)
