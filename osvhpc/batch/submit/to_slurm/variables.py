"""The variables that a script for PBS expects, and that Slurm does not set."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from osvhpc.batch.submit import chunks, qsub
from osvhpc.batch.submit.qsub import Option

OF_SUBMITTER = ("HOME", "LOGNAME", "PATH", "SHELL")
"""Each is also there with `PBS_O_` before it."""


def _listed(options: Sequence[Option], env: Mapping[str, str]) -> dict[str, str]:
    found = {}
    for text in (each.value for each in options if each.name == "v"):
        for match in re.finditer(r"""([^,=\s]+)(=(?:'([^']*)'|"([^"]*)"|([^,]*)))?""", text):
            value = "".join(match.groups("")[2:]) if match[2] else env.get(match[1])
            if value is not None:
                found[match[1]] = value
    return found


def at_submission(options: Sequence[Option], env: Mapping[str, str]) -> dict[str, str]:
    """They go in the task, as sbatch's --export cannot carry a comma."""
    found = {}
    if folder := qsub.last(options, "w") or qsub.last(options, "d"):
        found["PBS_O_WORKDIR"] = os.path.abspath(folder)
    if (given := chunks.source(options)) and given.name == "select":
        first = chunks.read(options)[0]
        if threads := first.threads or first.cpus:
            found |= dict.fromkeys(("NCPUS", "OMP_NUM_THREADS"), str(threads))
    return found | _listed(options, env)


def of_crowded(chunk: chunks.Chunk, suffix: str) -> dict[str, str]:
    """What Slurm would set if it knew all the chunk's ranks. mpirun, srun and we read these."""
    found = {
        "SLURM_NTASKS": chunk.count * chunk.ranks,
        "SLURM_NPROCS": chunk.count * chunk.ranks,
        "SLURM_TASKS_PER_NODE": f"{chunk.ranks}(x{chunk.count})",
        "SLURM_NTASKS_PER_NODE": chunk.ranks,
        "SLURM_OVERCOMMIT": 1,
    }
    return {name + suffix: str(value) for name, value in found.items()}


def in_job(env: Mapping[str, str], slots: Sequence[int]) -> dict[str, str]:
    """For a Slurm job with SLOTS on each node."""
    renamed = {
        "PBS_JOBID": "SLURM_JOB_ID",
        "PBS_JOBNAME": "SLURM_JOB_NAME",
        "PBS_ARRAYID": "SLURM_ARRAY_TASK_ID",
        "PBS_ARRAY_INDEX": "SLURM_ARRAY_TASK_ID",
        "PBS_ARRAY_ID": "SLURM_ARRAY_JOB_ID",
        "PBS_QUEUE": "SLURM_JOB_PARTITION",
        "PBS_O_QUEUE": "SLURM_JOB_PARTITION",
        "PBS_O_WORKDIR": "SLURM_SUBMIT_DIR",
        "PBS_O_HOST": "SLURM_SUBMIT_HOST",
        **{f"PBS_O_{name}": name for name in OF_SUBMITTER},
    }
    counts = {
        "PBS_NUM_NODES": len(slots),
        "PBS_NUM_PPN": slots[0],
        "PBS_NP": sum(slots),
        "PBS_NCPUS": sum(slots),
    }
    found = {name: env[theirs] for name, theirs in renamed.items() if theirs in env}
    return found | {name: str(count) for name, count in counts.items()}
