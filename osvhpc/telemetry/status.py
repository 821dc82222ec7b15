"""A job as it is now: its state, its guests, and what they have used."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from osvhpc.core.errors import OsvhpcError
from osvhpc.job.node import presence
from osvhpc.job.node.presence import Agent, Sign
from osvhpc.job.node.sampling import GUEST_GAUGES
from osvhpc.job.protocol.snapshot import StoppedError
from osvhpc.job.state import ledger, restores
from osvhpc.job.state.ledger import Job, Ledger
from osvhpc.job.state.saves import Save
from osvhpc.telemetry import usage
from osvhpc.telemetry.usage import Record

LIVE = ("starting", "running", "suspended")
_STARTING_SECONDS = 60


class Guest(NamedTuple):
    name: str
    node: str
    kind: str
    state: str
    figures: Record
    phases: dict[str, float]
    """The seconds that it has spent in each, counted when a phase ends."""
    ranks: list[Record]


class Status(NamedTuple):
    job: Job
    ledger: Ledger
    state: str
    exit_status: int | None
    until: float
    """Now, or the last that was heard of it."""
    guests: list[Guest]
    events: list[Record]

    @property
    def seconds(self) -> float:
        return max(self.until - self.job.started, 0)

    @property
    def save(self) -> Save | None:
        """The last that a later job could go on from."""
        found = restores.last_save(self.ledger, self.job.id)
        return found if found and found.restartable else None

    def to_json(self) -> Record:
        job, save = self.job, self.save
        guests = [guest._asdict() for guest in self.guests]
        return {
            **{key: getattr(job, key) for key in ("id", "name", "user", "command", "cwd")},
            "state": self.state,
            "status": self.exit_status,
            "started": job.started,
            "seconds": self.seconds,
            "save": save
            and {"time": save.saved_at, "bytes": save.size, "restore": save.restored_by},
            "nodes": sorted({guest.node for guest in self.guests}),
            "guests": [guest.pop("figures") | guest for guest in guests],
        }


def is_starting(job_ledger: Ledger, job: Job) -> bool:
    """Its record comes a moment before its first agent's."""
    is_new = time.time() - job.started < _STARTING_SECONDS
    return is_new and not any(job_ledger.folder.glob("events/*"))


def _outcome(job: Job, events: list[Record]) -> tuple[str, int | None]:
    """How a job that has no agent left came to its end."""
    kinds = {event["event"] for event in events}
    # Under a launcher that osvhpc did not start, only the ranks' statuses are known.
    last = "job-end" if job.system or "job-end" in kinds else "launch-end"
    statuses = [event["status"] for event in events if event["event"] == last]
    if "stopped" in kinds:
        return "saved", StoppedError.status
    if "failure" in kinds:
        return "failed", next(filter(None, statuses), OsvhpcError.status)
    if not job.system and "guest-end" not in kinds and statuses == [OsvhpcError.status]:
        return "lost", None  # the rank proxies ended so because their agent had died
    if statuses:
        return "ended", next(filter(None, statuses), 0)
    # A launcher that is interrupted may kill the rank proxies before they can report.
    return "ended" if "guest-end" in kinds and not job.system else "lost", None


def _guests(
    job_ledger: Ledger, events: list[Record], alive: set[str], otherwise: str
) -> list[Guest]:
    accounts = dict(usage.replay(usage.records(job_ledger, events)))
    phases: dict[str, dict[str, float]] = {}
    for event in events:
        if event["event"] == "phase":
            spent = phases.setdefault(event["guest"], {})
            spent[event["phase"]] = round(spent.get(event["phase"], 0) + event["seconds"], 6)
    found = []
    for place in job_ledger.guests():
        state = place.state if place.node in alive else otherwise
        account = accounts.get(place.name) or usage.Account()
        figures, ranks = account.figures(), account.ranks()
        if place.node not in alive:
            figures = {name: value for name, value in figures.items() if name not in GUEST_GAUGES}
            ranks = [rank | {"running": False} for rank in ranks]
        spent = phases.get(place.name, {})
        found.append(Guest(place.name, place.node, place.kind, state, figures, spent, ranks))
    return found


def _status(job_ledger: Ledger, job: Job, agents: list[Agent]) -> Status:
    events, exit_status = job_ledger.events(), None
    alive = {agent.node for agent in agents if agent.sign is Sign.ALIVE}
    if alive:
        states = {guest.state for guest in job_ledger.guests() if guest.node in alive}
        state = next((each for each in ("suspended", "running") if each in states), "starting")
    elif not agents and is_starting(job_ledger, job):
        state = "starting"
    else:
        state, exit_status = _outcome(job, events)
        if state == "lost" and any(agent.sign is Sign.SILENT for agent in agents):
            state = "unreachable"
    guests = _guests(job_ledger, events, alive, "lost" if state in LIVE else state)
    heard = (record["time"] for record in [*events, *usage.records(job_ledger, [])])
    until = time.time() if state in LIVE else max(heard, default=job.started)
    return Status(job, job_ledger, state, exit_status, until, guests, events)


def of(word: str) -> Status:
    job_ledger = ledger.find(word)
    return _status(job_ledger, job_ledger.job(), presence.survey([job_ledger], sample=True)[0])


def readable(ledgers: Sequence[Ledger]) -> list[tuple[Ledger, Job]]:
    """One damaged ledger must not hide the others."""
    found = []
    for job_ledger in ledgers:
        try:
            found.append((job_ledger, job_ledger.job()))
        except OsvhpcError:
            continue
    return found


def listing(*, ended: bool) -> list[Status]:
    """The user's live jobs, oldest first, and with ENDED all the others too."""
    jobs = sorted(readable(ledger.every()), key=lambda pair: pair[1].started)
    surveyed = presence.survey([job_ledger for job_ledger, _ in jobs], sample=True)
    found = [
        _status(job_ledger, job, agents)
        for (job_ledger, job), agents in zip(jobs, surveyed, strict=True)
        if ended or agents or is_starting(job_ledger, job)
    ]
    return [status for status in found if ended or status.state in LIVE]
