"""The script that the batch system gets: the user's directives, one command, and the task as data.

The user's script travels inside it, so a job runs the script as it was when it was submitted.
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from osvhpc.batch import installation
from osvhpc.core import records
from osvhpc.core.errors import OsvhpcError

FORMAT = 1
_DATA = "#| "
_START = "# The job, as data:"


class Task(NamedTuple):
    name: str
    script: str | None
    """None asks for a shell."""
    arguments: list[str]
    shell: str | None
    flags: list[str] | None
    """`--guest` and `--vm`. None asks for no guests."""
    env: dict[str, str]
    folder: str | None
    """Where it starts, if that is not where the batch system starts it."""
    umask: int | None = None
    deliveries: tuple[tuple[int, str], ...] = ()
    """Under Slurm: where the file of descriptor 1 or 2 goes at the end, in sbatch's patterns."""


def render(task: Task, head: Sequence[str]) -> str:
    lines = None if task.script is None else task.script.splitlines(keepends=True)
    data = json.dumps({"format": FORMAT, **task._asdict(), "script": lines}, indent=1)
    start = shlex.join(installation.call("osvhpc.cli.vsub_start", "main"))
    parts = ["#!/bin/sh", *head, f'exec {start} "$0" "$@"', _START]
    return "\n".join([*parts, *(_DATA + line for line in data.splitlines()), ""])


def read(text: str) -> Task:
    lines = text.rpartition(f"\n{_START}\n")[2].splitlines()
    data = "".join(line[len(_DATA) :] for line in lines if line.startswith(_DATA))
    try:
        fields = records.versioned(data, "this job's script", FORMAT)
        if fields.get("script") is not None:
            fields["script"] = "".join(records.convert(fields["script"], list[str]))
        return records.named_tuple(fields, Task)
    except (ValueError, records.NewerError) as error:
        raise OsvhpcError(
            f"this job's script is damaged, or from another osvhpc ({error})", "submit it again"
        ) from None
