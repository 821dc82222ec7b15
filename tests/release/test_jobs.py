"""Job records and saves that the release left."""

import contextlib
import json
import os
import signal
from pathlib import Path

import pytest

from tests.release.test_stores import assert_same_answers
from tests.vm.harness import Job, Kind, processes_under, wait_until
from tests.vm.progress import await_progress


def start(installed, folder, *words, **options):
    class Installed(Kind):
        def command(self, *words, vm=""):
            return [installed.bin / "osvhpc", *super().command(*words, vm=vm)[3:]]

    return Job(Installed("installed", options.pop("flags", ())), folder, *words, **options)


def kill(job):
    """As the batch system does at the end of the wall time."""
    for pid in processes_under(job.folder):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not processes_under(job.folder))


def test_job_records(installed, with_osv, programs):
    name = os.fsdecode(b"gr\xc3\xb6\xc3\x9fe \xff")
    script = f"mpirun -np 2 {programs / 'ranks'} sum; exit 3"
    words = ("--name", name, "--nodes", "localhost:2", "sh", "-c", script)
    installed("osvhpc", "job", "run", *words, status=3, OSVHPC_SAMPLE_INTERVAL=0.2)
    (job,) = json.loads(installed("osvhpc", "ps", "--all", "--json"))
    assert (job["name"], job["status"]) == (name, 3)
    assert_same_answers(installed, ["ps", "--all"], ["ps", job["id"]])
    installed("osvhpc", "report", job["id"], "-o", "report.html")
    assert all(word in Path("report.html").read_text() for word in (job["id"], "ranks", "boot"))
    assert job["id"] in installed("osvhpc", "gc", "--older-than", 0)
    assert json.loads(installed("osvhpc", "ps", "--all", "--json")) == []


def test_the_save_of_a_suspended_job(installed, with_osv, programs, tmp_path):
    """Only the job itself could go on from this one, and it has been killed."""
    with start(installed, tmp_path / "job", "-np", 2, programs / "steady") as job:
        await_progress(job.folder, lambda: job.process.poll() is None)
        (status,) = json.loads(installed("osvhpc", "ps", "--json"))
        installed("osvhpc", "suspend", status["id"])
        kill(job)
    shown = installed("vmgr", "show", "suspended")
    assert status["id"] in shown
    installed.upgrade()
    assert installed("vmgr", "show", "suspended") == shown
    installed("vmgr", "delete", "suspended", status["id"])
    assert not list(tmp_path.glob("home/store/saves/*"))


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_checkpoint_is_restored(installed, cloud, tmp_path):
    """The guest still runs the release's runtime, on the release's virtual hardware."""
    script = """
        echo kept >/tmp/on-disk; step=0
        while [ $step -lt 60 ]; do echo $((step += 1)); sleep 1; done
        cat /tmp/on-disk; cat /sys/class/dmi/id/sys_vendor; exit 3
    """
    # With no host folders, the jobs' working folders must be made in the guest.
    folders = [str(tmp_path / name) for name in ("first", "later")]
    (metadata := tmp_path / "user-data").write_text(
        "#cloud-config\n" + json.dumps({"bootcmd": [["mkdir", "-p", *folders]]})
    )

    def job(name, more=""):
        words = ("--nodes", "localhost:1", "sh", "-c", script)
        vm = f"share_by=none,ram=384M,metadata={metadata},{more}"
        return start(installed, tmp_path / name, *words, flags=cloud.flags, verb="job run", vm=vm)

    with job("first") as first:
        assert first.process.stdout.readline() == b"1\n", first.process.communicate()
        (status,) = json.loads(installed("osvhpc", "ps", "--json"))
        installed("osvhpc", "checkpoint", status["id"])
        kill(first)
    installed.upgrade()
    with job("later", f"restore={status['id']}") as later:
        code, stdout, stderr = later.finish()
    *steps, kept, vendor = stdout.decode().split() or ["", ""]
    assert (code, stderr, kept, vendor) == (3, "", "kept", "QEMU")
    assert int(steps[0]) > 1
    assert steps == [str(step) for step in range(int(steps[0]), 61)]
