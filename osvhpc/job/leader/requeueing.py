"""Runs one allocation of a job with `requeue=true`, as the parent of its leader.

Shortly before the wall time, or in a preempted job's grace time, it saves the running launch, kills
the script, and asks for another allocation. That one starts from the script's last mark, and
restores the launch. After a crash the same happens, with the last periodic save.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import shutil
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from osvhpc.batch.allocation import Allocation
from osvhpc.batch.requeue import grace_time, queueing, statements
from osvhpc.batch.submit import wrapper
from osvhpc.batch.submit.to_slurm import running
from osvhpc.core import processes, records
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import write_text
from osvhpc.job.snapshot import coordinator
from osvhpc.job.state import preemption, saves
from osvhpc.job.state.ledger import Ledger

FORMAT = 1
MOST_ALLOCATIONS = 100
_RECORD = "requeue.json"
_USUAL_MARGIN, _POLL_SECONDS = 600, 0.5
_NOTICING_SECONDS = 60


class Start(NamedTuple):
    """What an allocation starts from."""

    number: int = 1
    job: str = ""
    """Its ledger's name. A requeued job keeps its id, but gets a new ledger."""
    line: int = 0
    state: str = ""
    save: str = ""
    """The job whose save the first launch restores."""


def margin(seconds: int) -> float:
    """How long before the end of an allocation of SECONDS its last save begins."""
    return min(seconds / 3, max(_USUAL_MARGIN, seconds / 50))


def _marks(job: str) -> Path:
    return Ledger.of(job).folder / "marks"


def _is_first_launch(job: str, mark: statements.Mark, until: float) -> bool:
    """Whether the statement of MARK had started ranks at most once by UNTIL. It is run again from
    its start, so no later launch of it could be restored."""
    events = [each for each in Ledger.of(job).events() if each["time"] <= until]
    starts = Counter(each["guest"] for each in events if each.get("phase") == "start")
    with contextlib.suppress(ValueError):
        starts -= Counter(json.loads(line)["guest"] for line in mark.starts)
    return max(starts.values(), default=0) <= 1


def _last_mark(job: str) -> Path:
    """A launcher may notice a lost node before the leader does, and the script then runs on. Its
    last launch is not done if it failed just before the job did."""
    events = Ledger.of(job).events()
    starts = [each["time"] for each in events if each.get("phase") == "start"]
    failures = [each["time"] for each in events if each["event"] == "failure"]
    for ended, path in statements.failures(_marks(job)) if starts and failures else ():
        has_launched = (mark := statements.read(path)) and len(mark.starts) < len(starts)
        if has_launched and ended >= max(starts[-1], failures[0] - _NOTICING_SECONDS):
            return path
    return _marks(job) / statements.MARK


def following(last: Start, job: str) -> Start:
    """Where the allocation that began with LAST has got to, as the start of JOB."""
    folder, start = _marks(last.job), last._replace(number=last.number + 1, job=job)
    first, mark = map(statements.read, (folder / statements.FIRST, path := _last_mark(last.job)))
    old, new = Ledger.of(last.job).folder, Ledger.of(job).folder
    if first and mark:
        save = last.save if mark.line == last.line else ""
        if own := saves.of(last.job):
            # Files' times, as both are the file server's.
            is_newer = own.folder.stat().st_mtime >= path.stat().st_mtime
            fits = own.restartable and _is_first_launch(last.job, mark, own.saved_at)
            save = last.job if is_newer and fits else ""
        start = start._replace(line=mark.line, state=statements.state(first, mark), save=save)
    state = start.state
    for part in ("shims", "bin"):  # a script that has changed PATH has these in it
        state = state.replace(f"{old}/{part}", f"{new}/{part}")
    return start._replace(state=state)


def _next_ledger(job: str) -> str:
    """The name that the leader will claim."""
    names = itertools.chain([job], (f"{job}-{n}" for n in itertools.count(2)))
    return next(name for name in names if not (Ledger.of(name).folder / "led").exists())


def _forget(job: str) -> None:
    with contextlib.suppress(OsvhpcError, OSError):
        if job and (save := saves.of(job)) and save.periodic:
            saves.delete(job)


