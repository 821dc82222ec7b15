"""Finds what dead jobs left in the user's home. A job that may be alive is left alone."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from osvhpc.core import places
from osvhpc.core.errors import OsvhpcError
from osvhpc.job.node import presence
from osvhpc.job.node.presence import Agent, Sign
from osvhpc.job.state import saves
from osvhpc.job.state.ledger import Ledger
from osvhpc.telemetry import status

_UNCLAIMED_SECONDS = 24 * 3600
"""Files with no job's record may be those of a job that is about to write one."""


class Leftovers(NamedTuple):
    paths: list[Path]
    silent: list[tuple[str, Agent]]
    """Agents that may be dead or alive, each with its job's id."""


def _age(folder: Path) -> float:
    """Of the newest thing in it."""
    newest = 0.0
    for path in (folder, *folder.glob("*"), *folder.glob("*/*")):
        with contextlib.suppress(OSError):
            newest = max(newest, path.lstat().st_mtime)
    return time.time() - newest


def _folders(parent: str | Path) -> list[Path]:
    return sorted(path for path in Path(parent).glob("[!.]*") if path.is_dir())


def _of_no_use(home: Path) -> list[Path]:
    if not (home / "save.json").exists():
        return [home]
    try:
        kept = saves.find(home.name)
    except OsvhpcError:  # damaged or from a newer osvhpc, so any folder may be the save
        return []
    return [each for each in _folders(home) if each != kept.folder] if kept.restartable else [home]


def _of_dead_job(ledger: Ledger, agents: list[Agent], older_than: float | None) -> Iterator[Path]:
    if older_than is not None and _age(ledger.folder) >= older_than:
        yield ledger.folder
        return
    yield from (agent.record for agent in agents)
    yield from filter(os.path.lexists, (ledger.folder / "disks", ledger.folder / "keys"))


def find(older_than: float | None) -> Leftovers:
    """With OLDER_THAN, also the ledgers in which nothing has changed for so many seconds."""
    homes = _folders(places.saves())  # first, so that a job that starts meanwhile has none here
    ledgers = [Ledger(folder) for folder in _folders(places.jobs())]
    jobs = dict(status.readable(ledgers))
    surveyed = dict(zip(ledgers, presence.survey(ledgers), strict=True))
    spared: set[str] = set()
    for ledger, agents in surveyed.items():
        job = jobs.get(ledger)
        if job:
            may_start = not agents and status.is_starting(ledger, job)
        else:
            may_start = _age(ledger.folder) < _UNCLAIMED_SECONDS
        if may_start or any(agent.sign is not Sign.DEAD for agent in agents):
            # A requeued job's script is in the ledger of its first run.
            batch_id = job and job.batch_id
            spared |= {ledger.folder.name, Ledger.of(batch_id).folder.name if batch_id else ""}
    found = Leftovers([], [])
    for ledger, agents in surveyed.items():
        found.silent.extend(
            (ledger.folder.name, each) for each in agents if each.sign is Sign.SILENT
        )
        if ledger.folder.name not in spared:
            found.paths.extend(_of_dead_job(ledger, agents, older_than))
    dead = {ledger.folder.name for ledger in ledgers} - spared
    for home in homes:
        name = home.name.removesuffix(saves.SUSPENDED)
        if name in dead or (name not in spared and _age(home) > _UNCLAIMED_SECONDS):
            found.paths.extend(_of_no_use(home))
    return found
