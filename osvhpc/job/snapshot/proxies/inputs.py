"""The files that a saved job relies on."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Sequence

from osvhpc.composer.elf import closure
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.ranks import RankRequest
from osvhpc.job.snapshot import rollback

_OF_HYDRA = "hydra_hwloc_xmlfile"  # which it removes as it ends
_OF_THE_NODE = ("/proc/", "/sys/", "/etc/", "/run/", "/var/lib/sss/", "/var/cache/", "/var/db/")
"""Programs read these as they start, and they differ from node to node."""
_LEADS_TO_MPI = re.compile(r"P?MPI_|mpi_|PMIx_|dlm?open|f?exec[lv]|posix_spawn|(system|popen)$")
_OF_THE_COMPILER = ("libc.", "ld-", "libgomp", "libgfortran")
"""These can load or start others, but do so only when the program asks."""


def _members(rank: RankRequest) -> Sequence[closure.Member]:
    try:
        return closure.resolve(rank.program, rank.env, rank.cwd).members
    except (OsvhpcError, OSError):  # it is a script, or only its root has it
        return ()


def libraries(rank: RankRequest) -> list[str]:
    """An OSv guest reads them from its own disk, so its proxies have not seen them."""
    return [member.real_path for member in _members(rank)] or [rank.program] * bool(rank.program)


def may_use_mpi(rank: RankRequest) -> bool:
    """False only for a program that has no MPI, and neither loads libraries nor starts programs."""
    if not (members := _members(rank)) or not members[0].facts.interpreter:
        return True
    own = (member for member in members if not member.name.startswith(_OF_THE_COMPILER))
    return any(_LEADS_TO_MPI.match(name) for member in own for name in member.facts.imports)


def stamps(paths: Iterable[str], cwd: str, left_out: Sequence[str]) -> dict[str, rollback.Stamp]:
    """A node's own scratch disk is left out, unless the job works there."""
    scratch = {"/tmp", "/dev/shm", os.environ.get("TMPDIR", "/tmp")}
    with contextlib.suppress(OSError):
        scratch = {each for each in scratch if os.stat(each).st_dev != os.stat(cwd).st_dev}
    skipped = (*_OF_THE_NODE, *left_out, *(os.path.join(each, "") for each in scratch))
    real = {os.path.realpath(path) for path in paths if not path.startswith(skipped)}
    found = ((path, rollback.stamp(path)) for path in real if not path.startswith(skipped))
    return {path: stamp for path, stamp in found if stamp and _OF_HYDRA not in path}
