"""Mixed shapes: `--vm 2:ram=2G+3:ram=16G` gives two nodes one kind of guest, and three another."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from osvhpc.core.config.options import SECTIONS, SPELLINGS, Settings
from osvhpc.core.errors import UsageError

NODE_KEYS = (
    *("ram", "vcpus", "vms_per_node", "vcpu_pinning", "unclot", "unclot_shmem"),
    *("iocm", "iocm_min_cores", "iocm_max_cores"),
)
"""The keys that may differ from node to node. Any other is the whole job's, wherever it stands."""
_KEY = rf"(?:{'|'.join([*SECTIONS['vm'], *SPELLINGS])})\s*="
_NODES = r"[0-9]{1,6}:"
# A path may have a + of its own, so one counts only before a key, or a number of nodes alone.
_PLUS = rf"(?<!\\)\+(?=\s*(?:(?:{_NODES})?\s*{_KEY}|{_NODES}\s*(?:\+|$)))"


class Part(NamedTuple):
    nodes: int | None
    text: str
    """KEY=VALUE,..."""


def split(text: str) -> list[Part]:
    """A list without a + is for all nodes, and has no parts."""
    if "+" not in text or len(texts := re.split(_PLUS, text, flags=re.I)) == 1:
        return []
    parts = []
    for each in texts:
        count = re.match(rf"\s*{_NODES}", each)
        parts.append(Part(int(count[0][:-1]), each[count.end() :]) if count else Part(None, each))
    return parts


def join(parts: Iterable[Part]) -> str:
    """An empty part needs its number of nodes, unless it is the first."""
    return "+".join(text if nodes is None else f"{nodes}:{text}" for nodes, text in parts)


def escaped(value: str) -> str:
    return re.sub(_PLUS, r"\\+", value, flags=re.I) if "+" in value else value


def counts(lists: Sequence[tuple[str, str]]) -> list[int]:
    """The nodes of each part, on which all the LISTS, given with their places, must agree."""
    found: list[int] = []
    for text, place in lists:
        own = [1 if each.nodes is None else each.nodes for each in split(text)]
        if 0 in own:
            raise UsageError(f"{place}: {text} has a part for no nodes", "remove that part")
        if own and found and own != found:
            raise UsageError(
                f"{place}: {text} divides the nodes otherwise than an earlier list",
                "give each list with a + the same parts",
            )
        found = own or found
    return found


def each(settings: Settings) -> list[Settings]:
    """The settings of each kind of node."""
    return [settings._replace(vm=chunk.vm) for chunk in settings.chunks] or [settings]


def of_nodes(settings: Settings, count: int) -> list[Settings]:
    """The settings of each of a job's COUNT nodes."""
    if not settings.chunks:
        return [settings] * count
    if (total := sum(chunk.nodes for chunk in settings.chunks)) != count:
        raise UsageError(
            f"the parts of --vm are for {total} nodes, and the job has {count}",
            "ask for a node of its own for each chunk, or put each part's number of nodes "
            "before it, as in 2:ram=2G+3:ram=16G",
        )
    return [settings._replace(vm=it.vm) for it in settings.chunks for _ in range(it.nodes)]
