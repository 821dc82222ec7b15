"""A job goes on under a new launcher, after every process of the old one is gone."""

import asyncio
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from osvhpc.core.errors import OsvhpcError
from osvhpc.job.snapshot import coordinator
from osvhpc.job.state import saves
from tests.guests import PROGRAMS
from tests.vm.harness import OSVHPC, Job, wait_until
from tests.vm.restarts import MPI4PY, STEPS, Restless, must, needs_mpi4py, steer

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


@pytest.mark.long
@pytest.mark.timeout(3 * 3600)
@needs_mpi4py
@pytest.mark.skipif(os.geteuid() != 0, reason="giving a launch a node of its own needs root")
def test_mpi4py_on_one_node_after_another(osv, tmp_path):
    """It needs no batch system, and so is quick enough for the lab node."""
    (script := tmp_path / "script.py").write_text(MPI4PY)
    script.chmod(0o755)
    boot = 'hostname "$0"; ip link set lo up; exec "$@"'
    with Restless(osv, script, tmp_path, 7, OMPI_MCA_mpi_yield_when_idle="1") as job:
        first = None
        for number in range(4):
            node = ["unshare", "--uts", "--net", "--ipc", "sh", "-ec", boot, f"n{number}"]
            job.start(f"restore={first}" if first else "", before=node)
            job.reach((2 * number + 1) * STEPS if number < 3 else 1)
            assert [guest.node for guest in job.ledger.guests()] == [f"n{number}"]
            if number == 3:
                break
            first = first or job.id
            there = ["nsenter", "-t", str(job.process.pid), "--uts", "--net"]
            subprocess.run([*there, *OSVHPC, "checkpoint", job.id], check=True)
            job.reach((2 * number + 2) * STEPS)
            job.kill()
            wait_until(lambda: not [*tmp_path.glob("osvhpc-*/job-*")])  # the next node has none
        assert saves.latest(first).guests[0]["machine"]["accel"] == os.environ["OSVHPC_ACCEL"]
        job.assert_ends_whole()


def test_a_rank_that_has_yet_to_load_mpi_is_not_saved(osv, programs, tmp_path, monkeypatch):
    monkeypatch.setattr(coordinator, "_PATIENCE_SECONDS", 0)
    (script := tmp_path / "late").write_text(
        f'#!/bin/sh\necho; read line <../gate; exec {programs}/restless "$@"\n'
    )
    script.chmod(0o755)
    os.mkfifo(gate := tmp_path / "gate")
    with Restless(osv, script, tmp_path, 2, ranks=1) as job:
        job.start()
        job.reach(1)
        with pytest.raises(OsvhpcError, match="rank 0 has not yet called MPI_Init"):
            asyncio.run(coordinator.save(job.ledger, "stop"))
        gate.write_text("\n")
        job.reach(STEPS)
        job.start(f"restore={job.stop()}")
        job.reach(1)
        gate.unlink()
        gate.write_text("\n")
        job.assert_ends_whole()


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


def test_a_connection_to_the_outside_is_refused_at_the_save(osv, programs, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with Job(osv, tmp_path, programs / "caller", port, verb="exec", vm="ram=256M") as job:
            job.await_files("connected")
            (shown,) = [e for e in json.loads(must("ps", "--json")) if e["cwd"] == str(tmp_path)]
            refused = steer("checkpoint", shown["id"], "--stop")
            assert f"connected to 127.0.0.1:{port}, outside the job" in refused.stderr
            assert (job.finish(), saves.of(shown["id"])) == ((0, b"", ""), None)
