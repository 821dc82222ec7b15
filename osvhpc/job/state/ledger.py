"""A job's folder in the user's home: what the job is, where its guests are, and what happened.

It is how a job's nodes find each other, and it holds their tokens, so only its user can read it.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import pwd
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, TypeVar

from osvhpc.core import places, records
from osvhpc.core.errors import OsvhpcError, UsageError, suggestion
from osvhpc.core.files import write_text
from osvhpc.job.state import event_log
from osvhpc.net.connections import Address

FORMAT = 1
_MOST_JOBS = 1000
T = TypeVar("T")


class Job(NamedTuple):
    id: str
    name: str
    user: str
    command: list[str]
    cwd: str
    started: float
    system: str = ""
    """The batch system, or "local". Empty for a one-shot job."""
    hosts: list[tuple[str, int]] | None = None
    guest: str | None = None
    vm: list[str] | None = None
    """With GUEST, the flags that it was given."""
    env: dict[str, str] | None = None
    """The variables that its agents need."""
    batch_id: str = ""
    cpus: dict[str, int] | None = None
    """How many the batch system gave it on each host, if that says more than the slots."""


class GuestLocation(NamedTuple):
    """Where a guest is now."""

    name: str
    number: int
    node: str
    agent: Address
    kind: str
    state: str
    """One of "idle", "booting", "running" and "suspended"."""


class _Event(TypedDict):
    """What every event has."""

    time: float
    event: str


def _root() -> Path:
    return Path(places.jobs())


def _folder_name(job: str) -> str:
    return re.sub(r"^\.|[^A-Za-z0-9._\[\]-]", "_", job)


def _read(path: Path, shape: type[T]) -> T | None:
    """None if the record is missing or damaged. Its owner may have just ended."""
    try:
        return records.convert(json.loads(path.read_bytes()), shape)
    except (OSError, ValueError, RecursionError):
        return None


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, job: str) -> Ledger:
        return cls(_root() / _folder_name(job))

    def create(self) -> None:
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        for part in ("", "agents", "guests", "events"):
            (self.folder / part).mkdir(0o700, exist_ok=True)

    def write_job(self, job: Job) -> None:
        write_text(self.folder / "job.json", json.dumps({"format": FORMAT, **job._asdict()}))

    def job(self) -> Job:
        try:
            data = (path := self.folder / "job.json").read_bytes()
        except OSError:
            raise OsvhpcError(
                f"{self.folder} holds no job",
                "all the job's nodes must share your home, or the folder in OSVHPC_HOME",
            ) from None
        with records.reading(path, f"remove {self.folder} once the job has ended"):
            return records.named_tuple(records.versioned(data, path, FORMAT), Job)

    def agent_path(self, node: str) -> Path:
        return self.folder / "agents" / f"{node}.{os.getpid()}.json"

    def announce(self, node: str, address: Address) -> None:
        write_text(self.agent_path(node), json.dumps([node, address]))

    def agents(self) -> dict[str, Address]:
        """By node. An agent removes its record when it ends."""
        paths = sorted(self.folder.glob("agents/[!.]*"))
        return dict(filter(None, (_read(path, tuple[str, Address]) for path in paths)))

    def place(self, guest: GuestLocation) -> None:
        write_text(self.folder / "guests" / f"{guest.number}.json", json.dumps(guest))

    def locate(self, number: int) -> GuestLocation | None:
        path = self.folder / "guests" / f"{number}.json"
        if not path.exists():
            with contextlib.suppress(OSError):  # NFS remembers that a name was missing
                os.close(os.open(path.parent, os.O_RDONLY))
        return _read(path, GuestLocation)

    def guests(self) -> list[GuestLocation]:
        """Those whose records can be read, by number."""
        found = (_read(path, GuestLocation) for path in self.folder.glob("guests/[0-9]*.json"))
        return sorted(filter(None, found), key=lambda guest: guest.number)

    def write_roster(self, guests: list[tuple[int, str, int]]) -> None:
        write_text(self.folder / "roster.json", json.dumps(guests))

    def roster(self) -> dict[int, tuple[str, int]]:
        """The name and slots of each guest of a persistent job, by number."""
        guests = _read(self.folder / "roster.json", list[tuple[int, str, int]]) or ()
        return {number: (name, slots) for number, name, slots in guests}

    def log(self, node: str, event: str, **facts: object) -> None:
        event_log.append(self.folder, node, event, **facts)

    def events(self) -> list[dict[str, Any]]:
        found = []
        for path in self.folder.glob("events/*.jsonl"):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # a line may be half written
                    records.convert(event := json.loads(line), _Event)
                    found.append(event)
        return sorted(found, key=lambda event: event["time"])


def new_id() -> str:
    return os.urandom(4).hex()


def user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def claim(job: Job) -> tuple[Job, Ledger]:
    """A new ledger. A batch job may be requeued or run two scripts, so its id can recur."""
    for attempt in itertools.count(1):
        job_ledger = Ledger.of(name := f"{job.id}-{attempt}" if attempt > 1 else job.id)
        job_ledger.create()
        with contextlib.suppress(FileExistsError):
            (job_ledger.folder / "led").mkdir()
            break
    job_ledger.write_job(job := job._replace(id=name, batch_id=job.id))
    return job, job_ledger


def every() -> list[Ledger]:
    return [Ledger(path.parent) for path in sorted(_root().glob("*/job.json"))]


def find(word: str) -> Ledger:
    """The job whose id is WORD, or uniquely starts with it. Torque's 21 stands for 21.server."""
    if (ledger := Ledger.of(word)).folder.is_dir() and word:
        return ledger
    names = [each.folder.name for each in every()]
    start = _folder_name(word)
    fitting = [name for name in names if name.startswith(f"{start}.")]
    fitting = fitting or [name for name in names if len(start) > 3 and name.startswith(start)]
    if len(fitting) != 1:
        close = suggestion(word, fitting or names[-20:]) if names else "`osvhpc ps` lists jobs"
        raise UsageError(f"there is no job {word!r}", close)
    return Ledger(_root() / fitting[0])


def trim() -> None:
    """Once there are too many, forgets the older half of the jobs that have ended."""
    with contextlib.suppress(OSError):
        if len(names := os.listdir(_root())) > _MOST_JOBS:
            folders = sorted((_root() / name for name in names), key=os.path.getmtime)
            for folder in folders[: len(folders) // 2]:
                if not Ledger(folder).agents():
                    shutil.rmtree(folder, ignore_errors=True)
