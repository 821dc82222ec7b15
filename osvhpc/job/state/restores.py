"""What a job's ledger says of the save that it goes on from."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from osvhpc.core.files import write_text
from osvhpc.job.state import saves
from osvhpc.job.state.ledger import Ledger
from osvhpc.job.state.saves import Save

_ORDER, _LINEAGE, _MEETINGS, _USERS = "restore-next", "continues", "restores", "restored-by"


def _names(folder: Path) -> list[str]:
    """Listing a folder makes NFS look at it anew."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def order(ledger: Ledger, job: str) -> None:
    """Makes the ledger's job restore JOB's save in place of its next launch."""
    write_text(ledger.folder / _ORDER, job)


def withdraw(ledger: Ledger) -> None:
    (ledger.folder / _ORDER).unlink(missing_ok=True)


def wanted(ledger: Ledger, setting: str | None) -> str | None:
    """The job whose save a launch that starts now is to restore. SETTING is for the first."""
    names = _names(ledger.folder)
    if _ORDER in names:
        return (ledger.folder / _ORDER).read_text()
    return None if _LINEAGE in names else setting


def lineage(ledger: Ledger) -> list[str]:
    """The jobs that this one goes on from, oldest first."""
    is_there = _LINEAGE in _names(ledger.folder)
    return (ledger.folder / _LINEAGE).read_text().splitlines() if is_there else []


def last_save(ledger: Ledger, job: str) -> Save | None:
    """The job's own, or else the one that it was restored from."""
    return next(filter(None, map(saves.of, [job, *lineage(ledger)[-1:]])), None)


def enlist(save: Save, job: str) -> set[str]:
    """Notes that JOB uses SAVE, and gives all other jobs that ever have."""
    (folder := save.folder / _USERS).mkdir(exist_ok=True)
    (folder / Ledger.of(job).folder.name).touch()
    return {Ledger.of(save.job).folder.name, *_names(folder)} - {Ledger.of(job).folder.name}


class Meeting:
    """No file is touched until every node is ready, and none is opened until all are put back."""

    def __init__(self, ledger: Ledger, save: Save) -> None:
        self._ledger, self._save = ledger, save
        self._folder = ledger.folder / _MEETINGS / save.folder.name
        self._folder.mkdir(parents=True, exist_ok=True)

    def reset(self) -> None:
        """For another attempt."""
        for name in _names(self._folder):
            (self._folder / name).unlink()

    def ready(self, first_rank: int, ranks: int) -> None:
        (self._folder / f"ready.{first_rank}.{ranks}").touch()

    def ready_ranks(self) -> int:
        parts = (name.split(".") for name in _names(self._folder))
        return sum(int(each[2]) for each in parts if each[0] == "ready")

    def fail(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder / "failed").touch()

    def has_failed(self) -> bool:
        return "failed" in _names(self._folder)

    def go(self, *, begins_lines: bool) -> None:
        if begins_lines:
            (self._folder / "lines").touch()
        jobs = dict.fromkeys([*self._save.continues, self._save.job])
        write_text(self._ledger.folder / _LINEAGE, "\n".join(jobs))
        withdraw(self._ledger)
        (self._folder / "go").touch()

    def may_go(self) -> bool:
        return "go" in _names(self._folder)

    def begins_lines(self) -> bool:
        """Whether the output lacks the lines held back at the save. Ask after `may_go`."""
        return "lines" in _names(self._folder)
