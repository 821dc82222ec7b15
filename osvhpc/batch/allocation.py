"""The nodes that a job was given, and how a command is started on all of them at once."""

from __future__ import annotations

import os
import re
import shlex
import socket
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from osvhpc.core import tools
from osvhpc.core.config.values import slurm_counts
from osvhpc.core.errors import OsvhpcError, UsageError

_HOST = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


class Host(NamedTuple):
    name: str
    slots: int


class Allocation(NamedTuple):
    system: str
    """Which is "torque", "slurm" or "local"."""
    id: str
    """The batch system's own; empty without one."""
    hosts: tuple[Host, ...]


def _expand(item: str) -> Iterator[str]:
    if not (match := re.search(r"\[([^\[\]]*)\]", item)):
        yield item
        return
    for span in match[1].split(","):
        first, _, last = span.partition("-")
        for number in range(int(first), int(last or first) + 1):
            for rest in _expand(item[match.end() :]):
                yield f"{item[: match.start()]}{number:0{len(first)}}{rest}"


def slurm_hosts(text: str) -> list[str]:
    """From a list such as n[01-03,7],gpu1."""
    items = re.findall(r"(?:[^,\[]|\[[^\[\]]*\])+", text)
    return [name for item in items for name in _expand(item)]


def hosts(text: str) -> tuple[Host, ...]:
    """From HOST:SLOTS,HOST:SLOTS. A host counts once for each time it stands alone."""
    slots: Counter[str] = Counter()
    for item in text.split(","):
        name, _, count = item.strip().partition(":")
        if not _HOST.fullmatch(name) or not re.fullmatch(r"([1-9][0-9]{0,5})?", count):
            raise UsageError(f"{item!r} is not a host and its slots", "write HOST:SLOTS,HOST:SLOTS")
        slots[name] += int(count or 1)
    return tuple(Host(*each) for each in slots.items())


def detect(env: Mapping[str, str]) -> Allocation:
    try:
        if "SLURM_JOB_ID" in env and "SLURM_JOB_NODELIST" in env:
            counts = env.get("SLURM_TASKS_PER_NODE") or env["SLURM_JOB_CPUS_PER_NODE"]
            found = zip(slurm_hosts(env["SLURM_JOB_NODELIST"]), slurm_counts(counts), strict=True)
            return Allocation("slurm", env["SLURM_JOB_ID"], tuple(Host(*each) for each in found))
        if "PBS_JOBID" in env and "PBS_NODEFILE" in env:
            names = Path(env["PBS_NODEFILE"]).read_text().split()
            return Allocation("torque", env["PBS_JOBID"], hosts(",".join(names)))
    except (KeyError, ValueError, OSError, UsageError) as error:
        raise OsvhpcError(
            f"the batch system's list of nodes cannot be read ({error})",
            "unset the PBS_* or SLURM_* variables that another job left behind",
        ) from None
    return Allocation("local", "", (Host(socket.gethostname(), len(os.sched_getaffinity(0))),))


def start_commands(
    allocation: Allocation, others: Sequence[str], words: Sequence[str]
) -> list[list[str]]:
    """Commands that, run side by side, start WORDS on each of the OTHERS, and perhaps here too."""
    if not others:
        return []
    if allocation.system == "slurm":
        count = len(allocation.hosts)
        step = ("--overlap", "--whole", "--mpi=none", "--cpu-bind=none", "--input=none", "--quiet")
        spread = (f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--wait=0")
        ending = ("--no-kill", "--kill-on-bad-exit=0", "--job-name=osvhpc")
        return [[tools.find("srun", "slurm-client"), *step, *spread, *ending, *words]]
    if allocation.system == "torque":
        return [[tools.find("pbsdsh", "Torque's client"), "-u", *words]]
    ssh = tools.find("ssh", "openssh-client")
    return [[ssh, "-n", "-o", "BatchMode=yes", host, shlex.join(words)] for host in others]
