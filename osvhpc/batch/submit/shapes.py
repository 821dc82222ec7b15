"""Matches the parts of `-vm a+b` with the chunks of a request."""

from __future__ import annotations

from collections.abc import Sequence

from osvhpc.batch.submit import chunks, sbatch
from osvhpc.batch.submit.qsub import Option
from osvhpc.core.config import mixed
from osvhpc.core.errors import UsageError


def _of_components(slurms: Sequence[Option]) -> list[int]:
    """Nothing, unless each component of the job has a fixed number of nodes."""
    given = [""]
    for option in slurms:
        if option.name == sbatch.NEXT_COMPONENT:
            given.append("")
        elif option.name == "nodes":
            given[-1] = option.value
    return list(map(int, given)) if all(each.isdecimal() for each in given) else []


def asked(options: Sequence[Option], slurms: Sequence[Option]) -> list[int]:
    """The nodes of each chunk, or of each component of a heterogeneous job."""
    if any(each.name in sbatch.SIZES for each in slurms):
        return _of_components(slurms)
    return [each.count for each in chunks.read(options)]


def counted(text: str, place: str, nodes: Sequence[int]) -> str:
    """The list TEXT, with each part's number of nodes before it."""
    parts = mixed.split(text)
    if all(each.nodes is not None for each in parts):
        if nodes and (total := sum(each.nodes or 0 for each in parts)) != sum(nodes):
            raise UsageError(
                f"{place}: {text} is for {total} nodes, and the job asks for {sum(nodes)}",
                "make the two agree",
            )
        return text
    if len(parts) != len(nodes) or any(each.nodes is not None for each in parts):
        raise UsageError(
            f"{place}: {text} has {len(parts)} parts, for a request of {len(nodes)} "
            + ("chunk" if len(nodes) == 1 else "chunks"),
            "give a part for each chunk, as for -l nodes=2+3, or put each part's number of nodes "
            "before it, as in 2:ram=2G+3:ram=16G",
        )
    return mixed.join(each._replace(nodes=count) for each, count in zip(parts, nodes, strict=True))
