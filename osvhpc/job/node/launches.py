"""What a node remembers of a launch while its ranks run, for those who save them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from osvhpc.job.node.proxies import ProxyGroup, RankProxy
from osvhpc.job.node.slot import GuestSlot


class Past(NamedTuple):
    """What guests know of the host. After a restore it is no longer true, and is translated."""

    folder: str
    """That of the agent that booted them."""
    session: str
    """The first launcher's folder for the job, if it had one."""
    launcher_envs: dict[int, dict[str, str]]
    """By rank, the variables that tell it of its launcher."""
    pids: dict[int, int]
    files: dict[tuple[int, int], tuple[int, int]]
    """These give what the guests know for a present pid, or device and inode."""


class Launch(NamedTuple):
    group: ProxyGroup
    blocks: dict[GuestSlot, list[RankProxy]]
    past: Past
    journals: list[Path]
    """The saves whose journals its proxies keep."""


def fresh(group: ProxyGroup, blocks: dict[GuestSlot, list[RankProxy]], folder: Path) -> Launch:
    session = group.all[0].rank.env.get("PMIX_SERVER_TMPDIR", "")
    return Launch(group, blocks, Past(str(folder), session, {}, {}, {}), [])


_running: list[Launch] = []


def running() -> tuple[Launch, ...]:
    """Those of this agent."""
    return tuple(_running)


@contextlib.contextmanager
def listed(launch: Launch) -> Iterator[None]:
    _running.append(launch)
    try:
        yield
    finally:
        _running.remove(launch)
