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


class Resubmission(NamedTuple):
    """How a PBS job submits itself again."""

    command: list[str]
    folder: str
    files: dict[str, str]
    """The output files that it names, by option."""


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
    chunks: tuple[tuple[int, int, str], ...] = ()
    """Under Torque, with mixed shapes: each chunk's nodes, their slots, and its host if any."""
    resubmission: Resubmission | None = None
    continues: str = ""
    """For a job that another has submitted as its sequel: the first of them."""


def _data(task: Task) -> str:
    lines = None if task.script is None else task.script.splitlines(keepends=True)
    data = json.dumps({"format": FORMAT, **task._asdict(), "script": lines}, indent=1)
    return "\n".join(["", _START, *(_DATA + line for line in data.splitlines()), ""])


def render(task: Task, head: Sequence[str]) -> str:
    start = shlex.join(installation.call("osvhpc.cli.vsub_start", "main"))
    return "\n".join(["#!/bin/sh", *head, f'exec {start} "$0" "$@"']) + _data(task)


def with_task(text: str, task: Task) -> str:
    """The wrapper TEXT, with TASK in place of its own."""
    return text.rpartition(f"\n{_START}\n")[0] + _data(task)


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