class Run:
    def __init__(
        self, given: Allocation, task: wrapper.Task, notify: Callable[[str], None]
    ) -> None:
        self.given, self.task, self.notify = given, task, notify
        self.first_job = task.continues or given.id
        self.record = Ledger.of(self.first_job).folder / _RECORD
        self.start = Start(job=_next_ledger(given.id))
        # Slurm uses its ids again, so an old record may be another job's.
        is_new = given.system == "slurm" and os.environ.get("SLURM_RESTART_COUNT", "0") == "0"
        if self.record.exists() and not is_new:
            with records.reading(self.record, "submit the job anew"):
                fields = records.versioned(self.record.read_bytes(), self.record, FORMAT)
                last = records.named_tuple(fields, Start)
            self.start = following(last, self.start.job)
            for job in {last.job, last.save} - {self.start.save}:
                _forget(job)
            saved = ", with its saved ranks" * bool(self.start.save)
            notify(f"allocation {self.start.number} goes on at line {self.start.line or 1}{saved}")
        self.marks = _marks(self.start.job)
        self.is_cut = False
        self._over, self._is_due = threading.Event(), threading.Event()
        self._slurm_id = queueing.slurm_id(given, os.environ)
        self._watch = grace_time.Watch(self._slurm_id) if given.system == "slurm" else None
        self._is_ending = False

    def prepare(self, path: Path) -> list[str]:
        """Writes the script to PATH, and gives the flags that its job needs besides."""
        start, ledger = self.start, Ledger.of(self.start.job)
        ledger.create()
        shutil.rmtree(self.marks, ignore_errors=True)
        self.marks.mkdir(0o700)
        text, events = self.task.script or "", ledger.folder / "events"
        preempted = grace_time.condition(self._slurm_id) if self._watch else "((0))"
        statements.write(path, text, self.marks, events, start.line, start.state, preempted)
        if self._watch:
            preemption.expect(ledger)
        write_text(self.record, json.dumps({"format": FORMAT, **start._asdict()}))
        return [f"--vm=restore={start.save}"] if start.save else []

    async def _save_or_hold(self) -> bool:
        """Whether the job has come to where it can be cut: a save, or a mark."""
        held, ledger = self.marks / statements.HELD, Ledger.of(self.start.job)
        shown: set[str] = set()
        while not held.exists() and not self._over.is_set():
            mark = statements.read(self.marks / statements.MARK)
            try:
                if mark and not _is_first_launch(self.start.job, mark, time.time()):
                    raise OsvhpcError(
                        f"line {mark.line} has several launches, and only its first can be saved"
                    )
                saving = asyncio.create_task(coordinator.save(ledger, "checkpoint", periodic=True))
                while not (saving.done() or held.exists() or self._over.is_set()):
                    await asyncio.wait([saving], timeout=_POLL_SECONDS)
                if saving.done():
                    saving.result()
                    if mark and _is_first_launch(self.start.job, mark, time.time()):
                        return True
            except (OsvhpcError, OSError) as error:
                if mark and str(error) not in shown and not self._over.is_set():
                    self.notify(f"the allocation is about to end, and there is no save: {error}")
                    shown.add(str(error))
            await asyncio.sleep(_POLL_SECONDS)
        return held.exists()

    def _await_preemption(self, watch: grace_time.Watch) -> None:
        if watch.wait():
            preemption.answer(Ledger.of(self.start.job), preemption.PREEMPTED)
            self.notify("the job has been preempted")
            self._is_due.set()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGTERM:
            self._is_ending = True
            preemption.answer(Ledger.of(self.start.job), preemption.ENDING)

    def _cut_after(self, seconds: float | None) -> None:
        self._is_due.wait(seconds)
        if self._over.is_set():
            return
        (self.marks / statements.HOLD).touch()
        if not asyncio.run(self._save_or_hold()):
            return
        mark = statements.read(self.marks / statements.MARK)
        if mark and mark.pid in processes.descendants(os.getpid()):
            self.is_cut = True
            # The shell goes first, and by SIGKILL: its traps are for the job's real end.
            for pid in [mark.pid, *processes.descendants(mark.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def _has_progressed(self) -> bool:
        reached = following(self.start, self.start.job)
        first_line = next((n for n, _ in statements.split(self.task.script or "") if n), 0)
        has_moved = reached.line > max(self.start.line, first_line)
        return has_moved or reached.save == self.start.job

    def _come_back(self, wrapper_text: str, *, is_preempted: bool) -> None:
        if not is_preempted and not self._has_progressed():
            raise OsvhpcError(
                "the job has made no progress in this allocation, so it is not requeued",
                "mend what stopped it, or ask for a longer wall time",
            )
        if self.start.number >= MOST_ALLOCATIONS:
            raise OsvhpcError(
                f"the job has had {MOST_ALLOCATIONS} allocations, so it is not requeued",
                "`osvhpc ps` shows its save",
            )
        if not (again := self.task.resubmission):
            self.notify("the job is requeued")
            queueing.requeue(self.given)
            return
        path = self.marks / "next" / self.task.name
        path.parent.mkdir()
        task = self.task._replace(continues=self.first_job)
        path.write_bytes(os.fsencode(wrapper.with_task(wrapper_text, task)))
        job = queueing.resubmit(self.given, path, again, self.start.number + 1)
        self.notify(f"the job goes on as {job}")

    def run(self, command: Sequence[str], env: Mapping[str, str], wrapper_text: str) -> int | None:
        """The status of a job that is over, or None for one that will go on."""
        try:
            seconds = queueing.seconds_left(self.given, env)
        except OsvhpcError as error:
            seconds = None
            self.notify(f"the job's wall time is not known, so no save precedes it: {error}")
        wait = seconds - margin(seconds) if seconds else None
        threading.Thread(target=self._cut_after, args=[wait], daemon=True).start()
        if self._watch:
            threading.Thread(target=self._await_preemption, args=[self._watch], daemon=True).start()
        status = running.run(command, env, self._on_signal)
        self._over.set()
        is_preempted = False
        if self._watch:
            self._watch.close()
            # The notice ends whatever the script runs under srun, and perhaps the script with it.
            # After a SIGTERM, Slurm has decided: it requeues the job, or that has been cancelled.
            may_be = bool(status) and not self._is_ending
            is_preempted = may_be and grace_time.is_running(self._slurm_id)
        events = Ledger.of(self.start.job).events()
        has_failed = any(each["event"] == "failure" for each in events)
        is_lost = (has_failed and status == OsvhpcError.status) or is_preempted
        if self.is_cut or is_lost:
            self._come_back(wrapper_text, is_preempted=is_preempted)
            return None
        if not status:
            _forget(self.start.job)
            _forget(self.start.save)
        return status
