"""What sampling costs, as a share of a job's CPU time.

Two runs of a busy job differ by more than that. So a sample's cost is taken from a job that
sleeps, with frequent samples and with none, and is set against a job with one busy rank.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from osvhpc.core import processes
from osvhpc.core.config import settings
from osvhpc.core.errors import OsvhpcError
from osvhpc.guests import toolchain
from osvhpc.job.node import presence
from osvhpc.job.state import ledger
from osvhpc.job.state.ledger import Ledger
from osvhpc.telemetry import status, usage

_FREQUENT, _NEVER = 0.5, 100_000_000
_SETTLING_SECONDS = 1


class Cost(NamedTuple):
    guest: str
    samples: int
    sample_cpu_seconds: float
    """For one sample, in the agent and the guest together."""
    interval: float
    job_cpu_seconds: float
    """What the busy job uses in one interval."""

    @property
    def share(self) -> float:
        return self.sample_cpu_seconds / self.job_cpu_seconds


@contextlib.contextmanager
def _running(words: list[str], folder: Path, interval: float) -> Iterator[tuple[Ledger, list[int]]]:
    """The job's ledger and processes, once its rank has started."""
    command = [sys.executable, "-m", "osvhpc", "exec", "--vm", "vcpus=1", *words]
    env = os.environ | {"OSVHPC_SAMPLE_INTERVAL": f"{interval:f}"}
    books = []
    with subprocess.Popen(
        command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as job:
        try:
            assert job.stdout
            started = job.stdout.readline()
            books = [book for book, it in status.readable(ledger.every()) if it.cwd == str(folder)]
            if not started or not books:
                raise OsvhpcError("the job to be measured did not start", "see `osvhpc doctor`")
            agents = [agent.pid for agent in presence.survey(books[:1])[0]]
            time.sleep(_SETTLING_SECONDS)
            yield books[0], [job.pid, *agents, *processes.descendants(agents[0])]
        finally:
            job.terminate()
            job.wait()
            for book in books:
                shutil.rmtree(book.folder, ignore_errors=True)


def _watch(words: list[str], folder: Path, interval: float, seconds: float) -> tuple[float, int]:
    """The CPU time that a job's processes use in SECONDS, and the samples taken meanwhile."""
    with _running(words, folder, interval) as (book, pids):

        def reading() -> tuple[float, int]:
            count = max((each["sample"] for each in usage.records(book, [])), default=0)
            return sum(map(processes.cpu_seconds, pids)), count

        before = reading()
        time.sleep(seconds)
        after = reading()
    return after[0] - before[0], after[1] - before[1]


def measure(guest: str, seconds: float = 5) -> Cost:
    """GUEST is "osv" or "linux". Each of three jobs is watched for SECONDS."""
    interval = settings.load().sample_interval
    with tempfile.TemporaryDirectory(prefix="osvhpc-bench-") as name:
        folder = Path(name).resolve()
        program = folder / "steady"
        toolchain.compile_with([Path(__file__).parent / "programs/steady.c", "-o", program])
        words = ["--guest", guest, str(program)]
        quiet, _ = _watch([*words, "sleep"], folder, _NEVER, seconds)
        sampled, samples = _watch([*words, "sleep"], folder, _FREQUENT, seconds)
        busy, _ = _watch(words, folder, interval, seconds)
    if not samples:
        raise OsvhpcError(f"no sample was taken within {seconds:g} s", "measure for longer")
    return Cost(guest, samples, (sampled - quiet) / samples, interval, busy / seconds * interval)
