"""Saves at any moment, and kills and full disks in the middle of saves and restores."""

import asyncio
import contextlib
import os
import random
import subprocess
import time
from pathlib import Path

import pytest

from osvhpc.core import places
from osvhpc.job.snapshot import coordinator
from osvhpc.job.state import saves
from tests.vm.harness import PATIENCE, wait_until
from tests.vm.restarts import STEPS, STOPPED, Restless, must, steer

pytestmark = [pytest.mark.long, pytest.mark.timeout(4 * 3600)]
AHEAD = 20
"""How many rounds a busy job is allowed beyond its present one, so that it never has to wait."""


def run_on(job, steps):
    job.allow(job.steps() // STEPS + AHEAD)
    job.reach(job.steps() + steps)


def test_saves_at_random_moments(quick_guest, programs, tmp_path):
    count, chance = int(os.environ.get("OSVHPC_TEST_SAVES", "100")), random.Random(15)
    with Restless(quick_guest, programs / "restless", tmp_path, 40 * count, "children") as job:
        job.start()
        job.reach(1)
        first, made = job.id, 0
        while made < count:
            run_on(job, chance.randrange(1, 10))
            phase = "stop" if chance.random() < 0.3 else "checkpoint"
            asyncio.run(coordinator.save(job.ledger, phase))
            made += job.steps() < job.allowed * STEPS  # or it may have been idle
            if phase == "stop":
                assert job.wait()[0] == STOPPED
            else:
                run_on(job, chance.randrange(25))
                job.kill()
            job.start(f"restore={first}")
            job.reach(1)
        job.end_early()
        job.assert_ends_whole()


def test_a_kill_never_costs_the_last_save(osv, programs, tmp_path):
    """Each kill comes as soon as a file shows that the work has reached another stage."""
    with Restless(osv, programs / "restless", tmp_path, 400, "children") as job:
        job.start()
        job.reach(STEPS // 2)
        must("checkpoint", first := job.id)

        def kill_at(folder, pattern, begin):
            before, deadline = set(Path(folder).glob(pattern)), time.monotonic() + PATIENCE
            with begin() or contextlib.nullcontext():
                while not set(Path(folder).glob(pattern)) - before:
                    assert time.monotonic() < deadline, pattern
                    time.sleep(0.002)
                job.kill()

        def restore():
            job.start(f"restore={first}")

        replaced = Path(places.store(), "replaced")
        stages = [
            ("*.pages", places.jobs(), "*/guests/*.json"),
            ("*.host", places.jobs(), "*/restores/*/ready.*"),
            ("*.state", replaced, "*"),
            ("*.index", places.jobs(), "*/restores/*/go"),
        ]
        for written, *restoring in stages:
            run_on(job, 25)
            kill_at(places.saves(), f"*/*/{written}", job.saving)
            kill_at(*restoring, restore)
            restore()
            job.reach(1)
        ours = [save for save in saves.listed() if first in (save.job, *save.continues)]
        folders = {*Path(places.saves(), first).glob("*-*")}
        assert folders <= {save.folder for save in ours}, "what the killed saves left is gone"
        job.end_early()
        job.assert_ends_whole()


@pytest.fixture
def disk(tmp_path, guest_home, monkeypatch):
    """A small file system, which has osvhpc's home but for its cache and kernels."""
    if os.geteuid():
        pytest.skip("mounting a file system needs root")
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1G", "none", folder], check=True)
    (folder / "home/store").mkdir(parents=True)
    (guest_home / "cache").mkdir(exist_ok=True)
    for name in ("cache", "store/kernels", "store/linux"):
        (folder / "home" / name).symlink_to(guest_home / name)
    monkeypatch.setenv("OSVHPC_HOME", str(folder / "home"))
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def with_room(disk, room):
    def resize(size):
        subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)

    status = os.statvfs(disk)
    resize((status.f_blocks - status.f_bfree) * status.f_frsize + room)
    try:
        yield
    finally:
        resize("1G")


def test_a_full_disk_never_costs_the_last_save(osv, programs, tmp_path, disk):
    with Restless(osv, programs / "restless", disk, 4, OSVHPC_RUN_DIR=str(tmp_path)) as job:
        job.start()
        job.reach(STEPS // 2)
        must("checkpoint", saved := job.id)
        good = saves.find(saved)
        for number, room in enumerate([0, 100 << 10]):
            job.reach((number + 2) * STEPS)  # where it waits, and so does not need room itself
            with with_room(disk, room):
                refused = steer("checkpoint", saved, "--stop")
            assert (refused.returncode, "No space left" in refused.stderr) == (125, True), refused
            assert (saves.find(saved), [*good.folder.parent.glob("*-*")]) == (good, [good.folder])
        job.kill()
        said = []
        for room in range(0, 1 << 20, 16 << 10):
            with with_room(disk, room):
                job.start(f"restore={saved}")
                wait_until(lambda: job.process.poll() is not None or job.steps() < 2 * STEPS)
            if job.steps() < 2 * STEPS:
                break
            status, stderr = job.wait()
            assert (status, "No space left" in stderr, "Traceback" in stderr) == (125, True, False)
            assert saves.find(saved) == good
            said.append(stderr)
        assert any("cannot put the job's files back" in each for each in said), said
        job.kill()
        job.start(f"restore={saved}")
        job.assert_ends_whole()
