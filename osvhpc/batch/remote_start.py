"""How a command is started on all of a job's nodes at once."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from osvhpc.batch import allocation, openpbs
from osvhpc.batch.allocation import Allocation
from osvhpc.core import tools

_WHOLE_NODES = (
    *("--overlap", "--whole", "--mem=0", "--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none"),
    *("--input=none", "--quiet", "--job-name=osvhpc"),
    *("--wait=0", "--no-kill", "--kill-on-bad-exit=0"),
)
_FINDS_THE_JOB = re.compile(
    r"SLURM_(CONF.*|JWT|SACK_.*|CLUSTER_NAME|WORKING_CLUSTER|STEPMGR|HET_SIZE|JOB_?ID.*)"
)


def plain_srun(env: Mapping[str, str]) -> list[str]:
    """srun takes a job's variables for its own options. From 23.11, SLURM_CPUS_PER_TASK or
    SLURM_TRES_PER_TASK would override --whole, and leave a node's guests one task's CPUs."""
    shaping = [n for n in env if re.match("S(LURM|RUN)_", n) and not _FINDS_THE_JOB.fullmatch(n)]
    return ["/usr/bin/env", *(f"-u{name}" for name in shaping), tools.find("srun", "slurm-client")]


def _slurm(given: Allocation, words: Sequence[str], env: Mapping[str, str]) -> Iterator[list[str]]:
    """A step for each of the job's components, which has all that the job has on its nodes."""
    srun = plain_srun(env)
    components, left = allocation.slurm_components(env), {host.name for host in given.hosts}
    for number, component in enumerate(components):
        names = [host.name for host in component.hosts if host.name in left]
        left -= {*names}  # components may share a node, which still gets one agent
        where = [f"--het-group={number}"] if len(components) > 1 else []
        where += [f"--nodelist={','.join(names)}"] if 0 < len(names) < len(component.hosts) else []
        count = len(names or component.hosts)
        # Names that the user gave for the nodes need not be Slurm's.
        if names or len(components) == 1:
            yield [*srun, *where, f"--nodes={count}", f"--ntasks={count}", *_WHOLE_NODES, *words]


def _openpbs(others: Sequence[str], words: Sequence[str], node_file: str) -> Iterator[list[str]]:
    """Its pbsdsh knows a node only by a line's number in the node file."""
    lines = enumerate(Path(node_file).read_text().split())
    numbers = {host.partition(".")[0]: number for number, host in reversed(list(lines))}
    pbsdsh = openpbs.find("pbsdsh")
    for host in others:
        if (number := numbers.get(host.partition(".")[0])) is not None:
            yield [pbsdsh, "-n", str(number), "--", *words]


def commands(
    given: Allocation,
    others: Sequence[str],
    words: Sequence[str],
    env: Mapping[str, str] = os.environ,
) -> list[list[str]]:
    """Commands that, run side by side, start WORDS on each of the OTHERS, and perhaps here too."""
    if not others:
        return []
    if given.system == "slurm":
        return list(_slurm(given, words, env))
    if given.system == "openpbs":
        return list(_openpbs(others, words, env["PBS_NODEFILE"]))
    if given.system == "torque":
        return [[tools.find("pbsdsh", "Torque's client"), "-u", *words]]
    ssh = tools.find("ssh", "openssh-client")
    return [[ssh, "-n", "-o", "BatchMode=yes", host, shlex.join(words)] for host in others]
