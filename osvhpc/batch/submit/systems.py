"""Which batch system this host submits to."""

from __future__ import annotations

import os
import shutil

from osvhpc.core import places
from osvhpc.core.errors import NotFoundError


def _is_torques(path: str) -> bool:
    """Whether PATH is Torque's own qsub, and not our shim or Slurm's imitation."""
    if not os.path.isfile(path) or places.is_shim(path):
        return False
    with open(path, "rb") as file:
        start = file.read(4096)
    return not (start.startswith(b"#!") and b"slurm" in start.lower())


def find(setting: str) -> tuple[str, str]:
    """The system's name, and its command for submitting."""
    if setting != "slurm":
        for folder in os.get_exec_path():
            path = os.path.join(folder, "qsub")
            if os.access(path, os.X_OK) and (not os.access(path, os.R_OK) or _is_torques(path)):
                return "torque", path
    if setting != "torque" and (sbatch := shutil.which("sbatch")):
        return "slurm", sbatch
    wanted = {"torque": "Torque's qsub", "slurm": "sbatch"}.get(setting, "qsub or sbatch")
    raise NotFoundError(
        f"{wanted} was not found",
        "put it on PATH; without a batch system, use `osvhpc job run -- SCRIPT`",
    )
