"""What OpenPBS and PBS Pro say of a job and of their installation. The two are one system here."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Mapping

from osvhpc.core.errors import OsvhpcError

HOOK_REQUEST = "OSVHPC_HOOK_REQUEST"
"""The job's variable that carries the word for the hooks."""
_QSTAT_SECONDS = 20
_CHUNK = re.compile(r"(?<![\w.-])([\w.-]+)(?::[0-9]+)?/[0-9]+(?:\*([0-9]+))?")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")


def config_file() -> str:
    return os.environ.get("PBS_CONF_FILE") or "/etc/pbs.conf"


def is_in_job(env: Mapping[str, str]) -> bool:
    """For a job that has PBS_JOBID: whether it is this system's, and not Torque's."""
    return "PBS_JOBDIR" in env and not env.get("PBS_VERSION", "").startswith("TORQUE")


def find(name: str) -> str:
    """One of its commands. A job's PATH has them only if the login shell adds them."""
    prefixes: list[str] = []
    with contextlib.suppress(OSError), open(config_file(), errors="replace") as file:
        prefixes = re.findall(r"^[ \t]*PBS_EXEC=(\S+)", file.read(), re.M)[-1:]
    folders = [*(f"{prefix}/bin" for prefix in prefixes), *os.get_exec_path()]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise OsvhpcError(f"PBS's {name} was not found", f"check PBS_EXEC in {config_file()}")


def cpus_by_host(exec_host: str) -> dict[str, int]:
    """From a job's exec_host, such as n1/0*4+n1/1*4+n2/0, which has a part for each chunk."""
    cpus: Counter[str] = Counter()
    for host, count in _CHUNK.findall(exec_host):
        cpus[host] += int(count or 1)
    return dict(cpus)


def slots_by_host(exec_host: str, select: str) -> dict[str, int]:
    """What the node file will say. SELECT is the job's schedselect."""
    hosts = iter(host for host, _ in _CHUNK.findall(exec_host))
    slots: Counter[str] = Counter()
    for chunk in _QUOTED.sub("", select).split("+"):
        count = re.match(r"([0-9]+)(?::|$)", chunk)
        ranks = re.search(r"(?:^|:)mpiprocs=([0-9]+)", chunk)
        for _, host in zip(range(int(count[1]) if count else 1), hosts, strict=False):
            slots[host] += int(ranks[1]) if ranks else 1
    return dict(+slots)


def cpus_of_job(job: str) -> dict[str, int]:
    """Asks the server, as the node file counts ranks alone. Empty if it does not answer."""
    try:
        text = subprocess.run(
            [find("qstat"), "-f", job],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_QSTAT_SECONDS,
        ).stdout
    except (OsvhpcError, OSError, subprocess.TimeoutExpired):
        return {}
    # A long value goes on in lines that start with a tab.
    match = re.search(r"^ *exec_host = (\S+)", text.replace("\n\t", ""), re.M)
    return cpus_by_host(match[1]) if match else {}
