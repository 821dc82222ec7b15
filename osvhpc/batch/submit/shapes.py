"""Matches the parts of `-vm a+b` with the chunks of a request."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from osvhpc.batch.allocation import Host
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


def marks(options: Sequence[Option], counts: Sequence[int]) -> tuple[tuple[int, int, str], ...]:
    """What tells the chunks' nodes apart in Torque's node file, which is not in their order.
    There is nothing to tell if the parts, of COUNTS nodes, are not those of the chunks."""
    parts = chunks.read(options)
    if [each.count for each in parts] != list(counts):
        return ()
    kinds = {each._replace(count=0) for each in parts if not each.host}
    if len({each.ranks for each in kinds}) < len(kinds):
        raise UsageError(
            "Torque does not tell a job which of its nodes are for which chunk",
            "give chunks with unlike guests another ppn each, or name their hosts",
        )
    return tuple((each.count, each.ranks, each.host or "") for each in parts)


def in_order(
    flags: Sequence[str], marked: Sequence[tuple[int, int, str]], hosts: Sequence[Host]
) -> list[str]:
    """FLAGS, with the parts of each list in the order of the job's HOSTS."""
    left, owners = [count for count, _, _ in marked], []
    for host in hosts:
        short = host.name.partition(".")[0]
        named = [n for n, (_, _, name) in enumerate(marked) if name.partition(".")[0] == short]
        alike = [
            n for n, (_, slots, name) in enumerate(marked) if (slots, name) == (host.slots, "")
        ]
        if (owner := next((n for n in (*named, *alike) if left[n]), None)) is None:
            raise UsageError(
                f"{host.name}, with {host.slots} slots, fits none of the job's chunks",
                "ask for a node of its own for each chunk",
            )
        left[owner] -= 1
        owners.append(owner)
    runs = [(owner, len(list(run))) for owner, run in itertools.groupby(owners)]

    def reordered(flag: str) -> str:
        if not (parts := mixed.split(flag.removeprefix("--vm="))):
            return flag
        return "--vm=" + mixed.join(parts[owner]._replace(nodes=count) for owner, count in runs)

    if any(left):
        raise UsageError("the job has fewer nodes than its chunks ask for", "submit it again")
    return list(map(reordered, flags))
