"""A job goes on under a new launcher, after every process of the old one is gone."""

import json
import os
import random
import re
import resource
import socket
import subprocess
import time
from pathlib import Path

import pytest

from osvhpc.job.state import saves
from tests.guests import PROGRAMS
from tests.vm.harness import Job, wait_until
from tests.vm.restarts import STEPS, Restless, must, steer

pytestmark = pytest.mark.timeout(900)
OTHER_MPIS = [Path(p) for p in os.environ.get("OSVHPC_TEST_MPI", "").split(":") if p]


def disturb(job):
    """Stops it. Then saves its successor, lets that run on, and kills it."""
    job.start()
    job.reach(STEPS // 2)
    first = job.stop()
    job.start(f"restore={first}", mode="wb")  # as with >out
    job.reach(STEPS + 5)
    must("checkpoint", second := job.id)
    assert {first, second} & {save.job for save in saves.listed()} == {second}
    job.reach(2 * STEPS)
    later = job.results()[0]
    job.kill()
    job.start(f"restore={first}")
    aside = re.search(r"the later ones are in (\S+)", job.assert_ends_whole())[1]
    assert Path(f"{aside}{job.work}/rank-0/7/field").read_bytes() == later["rank-0/7/field"][1]


def test_a_job_is_stopped_killed_and_restored(quick_guest, programs, tmp_path):
    with Restless(quick_guest, programs / "restless", tmp_path, 3, "children", ranks=3) as job:
        disturb(job)


@pytest.mark.long
@pytest.mark.parametrize("vm", ["vms_per_node=2", "vms_per_node=2,unclot=true"])
def test_several_guests_on_a_node(osv, programs, tmp_path, vm):
    with Restless(osv, programs / "restless", tmp_path, 3, ranks=4, vm=f"ram=256M,{vm}") as job:
        disturb(job)


@pytest.mark.long
@pytest.mark.parametrize("prefix", OTHER_MPIS, ids=lambda prefix: prefix.name)
def test_another_mpi(osv, prefix, tmp_path):
    libraries = (f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi")
    build = ["cc", PROGRAMS / "restless.c", f"-I{prefix}/include", *libraries]
    subprocess.run([*build, "-o", tmp_path / "restless"], check=True)
    env = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "FI_PROVIDER": "tcp"}
    env["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
    with Restless(osv, tmp_path / "restless", tmp_path, 3, ranks=3, **env) as job:
        disturb(job)


def test_a_restore_that_would_be_wrong_is_refused_and_touches_nothing(osv, programs, tmp_path):
    with Restless(osv, programs / "restless", tmp_path, 2) as job:
        job.start("checkpoint=1")
        job.reach(STEPS)
        wait_until(lambda: saves.of(job.id))
        saved, running, words = job.id, job.process, job.words

        def refusal(*changed):
            before, job.words = job.results(), list(changed or words)
            job.start(f"restore={saved}")
            stderr = job.process.communicate()[1]
            assert (job.process.returncode in (2, 125), job.results()) == (True, before)
            return stderr

        job.start(f"restore={saved}")
        assert f"job {saved} is still running" in job.process.communicate()[1]
        job.process = running
        job.kill()
        (shown,) = json.loads(must("ps", "--json", saved))
        assert f"restore={saved} -np 2 {programs}/restless 2" in shown["save"]["restore"]
        assert shown["save"]["restore"] in must("ps")
        assert "had 2 ranks, and not 1" in refusal("-np", "1", *words[2:])
        assert "ran another command" in refusal(*words, "more")
        times = (status := (path := job.work / "input").stat()).st_atime_ns, status.st_mtime_ns
        path.touch()
        assert f"{path} has changed" in refusal()
        os.utime(path, ns=times)
        job.words = words
        job.start(f"restore={saved}")
        job.assert_ends_whole()
        assert not saves.of(saved), "no job has a use for a periodic save once this has succeeded"


@pytest.mark.long
def test_a_full_disk_or_a_kill_never_costs_the_last_save(osv, programs, tmp_path):
    with Restless(osv, programs / "restless", tmp_path, 3) as job:
        job.start()
        job.reach(STEPS // 2)
        must("checkpoint", saved := job.id)
        good = saves.find(saved).folder
        job.reach(STEPS + 5)
        (agent,) = (int(each.name.removeprefix("job-")) for each in tmp_path.glob("osvhpc-*/job-*"))
        before = resource.prlimit(agent, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        assert "cannot write" in steer("checkpoint", saved, "--stop").stderr
        resource.prlimit(agent, resource.RLIMIT_FSIZE, before)
        job.reach(2 * STEPS)
        with job.saving():
            wait_until(lambda: {*good.parent.glob("*/*.pages")} - {*good.glob("*")})
            job.kill()
        job.start(f"restore={saved}")
        wait_until(lambda: "rank-0/7" not in job.results()[0] or job.process.poll() is not None)
        job.kill()
        job.start(f"restore={saved}")
        job.assert_ends_whole()


@pytest.mark.long
@pytest.mark.timeout(4 * 3600)
def test_saves_at_random_moments(quick_guest, programs, tmp_path):
    count, chance = int(os.environ.get("OSVHPC_TEST_SAVES", "100")), random.Random(15)
    with Restless(quick_guest, programs / "restless", tmp_path, 3 * count + 1, "children") as job:
        job.start()
        job.reach(1)
        first = job.id
        for number in range(count):
            job.allow(3 * number + 3)
            job.reach(min(job.steps() + chance.randrange(1, STEPS), (3 * number + 3) * STEPS))
            if chance.random() < 0.3:
                job.stop()
            else:
                must("checkpoint", job.id)
                time.sleep(chance.random())
                job.kill()
            job.start(f"restore={first}")
            job.reach(1)
        job.assert_ends_whole()


def test_a_connection_to_the_outside_is_refused_at_the_save(osv, programs, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with Job(osv, tmp_path, programs / "caller", port, verb="exec", vm="ram=256M") as job:
            job.await_files("connected")
            (shown,) = [e for e in json.loads(must("ps", "--json")) if e["cwd"] == str(tmp_path)]
            refused = steer("checkpoint", shown["id"], "--stop")
            assert f"connected to 127.0.0.1:{port}, outside the job" in refused.stderr
            assert (job.finish(), saves.of(shown["id"])) == ((0, b"", ""), None)
