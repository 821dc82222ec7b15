"""Sockets and messages between guests that share no memory."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from osvhpc.core import places
from tests.vm.harness import OSVHPC, Job, lines, processes_under, run
from tests.vm.test_jobs import boots

APART = "vms_per_node=2,unclot=false,ram=256M"


def test_socket_calls_give_what_linux_gives(osv, programs, tmp_path):
    words = ("--tag-output", "-np", 2, programs / "streams", "calls")
    guest = run(osv.command("mpirun", *words, "100.64.", vm=APART), tmp_path, osv.environment())
    bare = run(["mpirun", *words, "127."], tmp_path)
    assert (guest.status, bare.status, len(boots(tmp_path))) == (0, 0, 2), guest.stderr
    assert lines(guest.stdout) == lines(bare.stdout)


class Flow(Job):
    """Two guests exchange messages of all sizes, and check each byte."""

    def __init__(self, kind, programs, folder, vm=""):
        words = ("--oversubscribe", "-np", 2, programs / "streams", "flow")
        super().__init__(kind, folder, *words, vm=f"{APART},{vm}")

    def progress(self):
        (self.folder / "ready").unlink(missing_ok=True)
        self.await_files("ready")

    def steer(self, verb):
        records = (json.loads(path.read_text()) for path in Path(places.jobs()).glob("*/job.json"))
        (name,) = [record["id"] for record in records if record["cwd"] == str(self.folder)]
        subprocess.run([*OSVHPC, verb, name], check=True, capture_output=True)

    @property
    def switch(self):
        names = {pid: Path(f"/proc/{pid}/comm") for pid in processes_under(self.folder)}
        (pid,) = [pid for pid, name in names.items() if name.read_text() == "osvhpc-switch\n"]
        return pid

    def assert_ends_whole(self):
        self.progress()
        assert self.finish() == (0, b"every byte was right\n" * 2, "")


def test_messages_in_flight_outlive_a_suspension(osv, programs, tmp_path):
    with Flow(osv, programs, tmp_path) as job:
        for _ in range(3):
            job.progress()
            job.steer("suspend")
            job.steer("resume")
        job.assert_ends_whole()


@pytest.mark.long
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_with_iocm_the_switch_polls_on_a_core_that_no_vcpu_has(quick_guest, programs, tmp_path):
    with Flow(quick_guest, programs, tmp_path, "iocm=true") as job:
        job.progress()
        threads = map(int, os.listdir(f"/proc/{job.switch}/task"))
        (poller,) = set(threads) - {job.switch}
        assert os.sched_getaffinity(poller) == {max(os.sched_getaffinity(0))}
        job.assert_ends_whole()


def test_the_end_of_the_switch_ends_the_job(osv, programs, tmp_path):
    with Flow(osv, programs, tmp_path) as job:
        job.progress()
        os.kill(job.switch, signal.SIGKILL)
        _, stderr = job.process.communicate(timeout=120)
        assert job.process.returncode
        assert b"the job's switch on" in stderr
