"""A script that spans two Linux guests is suspended, checkpointed, and taken up by another."""

import os
import shutil
import signal
import subprocess

import pytest

from osvhpc.job.state import ledger, saves
from osvhpc.vm.qemu import GATEWAY
from tests.vm import nfs_server
from tests.vm.harness import OSVHPC, Job, empty, processes_under, wait_until
from tests.vm.progress import await_progress, steps
from tests.vm.test_cloud import at_site

pytestmark = pytest.mark.timeout(900)
SCRIPT = """
    { hostname; echo "$PBS_JOBID"; cat "$PBS_NODEFILE"; findmnt -nt 9p,virtiofs; } >facts
    echo kept >/tmp/on-disk
    mpirun sh -c 'hostname >host-$OMPI_COMM_WORLD_RANK; exec ./steady'
    cat /tmp/on-disk; exit 3
"""


def must(*words):
    done = subprocess.run([*OSVHPC, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_later_job_goes_on_from_a_checkpoint(cloud, programs, tmp_path):
    with nfs_server.serving(tmp_path) as server:
        work = empty(server.export / "work")
        shutil.copy(programs / "steady", work)
        mount = f"{GATEWAY}:{server.export} {server.export} vers=3,nolock,tcp"
        kind = at_site(cloud, server, tmp_path, nfs=[mount])
        words = ("--nodes", "localhost:2", "env", "-C", work, "sh", "-c", SCRIPT)
        vm = "vms_per_node=2,share_by=none,ram=384M"

        def job(name, more):
            options = {"vm": f"{vm},{more}", "verb": "job run", "PBS_JOBID": "7.site"}
            return Job(kind, server.export / name, *words, **options)

        with job("first", "checkpoint=15") as first:
            wait_until(lambda: steps(work) or first.process.poll() is not None)
            await_progress(work, lambda: first.process.poll() is None)
            (name,) = [b.job().id for b in ledger.every() if b.job().cwd == str(first.folder)]
            wait_until(lambda: [save for save in saves.listed() if save.job == name])
            must("suspend", name)
            must("resume", name)
            await_progress(work)
            must("checkpoint", name)
            await_progress(work)
            os.kill(first.process.pid, signal.SIGKILL)
            before = first.process.communicate()[0].decode().split()
            wait_until(lambda: not processes_under(first.folder))
        assert before == [str(step) for step in range(1, len(before) + 1)]

        one, other = ((work / f"host-{rank}").read_text().strip() for rank in range(2))
        assert one != other
        assert (work / "facts").read_text().split() == [one, "7.site", one, other]

        with job("unlike", f"restore={name},vms_per_node=1") as unlike:
            assert "had 2 guests" in unlike.finish()[2]
        with job("later", f"restore={name}") as later:
            await_progress(work, lambda: later.process.poll() is None)
            (work / "go").touch()
            status, stdout, stderr = later.finish()
    *after, last = stdout.decode().split()
    assert (status, last, stderr) == (3, "kept", "")
    assert 1 < int(after[0]) <= len(before) + 1
    assert after == [str(step) for step in range(int(after[0]), steps(work) + 1)]
