"""What Torque and Slurm tell a hook."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from osvhpc.batch import hook_request
from osvhpc.core.errors import UsageError

PROLOGUES = ("prologue", "prologue.parallel", "slurm-prolog")
EPILOGUES = ("epilogue", "epilogue.parallel", "slurm-epilog")
PRECANCEL = "epilogue.precancel"


class Call(NamedTuple):
    system: str
    job: str
    user: str
    request: hook_request.HookRequest | None
    job_file: str | None = None
    """A file of Torque's that is there from the end of the prologue until the job leaves."""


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


def read(name: str, arguments: Sequence[str], env: Mapping[str, str]) -> Call:
    if not name.startswith("slurm-"):
        return _torque(name, arguments)
    if not {"SLURM_JOB_ID", "SLURM_JOB_USER"} <= env.keys():
        raise UsageError(f"{name} was not told of a job", "let slurmd call it")
    found = hook_request.find(env.get("SLURM_JOB_COMMENT", ""))
    return Call("slurm", job_id(env["SLURM_JOB_ID"]), env["SLURM_JOB_USER"], found)
