"""The saved states of jobs. A job has at most one, which is there whole or not at all."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from osvhpc.core import places, records
from osvhpc.core.errors import OsvhpcError, UsageError, suggestion
from osvhpc.job.state.ledger import Ledger

FORMAT = 2
_RECORD = "save.json"
SUSPENDED = "-suspended"
"""Follows a job's id in the name of a save that must not replace its checkpoint."""
JOURNAL, INTACT = "undo", "intact"
"""A save's folder of files' old contents, and a mark in it that a proxy removes if it fails."""


class Save(NamedTuple):
    job: str
    saved_at: float
    folder: Path
    guests: list[dict[str, Any]]
    """For each: its name, number, kind, machine, identity and files."""
    restartable: bool
    """A later job can go on from it."""
    command: str = ""
    """For a save of running ranks: what restores it."""
    continues: tuple[str, ...] = ()
    """The jobs that this one was restored from, oldest first. Its save has replaced theirs."""
    periodic: bool = False
    """Nobody has asked for it by hand, so it goes when its job succeeds."""

    @property
    def size(self) -> int:
        files = [file for guest in self.guests for file in guest["files"].values()]
        return sum({file.get("name", id(file)): file["size"] for file in files}.values())

    @property
    def restored_by(self) -> str:
        return self.command or f"vsub -vm restore={self.job} and the job's other options"


class _File(TypedDict):
    size: int


class _Guest(TypedDict):
    """What a listing needs of a guest. Its other fields are checked when it is loaded."""

    files: dict[str, _File]


class _SinceFormat2(TypedDict, total=False):
    command: str
    continues: tuple[str, ...]
    periodic: bool


class _Record(_SinceFormat2):
    job: str
    saved_at: float
    files: str
    restartable: bool
    guests: list[dict[str, Any]]


def _home(job: str) -> Path:
    return Path(places.saves(), Ledger.of(job).folder.name)


def begin(job: str) -> Path:
    """An empty folder for the guests' files. Nothing reads it until it is committed."""
    folder = _home(job) / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700)
    return folder


def _flush(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # some file systems cannot
        os.fsync(fd)
    os.close(fd)


def commit(
    job: str,
    folder: Path,
    guests: list[dict[str, Any]],
    *,
    restartable: bool,
    command: str = "",
    continues: Sequence[str] = (),
    periodic: bool = False,
) -> None:
    """One rename replaces the job's last save, whose files go only afterwards."""
    record = {"format": FORMAT, "job": job, "saved_at": time.time(), "files": folder.name}
    record |= {"command": command, "continues": continues, "periodic": periodic}
    with open(partial := folder / _RECORD, "w") as file:
        json.dump(record | {"restartable": restartable, "guests": guests}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    older = committed(folder.parent)
    _flush(folder)
    partial.replace(folder.parent / _RECORD)
    _flush(folder.parent)
    if older:
        shutil.rmtree(older, ignore_errors=True)
    for home in {_home(each) for each in continues} - {folder.parent}:
        _remove(home)


def _remove(home: Path) -> None:
    """The record goes first, so that no half of a save is ever listed."""
    (home / _RECORD).unlink(missing_ok=True)
    shutil.rmtree(home, ignore_errors=True)


def committed(home: Path) -> Path | None:
    try:
        return _open(home).folder
    except OsvhpcError:
        return None


def abandon(folder: Path) -> None:
    if committed(folder.parent) != folder:
        shutil.rmtree(folder, ignore_errors=True)


def clear_unfinished(job: str) -> None:
    """Removes what killed saves have left. No other save of the job may be under way."""
    home = _home(job)
    if (kept := committed(home)) or not (home / _RECORD).exists():
        for folder in {*home.glob("*-*")} - {kept}:
            shutil.rmtree(folder, ignore_errors=True)


def _open(home: Path) -> Save:
    what = f"the save in {home}"
    with records.reading(what, f"`vmgr delete suspended {home.name}` removes it"):
        try:
            record = records.load((home / _RECORD).read_bytes(), _Record, what, FORMAT)
        except OSError as error:
            raise ValueError(f"{_RECORD}: {error.strerror}") from None
        records.convert(record["guests"], list[_Guest])
    folder = home / Path(record["files"]).name
    later = record.get("command", ""), record.get("continues", ()), record.get("periodic", False)
    is_spoiled = record.get("command") and not (folder / JOURNAL / INTACT).exists()
    restartable = record["restartable"] and not is_spoiled
    return Save(record["job"], record["saved_at"], folder, record["guests"], restartable, *later)


def _homes() -> list[Path]:
    return sorted(path.parent for path in Path(places.saves()).glob(f"*/{_RECORD}"))


def _home_of(word: str) -> Path:
    """Torque's 21 stands for 21.server."""
    wanted, homes = _home(word), _homes()
    fitting = [wanted] if wanted in homes else [h for h in homes if h.name.startswith(f"{word}.")]
    if len(fitting) != 1:
        names = [home.name for home in homes]
        hint = suggestion(word, names) if names else "`osvhpc suspend` and `checkpoint` make them"
        raise UsageError(f"job {word!r} has no saved state", hint)
    return fitting[0]


def find(job: str) -> Save:
    return _open(_home_of(job))


def of(job: str) -> Save | None:
    """That of the job with exactly this id."""
    return _open(_home(job)) if committed(_home(job)) else None


def latest(job: str) -> Save:
    """JOB's save, or that of the last job that has gone on from it."""
    later = [
        save
        for save in listed()
        if any(each == job or each.startswith(f"{job}.") for each in save.continues)
    ]
    return max(later, key=lambda save: save.saved_at) if later else find(job)


def listed() -> list[Save]:
    """Those that can be read."""
    found = []
    for home in _homes():
        try:
            found.append(_open(home))
        except OsvhpcError:
            continue
    return found


def delete(job: str) -> None:
    _remove(_home_of(job))
