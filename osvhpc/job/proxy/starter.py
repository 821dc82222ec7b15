"""The small program with which Open MPI starts a rank without Python: see runtime/starter/."""

from __future__ import annotations

import os
import zlib

from osvhpc.core import places
from osvhpc.core.errors import OsvhpcError
from osvhpc.job.protocol import rendezvous
from osvhpc.job.proxy import description, launcher

_SOURCE = os.path.join(os.path.dirname(rendezvous.ENTRY), "../runtime/starter/starter.c")
_SUFFIX = ".start"
_FIRST_OF_RANK = 6


def place() -> str:
    """An agent puts it there."""
    with open(_SOURCE, "rb") as file:
        name = f"{zlib.crc32(file.read()):08x}{_SUFFIX}"
    return os.path.join(places.starters(), name)


def put_first(env: dict[str, str]) -> dict[str, str]:
    """ENV, with the starter before the Python that Open MPI would start for each rank."""
    path, command = place(), env.get(rendezvous.AGENTS[0], "")
    is_plain = len(command.split(" ")) == _FIRST_OF_RANK - 1 and not {*" :;"} & {*path}
    if is_plain and os.access(path, os.X_OK):
        return env | dict.fromkeys(rendezvous.AGENTS, f"{path} {command}")
    return env


def describe(pid: int) -> tuple[str, dict[str, object]] | None:
    """The key and the greeting that a rank proxy would send, for the starter PID. None leaves
    anything unusual to that Python."""
    try:
        words, given = description.words_of(pid, "cmdline"), description.environment_of(pid)
        ours, env = given | description.forwarded_settings(given), description.without_ours(given)
        argv, cwd = words[_FIRST_OF_RANK:], os.readlink(f"/proc/{pid}/cwd")
        job = ours.get(rendezvous.JOB) or launcher.is_beside_mpirun(env) * ours[rendezvous.LAUNCH]
        is_open_mpis = {"OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"} <= env.keys()
        is_by_hand = os.path.basename(argv[0]) == "osvhpc"
        if not job or not is_open_mpis or is_by_hand or not os.path.isdir(cwd):
            return None
        position, parent = launcher.position(env), int(description.fields_of(pid, "status")["PPid"])
        rank = description.rank(pid, argv, words[0].rpartition(_SUFFIX)[2], env, cwd, position)
        flags = description.mpiruns_flags(ours)
        greeting = description.greeting(rank, position, flags, ours, launcher=parent, job=job)
    except (OSError, LookupError, OsvhpcError):
        return None
    return position.key, greeting
