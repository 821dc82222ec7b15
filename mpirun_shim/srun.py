"""Stands for srun in a job with guests. It puts the rank proxy before each MPI program, and leaves
every other command on the hosts."""

from __future__ import annotations

import functools
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from mpirun_shim import launch, mpi_programs, srun_options, supervisor
from mpirun_shim.srun_options import Part
from osvhpc.core import places
from osvhpc.core.errors import UsageError
from osvhpc.job.protocol import rendezvous
from osvhpc.job.proxy import rank_proxy

_TASKS_AND_COMMAND = re.compile(r"(?<!\\\n)^([ \t]*[0-9*][0-9,*-]*[ \t]+)(\S.*)", re.M)


def _proxy() -> list[str]:
    """It carries what finds the job's agent, which --export may hold back."""
    names = [name for name in (rendezvous.JOB, "OSVHPC_RUN_DIR") if name in os.environ]
    settings = [f"{name}={os.environ[name]}" for name in names]
    return ["/usr/bin/env", *settings, sys.executable, "-I", "-S", rendezvous.ENTRY, "rank"]


def _multi_prog(command: list[str], programs: mpi_programs.Programs) -> list[str] | None:
    """A copy of its file. A node's tasks enter the guests together, so one MPI program takes all
    the others along."""
    try:
        text = os.fsdecode(Path(command[0]).read_bytes())
    except OSError:
        return None  # srun says so
    lines = [match[2].split() for match in _TASKS_AND_COMMAND.finditer(text)]
    if all(programs.place([word.strip("'") for word in line]) is None for line in lines):
        return None
    proxy = shlex.join(_proxy())
    text = _TASKS_AND_COMMAND.sub(lambda match: f"{match[1]}{proxy} {match[2]}", text)
    copy = Path(places.jobs(), os.environ[rendezvous.JOB], f"multi-prog-{os.urandom(4).hex()}")
    copy.write_bytes(os.fsencode(text))
    return [str(copy), *command[1:]]


def _in_guests(part: Part, notify: Callable[[str], None]) -> list[str] | None:
    """The command that PART gets in place of its own, if it starts an MPI program."""
    command, options = part.command, part.options
    if not command or os.path.basename(command[0]) == "osvhpc":
        return None
    programs = mpi_programs.of_job(os.path.abspath(options.get("chdir") or options.get("D") or "."))
    if "multi-prog" in options:
        return _multi_prog(command, programs)
    if (index := programs.place(command)) is not None:
        if "bcast" in options:
            raise UsageError(
                f"srun --bcast would copy osvhpc's rank proxy, and not {command[index]}",
                "copy the program with sbcast, and give srun the copy's path",
            )
        return [*command[:index], *_proxy(), *command[index:]]
    if options.get("mpi", "none") != "none" or programs.is_wrapper(command):
        notify(
            f"{command[0]} is not linked to MPI, so srun starts it on the hosts; "
            "for the guests, write `osvhpc exec` before it"
        )
    return None


def place(
    arguments: Sequence[str], help_text: Callable[[], str], notify: Callable[[str], None]
) -> list[str]:
    """srun's ARGUMENTS, with the rank proxy where it belongs."""
    result: list[str] = []
    for number, part in enumerate(srun_options.parts(arguments, help_text)):
        result += [":"] if number else []
        if command := _in_guests(part, notify):
            # Accounting names a step after its command. The user's own name comes later, and wins.
            result += [f"--job-name={os.path.basename(part.command[0])}", *part.words, *command]
        else:
            result += [*part.words, *part.command]
    return result


def run(arguments: list[str]) -> NoReturn:
    real = launch.find_real("srun", None)

    @functools.cache
    def help_text() -> str:
        return subprocess.run(
            [real, "--help"], stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        ).stdout

    def notify(text: str) -> None:
        print(f"osvhpc: {text}", file=sys.stderr, flush=True)

    if rendezvous.JOB in os.environ:
        arguments = place(arguments, help_text, notify)
    # A task may run mpirun, which must find the job's variables.
    env = dict(os.environ)
    if "LC_CTYPE" not in rank_proxy.given_environment():
        env.pop("LC_CTYPE", None)  # Python has added it
    supervisor.become(real, [real, *arguments], env)
