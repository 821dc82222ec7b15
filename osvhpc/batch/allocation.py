"""The nodes that a job was given."""

from __future__ import annotations

import os
import re
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from osvhpc.batch import openpbs
from osvhpc.core.config.values import slurm_counts
from osvhpc.core.errors import OsvhpcError, UsageError

_HOST = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


class Host(NamedTuple):
    name: str
    slots: int


class Allocation(NamedTuple):
    system: str
    """Which is "torque", "openpbs", "slurm" or "local"."""
    id: str
    """The batch system's own; empty without one."""
    hosts: tuple[Host, ...]
    """In the order of the request's chunks, or of a heterogeneous job's components."""


class Component(NamedTuple):
    """A Slurm job has one, unless it is heterogeneous."""

    hosts: tuple[Host, ...]
    cpus: tuple[int, ...]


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


def _component(env: Mapping[str, str], suffix: str) -> Component:
    names = slurm_hosts(env[f"SLURM_JOB_NODELIST{suffix}"])
    tasks = env.get(f"SLURM_TASKS_PER_NODE{suffix}") or env[f"SLURM_JOB_CPUS_PER_NODE{suffix}"]
    cpus = slurm_counts(env.get(f"SLURM_JOB_CPUS_PER_NODE{suffix}") or tasks)
    found = zip(names, slurm_counts(tasks), strict=True)
    return Component(tuple(Host(*each) for each in found), tuple(cpus))


def slurm_components(env: Mapping[str, str]) -> list[Component]:
    if "SLURM_JOB_NODELIST_HET_GROUP_0" not in env:
        return [_component(env, "")]
    return [_component(env, f"_HET_GROUP_{n}") for n in range(int(env["SLURM_HET_SIZE"]))]


def detect(env: Mapping[str, str]) -> Allocation:
    try:
        lists = {"SLURM_JOB_NODELIST", "SLURM_JOB_NODELIST_HET_GROUP_0"}
        if "SLURM_JOB_ID" in env and lists & env.keys():
            slots: Counter[str] = Counter()
            for component in slurm_components(env):
                slots.update(dict(component.hosts))
            return Allocation("slurm", env["SLURM_JOB_ID"], tuple(map(Host._make, slots.items())))
        if "PBS_JOBID" in env and "PBS_NODEFILE" in env:
            names = Path(env["PBS_NODEFILE"]).read_text().split()
            system = "openpbs" if openpbs.is_in_job(env) else "torque"
            return Allocation(system, env["PBS_JOBID"], hosts(",".join(names)))
    except (KeyError, ValueError, OSError, UsageError) as error:
        raise OsvhpcError(
            f"the batch system's list of nodes cannot be read ({error})",
            "unset the PBS_* or SLURM_* variables that another job left behind",
        ) from None
    return Allocation("local", "", (Host(socket.gethostname(), len(os.sched_getaffinity(0))),))


def cpus(given: Allocation, env: Mapping[str, str]) -> dict[str, int]:
    """The job's CPUs on each host. They outnumber its slots if each rank is to have threads.
    Empty where the batch system counts only slots."""
    found: Counter[str] = Counter()
    if given.system == "slurm":
        for component in slurm_components(env):
            for host, count in zip(component.hosts, component.cpus, strict=False):
                found[host.name] += count
    elif given.system == "openpbs":  # the node file may have longer names than the server
        asked = {n.partition(".")[0]: count for n, count in openpbs.cpus_of_job(given.id).items()}
        found.update({host.name: asked.get(host.name.partition(".")[0], 0) for host in given.hosts})
    return dict(+found)
