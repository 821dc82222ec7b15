"""What an agent must know of a rank, read from the process that the launcher started for it."""

from __future__ import annotations

import os
import resource
import signal
from collections.abc import Mapping

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.programs import find_program
from osvhpc.job.protocol import rendezvous
from osvhpc.job.proxy.launcher import Position

Flags = tuple[str | None, list[str], str | None]
"""--guest, each --vm, and the folder that their paths start from."""
_LIMITS = 16
_SET_BY_PYTHON = 1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1


def words_of(pid: int, name: str) -> list[str]:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]


def environment_of(pid: int) -> dict[str, str]:
    """As the process got it. Python adds LC_CTYPE to os.environ."""
    pairs = (entry.partition("=") for entry in words_of(pid, "environ"))
    return {name: value for name, equals, value in pairs if equals}


def without_ours(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in env.items()
        if name not in rendezvous.AGENTS and not name.startswith(rendezvous.PRIVATE_PREFIX)
    }


def forwarded_settings(env: Mapping[str, str]) -> dict[str, str]:
    """Those that `osvhpc mpirun` has sent along under other names, and that ENV lacks."""
    prefix = rendezvous.SETTING_PREFIX
    sent = {name.removeprefix(prefix): env[name] for name in env if name.startswith(prefix)}
    return {name: value for name, value in sent.items() if name not in env}


def mpiruns_flags(env: Mapping[str, str]) -> Flags:
    vm = [env.get(rendezvous.VM_FLAG, "")]
    return env.get(rendezvous.GUEST_FLAG), vm, env.get(rendezvous.CWD)


def fields_of(pid: int, name: str) -> dict[str, str]:
    with open(f"/proc/{pid}/{name}", encoding="latin-1") as file:
        return {key: value for key, _, value in (line.partition(":") for line in file)}


def inherited_descriptors(pid: int) -> list[tuple[int, int, int, int, int]]:
    found = []
    for fd in sorted(map(int, os.listdir(f"/proc/{pid}/fd"))):
        try:
            status = os.stat(f"/proc/{pid}/fd/{fd}")
            flags = int(fields_of(pid, f"fdinfo/{fd}")["flags"], 8)
        except OSError:
            continue  # the listing's own
        if not flags & os.O_CLOEXEC:
            found.append((fd, flags, status.st_mode, status.st_dev, status.st_ino))
    return found


def rank(
    pid: int, argv: list[str], suffix: str, env: dict[str, str], cwd: str, position: Position
) -> dict[str, object]:
    """The fields of core.ranks.RankRequest. SUFFIX is for the name that the program sees."""
    status = fields_of(pid, "status")
    try:
        first = env.get("OMPI_exec_path", "") if position.launched else ""  # mpirun --path
        program = find_program(argv[0], also_here=position.launched, first=first, env=env, cwd=cwd)
        not_found = None
    except OsvhpcError as error:  # an image may have it
        program, not_found = "", (error.message, error.hint, error.status)
    return {
        "pid": pid,
        "local_rank": position.local_rank,
        "launched": position.launched,
        "program": program,
        "not_found": not_found,
        "argv": [argv[0] + suffix, *argv[1:]],
        "env": env,
        "cwd": cwd,
        "umask": int(status["Umask"], 8),
        "cpus": sorted(os.sched_getaffinity(pid)),
        "descriptors": inherited_descriptors(pid),
        "limits": [resource.prlimit(pid, number) for number in range(_LIMITS)],
        "blocked": int(status["SigBlk"], 16),
        "ignored": int(status["SigIgn"], 16) & ~_SET_BY_PYTHON,
    }


def greeting(
    its_rank: dict[str, object],
    position: Position,
    flags: Flags,
    env: Mapping[str, str],
    *,
    launcher: int,
    job: str,
) -> dict[str, object]:
    """ENV has our own variables too. LAUNCHER is its pid, or 0."""
    return {
        "rank": its_rank,
        "local_size": position.local_size,
        "flags": (flags[0] or env.get("OSVHPC_GUEST", "").lower() or None, *flags[1:]),
        "spare_cpus": sorted(os.sched_getaffinity(launcher)),
        "job": job,
        "guest": env.get(rendezvous.IN_GUEST, ""),
    }
