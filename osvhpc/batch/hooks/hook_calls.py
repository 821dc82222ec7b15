"""What Torque, OpenPBS and Slurm tell a hook."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from osvhpc.batch import hook_request, openpbs
from osvhpc.core.errors import UsageError

PROLOGUES = ("prologue", "prologue.parallel", "openpbs-begin", "slurm-prolog")
EPILOGUES = ("epilogue", "epilogue.parallel", "openpbs-end", "slurm-epilog")
PRECANCEL = "epilogue.precancel"


class Call(NamedTuple):
    system: str
    job: str
    user: str
    request: hook_request.HookRequest | None
    job_file: str | None = None
    """A file of Torque's that is there from the end of the prologue until the job leaves."""
    slots: Mapping[str, int] | None = None
    cpus: Mapping[str, int] | None = None
    """With SLOTS, the job's share of each host, where the batch system tells the hook."""


def job_id(text: str) -> str:
    """Checked strictly, since root makes a folder of this name."""
    if not re.fullmatch(r"[0-9]{1,15}(\[[0-9]{1,15}\])?(\.[\w.-]{1,200})?", text, re.ASCII):
        raise UsageError(f"{text!r} is not a job's id", "give it as the batch system prints it")
    return text


def _torque(name: str, arguments: Sequence[str]) -> Call:
    # Resources are a prologue's fifth argument and an epilogue's sixth. The script comes last.
    if len(arguments) < 5:
        raise UsageError(f"{name} got too few arguments", 'pass on all of Torque\'s, as "$@"')
    script = arguments[-1]
    return Call(
        system="torque",
        job=job_id(arguments[0]),
        user=arguments[1],
        request=hook_request.find(",".join(arguments[4:6])),
        job_file=script.removesuffix(".SC") + ".JB" if script.endswith(".SC") else None,
    )


def _openpbs(name: str, arguments: Sequence[str]) -> Call:
    if len(arguments) != 5:
        raise UsageError(f"{name} got other arguments", "use `osvhpc hook install openpbs`")
    job, user, word, exec_host, select = arguments
    slots, cpus = openpbs.slots_by_host(exec_host, select), openpbs.cpus_by_host(exec_host)
    return Call("openpbs", job_id(job), user, hook_request.find(word), slots=slots, cpus=cpus)


def read(name: str, arguments: Sequence[str], env: Mapping[str, str]) -> Call:
    if name.startswith("openpbs-"):
        return _openpbs(name, arguments)
    if not name.startswith("slurm-"):
        return _torque(name, arguments)
    if not {"SLURM_JOB_ID", "SLURM_JOB_USER"} <= env.keys():
        raise UsageError(f"{name} was not told of a job", "let slurmd call it")
    found = hook_request.find(env.get("SLURM_JOB_COMMENT", ""))
    # Each component of a heterogeneous job has an id, and our job goes by the first's.
    job = env.get("SLURM_HET_JOB_ID") or env["SLURM_JOB_ID"]
    return Call("slurm", job_id(job), env["SLURM_JOB_USER"], found)
