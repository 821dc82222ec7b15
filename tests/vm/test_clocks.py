"""A guest's clocks across a save. Each reading must lie between two of the host's own."""

import json
import subprocess
import time
from pathlib import Path

import pytest

from osvhpc.core import places
from tests.vm.harness import OSVHPC, Job

pytestmark = pytest.mark.long
PAUSE = 10
TOLERANCE = 2
"""Seconds. The date is set by a request, which takes a while to arrive."""


class Reading:
    def __init__(self, job):
        self.earliest = time.time()
        (job.folder / "ask").touch()
        job.await_files("answer")
        self.latest = time.time()
        self.date, self.monotonic = map(float, (job.folder / "answer").read_text().split())
        (job.folder / "answer").unlink()
        assert self.earliest - TOLERANCE < self.date < self.latest + TOLERANCE


def assert_monotonic_clock_ran(before, after, *, least, paused=0):
    most = after.latest - before.earliest - paused
    assert 0.95 * least <= after.monotonic - before.monotonic <= 1.05 * most


def test_the_date_is_right_and_the_monotonic_clock_skips_the_pause(osv, programs, tmp_path):
    with Job(osv, tmp_path, "-np", 1, programs / "clocks", vm="ram=256M") as job:
        first = Reading(job)
        records = (json.loads(path.read_text()) for path in Path(places.jobs()).glob("*/job.json"))
        (name,) = [record["id"] for record in records if record["cwd"] == str(tmp_path)]
        for _ in range(2):
            subprocess.run([*OSVHPC, "suspend", name], check=True)
            time.sleep(PAUSE)
            subprocess.run([*OSVHPC, "resume", name], check=True)
            resumed = Reading(job)
            assert_monotonic_clock_ran(first, resumed, least=0, paused=PAUSE)
            time.sleep(2)
            first = Reading(job)
            assert_monotonic_clock_ran(resumed, first, least=first.earliest - resumed.latest)
        assert job.finish() == (0, b"", "")
