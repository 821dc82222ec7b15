"""Intel's launcher puts the tool that I_MPI_GTOOL names before every rank, and ours is the rank
proxy. So its options, which are many more than Hydra's, need no parsing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from osvhpc.core.errors import UsageError
from osvhpc.job.protocol import intel_gtool


def _letting_through(arguments: Sequence[str], needed: Sequence[str]) -> list[str]:
    """An option that holds variables back must let the NEEDED ones pass."""
    result, rest, names = [], list(arguments), ",".join(needed)
    while rest:
        word = rest.pop(0)
        if word in ("-genvnone", "-envnone"):
            result += [f"{word[:-4]}list", names]
        elif word in ("-genvlist", "-envlist") and rest:
            result += [word, f"{rest.pop(0)},{names}"]
        else:
            result.append(word)
    return result


def command_line(
    mpirun: str, arguments: Sequence[str], env: Mapping[str, str], needed: Sequence[str]
) -> list[str]:
    """NEEDED names the variables that the proxy reads."""
    if other := intel_gtool.rival(arguments, env):
        raise UsageError(
            f"osvhpc starts ranks as the tool of Intel's mpirun, and {other} would take its place",
            "put the tool's command in front of the program instead",
        )
    return [mpirun, *_letting_through(arguments, needed)]
