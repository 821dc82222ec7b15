"""Suspending and resuming. Whatever goes wrong on the way, the job and its last save survive."""

import asyncio
import json
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from osvhpc.core import places
from osvhpc.job.protocol.common import Done
from osvhpc.job.protocol.snapshot import Checked, SaveGuests, StopGuests
from osvhpc.job.state import saves
from osvhpc.job.state.ledger import Ledger
from osvhpc.net import messages
from osvhpc.vm import qemu, state
from osvhpc.vm.machine import Machine
from osvhpc.vm.process import Process
from osvhpc.vm.spec import MachineSpec
from tests.guests import BUILTIN
from tests.vm.harness import OSVHPC, Job, processes_under, wait_until
from tests.vm.progress import assert_whole, await_progress, steps


class Steady(Job):
    def __init__(self, kind, programs, folder, vm=""):
        super().__init__(kind, folder, "-np", 2, programs / "steady", vm=f"ram=256M,{vm}")

    def __enter__(self):
        self.progress()
        records = (json.loads(path.read_text()) for path in Path(places.jobs()).glob("*/job.json"))
        (self.id,) = [record["id"] for record in records if record["cwd"] == str(self.folder)]
        self.saves = Path(places.saves(), self.id)
        return self

    def progress(self):
        await_progress(self.folder, lambda: self.process.poll() is None)

    def steer(self, verb):
        return subprocess.run([*OSVHPC, verb, self.id], capture_output=True, text=True)

    def must(self, verb):
        done = self.steer(verb)
        assert done.returncode == 0, done.stderr

    def qemus(self):
        return [line for line in processes_under(self.folder).values() if "qemu-system" in line]

    def assert_ends_whole(self):
        self.progress()
        status, stdout, stderr = self.finish()
        assert (status, stderr) == (0, "")
        assert_whole(self.folder, stdout.decode())


@pytest.mark.parametrize("vm", ["", "vms_per_node=2", "vms_per_node=2,unclot=true"])
def test_a_job_goes_on_as_if_undisturbed(osv, programs, tmp_path, vm):
    with Steady(osv, programs, tmp_path, vm) as job:
        assert len(job.qemus()) == (2 if vm else 1)
        for _ in range(2):
            job.must("suspend")
            assert not job.qemus()
            assert "is suspended" in job.steer("suspend").stderr
            job.must("resume")
            job.progress()
        assert "is not suspended" in job.steer("resume").stderr
        assert not job.saves.exists()
        job.assert_ends_whole()


def test_a_damaged_save_is_refused_and_can_be_put_back(osv, programs, tmp_path):
    with Steady(osv, programs, tmp_path) as job:
        job.must("suspend")
        for pattern in ("*/*.state", "*/*.ram.*.pages"):
            (file,) = job.saves.glob(pattern)
            good = file.read_bytes()
            changed = good[:-1] + bytes([good[-1] ^ 1])
            for bad, words in ((good[:-1], "is cut off"), (changed, "has changed")):
                file.write_bytes(bad)
                refused = job.steer("resume")
                assert (refused.returncode, job.qemus()) == (125, [])
                assert f"{file} {words}" in refused.stderr
            file.write_bytes(good)
        job.must("resume")
        job.assert_ends_whole()


def test_a_kill_during_a_save_costs_nothing(osv, programs, tmp_path):
    async def vanish_once_all_has_stopped(phase):
        (agent,) = Ledger.of(job.id).agents().values()
        with await messages.call(agent, SaveGuests(phase, saves.begin(job.id))) as connection:
            await messages.receive(connection, Checked)
            await messages.ask(connection, StopGuests(disks=False), Done)

    with Steady(osv, programs, tmp_path) as job:
        for phase in ("suspend", "stop"):
            asyncio.run(vanish_once_all_has_stopped(phase))
        job.progress()
        wait_until(lambda: not list(job.saves.glob("*")))
        job.assert_ends_whole()


def test_a_full_disk_costs_nothing(osv, programs, tmp_path):
    with Steady(osv, programs, tmp_path) as job:
        agent, limit = job.agent, resource.RLIMIT_FSIZE
        before = resource.prlimit(agent, limit, (1 << 20, resource.RLIM_INFINITY))
        refused = job.steer("suspend")
        assert refused.returncode == 125
        assert "cannot write" in refused.stderr
        assert not list(job.saves.glob("*"))
        job.progress()
        resource.prlimit(agent, limit, before)
        job.must("suspend")
        job.must("resume")
        job.assert_ends_whole()


def test_a_suspended_job_can_be_ended(osv, programs, tmp_path):
    with Steady(osv, programs, tmp_path) as job:
        job.must("suspend")
        os.kill(job.process.pid, signal.SIGKILL)
        wait_until(lambda: not processes_under(tmp_path))
        assert "has ended" in job.steer("resume").stderr


def test_a_device_that_cannot_be_saved_is_named_before_anything_stops(programs, tmp_path):
    with Steady(BUILTIN, programs, tmp_path, "share_by=9p") as job:
        before, refused = steps(tmp_path), job.steer("suspend")
        assert refused.returncode == 125
        assert "9p" in refused.stderr
        events = Path(places.jobs(), job.id).glob("events/*")
        assert not any('"suspend"' in path.read_text() for path in events)
        job.assert_ends_whole()
        assert steps(tmp_path) > before


@pytest.mark.parametrize("part", ["QEMU", "CPU", "accelerator"])
def test_a_state_from_an_unlike_machine_is_refused(tmp_path, part):
    async def check():
        program = qemu.find_qemu("qemu-system-x86_64")
        machine = Machine(Process(MachineSpec(program, "tcg", 1, 32 << 20, 1), tmp_path, "secret"))
        try:
            await machine.attach()
            await state.require_alike(machine, own := await state.identity(machine))
            with pytest.raises(
                state.StateError, match=f"unlike {part} .other, and here {own[part]}"
            ):
                await state.require_alike(machine, own | {part: "other"})
        finally:
            await machine.close()

    asyncio.run(check())
