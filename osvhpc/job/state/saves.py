"""The saved states of jobs. A job has at most one, which is there whole or not at all."""

from __future__ import annotations

import json
import os
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from osvhpc.core import places, records
from osvhpc.core.errors import OsvhpcError, UsageError, suggestion
from osvhpc.job.state.ledger import Ledger

FORMAT = 2
_RECORD = "save.json"


class Save(NamedTuple):
    job: str
    saved_at: float
    folder: Path
    guests: list[dict[str, Any]]
    """For each: its name, number, kind, machine, identity and files."""
    restartable: bool
    """A later job can go on from it."""

    @property
    def size(self) -> int:
        return sum(file["size"] for guest in self.guests for file in guest["files"].values())


class _File(TypedDict):
    size: int


class _Guest(TypedDict):
    """What a listing needs of a guest. Its other fields are checked when it is loaded."""

    files: dict[str, _File]


class _Record(TypedDict):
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


def commit(job: str, folder: Path, guests: list[dict[str, Any]], *, restartable: bool) -> None:
    """One rename replaces the job's last save, whose files go only afterwards."""
    record = {"format": FORMAT, "job": job, "saved_at": time.time(), "files": folder.name}
    with open(partial := folder / _RECORD, "w") as file:
        json.dump(record | {"restartable": restartable, "guests": guests}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    older = committed(folder.parent)
    partial.replace(folder.parent / _RECORD)
    if older:
        shutil.rmtree(older, ignore_errors=True)


def committed(home: Path) -> Path | None:
    try:
        return _open(home).folder
    except OsvhpcError:
        return None


def abandon(folder: Path) -> None:
    if committed(folder.parent) != folder:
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
    return Save(record["job"], record["saved_at"], folder, record["guests"], record["restartable"])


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
    shutil.rmtree(_home_of(job))
