"""The variable by which Intel MPI's launcher starts each rank through a rank proxy."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from osvhpc.job.protocol import rendezvous

VARIABLE = "I_MPI_GTOOL"
_OURS = f"/usr/bin/env -u{VARIABLE} "  # a rank's own mpirun must not start proxies in the guest
_RIVALS = {"-gtool", "-gtoolfile", "-gdb", "-gdba", "-tv", "-tva", "-aps", "-mps"}


def is_intels(launcher: str) -> bool:
    """For a real path. Its names are those of MPICH's launcher, which lacks this neighbour."""
    folder, name = os.path.split(launcher)
    has_its_name = name in ("mpirun", "mpiexec", "mpiexec.hydra")
    return has_its_name and os.path.exists(os.path.join(folder, "hydra_bstrap_proxy"))


def variables(job: str = "") -> dict[str, str]:
    """A JOB's id is in the command, where no option of the launcher's can hold it back."""
    found = rendezvous.fork_agent()
    words = [f"{rendezvous.JOB}={job}"] if job else []
    command = " ".join([*words, found[rendezvous.AGENTS[0]]])
    paths = {name: value for name, value in found.items() if name not in rendezvous.AGENTS}
    return {**paths, VARIABLE: f"{_OURS}{command}:all"}


def rival(arguments: Sequence[str], env: Mapping[str, str]) -> str | None:
    """The option or variable that names another tool. Ranks would then run on the host."""
    if not (env.get(VARIABLE) or _OURS).startswith(_OURS):
        return VARIABLE
    return next((word for word in arguments if word.replace("--", "-", 1) in _RIVALS), None)
