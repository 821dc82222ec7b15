"""Which batch system this host submits to."""

from __future__ import annotations

import os
import shutil

from osvhpc.batch import openpbs
from osvhpc.core import places
from osvhpc.core.errors import NotFoundError


def _is_real(path: str) -> bool:
    """Whether PATH is a PBS's own qsub, and not our shim or Slurm's imitation."""
    if not os.path.isfile(path) or places.is_shim(path):
        return False
    with open(path, "rb") as file:
        start = file.read(4096)
    return not (start.startswith(b"#!") and b"slurm" in start.lower())


def _family(qsub: str) -> str:
    """Each has a command that the other lacks. A site's wrapper has neither beside it."""
    folder = os.path.dirname(os.path.realpath(qsub))
    for neighbour, system in (("pbs_rstat", "openpbs"), ("qchkpt", "torque")):
        if os.path.exists(os.path.join(folder, neighbour)):
            return system
    return "openpbs" if os.path.exists(openpbs.config_file()) else "torque"


def find(setting: str) -> tuple[str, str]:
    """The system's name, and its command for submitting."""
    if setting != "slurm":
        for folder in os.get_exec_path():
            path = os.path.join(folder, "qsub")
            if os.access(path, os.X_OK) and (not os.access(path, os.R_OK) or _is_real(path)):
                return _family(path) if setting == "auto" else setting, path
    if setting in ("auto", "slurm") and (sbatch := shutil.which("sbatch")):
        return "slurm", sbatch
    wanted = {"torque": "Torque's qsub", "openpbs": "PBS's qsub", "slurm": "sbatch"}
    raise NotFoundError(
        f"{wanted.get(setting, 'qsub or sbatch')} was not found",
        "put it on PATH; without a batch system, use `osvhpc job run -- SCRIPT`",
    )
