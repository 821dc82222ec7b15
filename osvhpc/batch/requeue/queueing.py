"""How long an allocation lasts, and how its job gets another.

Slurm lets a job's owner requeue it. PBS lets only operators, so there the job submits itself anew.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from osvhpc.batch import openpbs
from osvhpc.batch.allocation import Allocation
from osvhpc.batch.requeue import statements
from osvhpc.batch.submit import qsub, script, wrapper
from osvhpc.batch.submit.submission import Request, Submission
from osvhpc.core import tools
from osvhpc.core.errors import OsvhpcError, UsageError


def vet(request: Request, system: str) -> None:
    if request.has("I"):
        raise UsageError("an interactive job cannot be requeued", "leave out requeue=true")
    if system != "slurm" and (request.has("t") or request.has("J")):
        raise UsageError(
            "under PBS, one member of an array cannot be submitted again",
            "submit each as a job of its own, or leave out requeue=true",
        )
    refusing = (
        qsub.find(request.head.slurms, "no-requeue") or "--no-requeue" in request.words.passed
    )
    if system == "slurm" and (refusing or qsub.last(request.options, "r") == "n"):
        raise UsageError("requeue=true contradicts -r n or --no-requeue", "leave one of them out")
    shell = (qsub.last(request.options, "S") or "sh").partition(",")[0].partition("@")[0]
    statements.bash_for(script.interpreter(request.text, shell))


def prepare(plan: Submission, request: Request, system: str) -> Submission:
    """PLAN, with what its job needs to come back."""
    if system == "slurm":  # each component takes its own options
        ours = ["--requeue", "--open-mode=append"]
        words = [each for word in plan.command for each in [*ours * (word == ":"), word]]
        return plan._replace(command=[*words, *ours])
    files = {f"-{each}": path for each in "oe" if (path := qsub.last(request.options, each))}
    again = wrapper.Resubmission(
        plan.command,
        os.getcwd(),
        {flag: path for flag, path in files.items() if not os.path.isdir(path.split(":")[-1])},
    )
    task = wrapper.read(plan.wrapper)._replace(resubmission=again)
    return plan._replace(wrapper=wrapper.with_task(plan.wrapper, task))


def _seconds(text: str) -> int | None:
    """From [DAYS-][[HOURS:]MINUTES:]SECONDS."""
    if not (match := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", text.strip())):
        return None
    parts = reversed(match[2].split(":"))
    return int(match[1] or 0) * 86400 + sum(int(n) * 60**power for power, n in enumerate(parts))


def slurm_id(given: Allocation, env: Mapping[str, str]) -> str:
    """One member of an array has the array's own number, which Slurm's commands take for all."""
    array, member = env.get("SLURM_ARRAY_JOB_ID"), env.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{member}" if array == given.id and member else given.id


def seconds_left(given: Allocation, env: Mapping[str, str]) -> int | None:
    """For a job that has just begun. None if it has no limit."""
    if given.system == "slurm":
        question = ["squeue", "-h", "-j", slurm_id(given, env), "-o", "%L"]
        text = os.fsdecode(tools.run(question, "slurm-client"))
        return _seconds(text.partition("\n")[0])
    if given.system == "torque":
        return _seconds(env.get("PBS_WALLTIME", ""))
    text = os.fsdecode(tools.run([openpbs.find("qstat"), "-f", given.id], "openpbs"))
    match = re.search(r"^ *Resource_List.walltime = (\S+)", text, re.M)
    return _seconds(match[1]) if match else None


def requeue(given: Allocation) -> None:
    """Slurm then ends this allocation's processes, the caller too."""
    tools.run(["scontrol", "requeue", slurm_id(given, os.environ)], "slurm-client")


def resubmit(given: Allocation, path: Path, again: wrapper.Resubmission, number: int) -> str:
    """The id of the new job, which is the NUMBERth. PBS would overwrite a named output file."""
    files = [word for flag, name in again.files.items() for word in (flag, f"{name}.{number}")]
    command = [*again.command, *files]
    done = subprocess.run(
        [*command, "-W", f"depend=afterany:{given.id}", str(path)],
        cwd=again.folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        raise OsvhpcError(
            f"the job cannot submit its sequel from this node: {done.stderr.strip()}",
            f"on a login node: cd {shlex.quote(again.folder)}; {shlex.join([*command, str(path)])}",
        )
    return done.stdout.strip()
