"""Guests that move between a real cluster's nodes while they run."""

import contextlib
import os
import re
import shutil
import signal
import subprocess

import pytest

from osvhpc.bench import foam
from tests.batch.cluster import wait_for
from tests.guests import osv  # noqa: F401
from tests.vm.harness import lines, run
from tests.vm.progress import assert_whole, await_progress

SCRIPT = """#!/bin/sh
#PBS -l nodes=3:ppn=1
cd "$PBS_O_WORKDIR"
mpirun -np 2 /srv/programs/steady
mpirun -np 2 /srv/programs/ranks sum >later
"""


@pytest.fixture
def running(slurm_of_three, osv):  # noqa: F811
    cluster = slurm_of_three
    cluster.configure(kernel=osv.env["OSVHPC_KERNEL"])
    job = cluster.submit(SCRIPT, "-vm", "distro=osv,ram=256M,spare_nodes=1")
    job.await_files("steps-1")
    await_progress(job.folder)
    return cluster, job


@contextlib.contextmanager
def slow_link(cluster, node, rate):
    cluster.shell(f"tc qdisc add dev eth0 root tbf rate {rate} burst 256k latency 20ms", node)
    try:
        yield
    finally:
        cluster.shell("tc qdisc del dev eth0 root", node)


def guests_on(cluster):
    return [len(cluster.pids_of("qemu-system", node)) for node in cluster.nodes]


def switch_off(cluster, node):
    """Kills every process that the job has there."""
    for pid in cluster.pids_of("osvhpc", node) | cluster.pids_of("orted", node):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    cluster.shell("rm -rf /tmp/osvhpc-*", node)


def assert_ends_whole(cluster, job):
    await_progress(job.folder, lambda: job.status() is None)
    (job.folder / "go").touch()
    assert job.ended() == 0, job.describe()
    assert_whole(job.folder, job.stdout)
    assert (job.folder / "later").read_text().count("received") == 2
    cluster.assert_clean()


def test_a_guest_moves_and_moves_again(running):
    cluster, job = running
    assert guests_on(cluster) == [1, 1, 0]
    said = cluster.run("osvhpc", "migrate", job.id, "n2").stdout
    assert ("from n2 to n3" in said, "needs n2" in said) == (True, False)
    assert guests_on(cluster) == [1, 0, 1]
    switch_off(cluster, "n2")
    await_progress(job.folder)
    cluster.run("osvhpc", "suspend", job.id)
    assert guests_on(cluster) == [0, 0, 0]
    cluster.run("osvhpc", "resume", job.id)
    cluster.run("osvhpc", "migrate", job.id, "vn2-1", "--to", "n1")
    assert guests_on(cluster) == [2, 0, 0]
    assert_ends_whole(cluster, job)


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["osvhpc mpirun", "mpirun"])
def test_a_move_in_a_job_with_no_spare_node(slurm_of_three, osv, launcher):  # noqa: F811
    cluster = slurm_of_three
    cluster.configure(kernel=osv.env["OSVHPC_KERNEL"])
    script = SCRIPT.replace("nodes=3", "nodes=2").replace("mpirun", launcher, 1)
    job = cluster.submit(script, "-vm", "distro=osv,ram=256M")
    job.await_files("steps-1")
    said = cluster.run("osvhpc", "migrate", job.id, "n2", "--to", "n1").stdout
    assert guests_on(cluster) == [2, 0, 0]
    if launcher == "mpirun":
        assert "needs n2 until its present ranks end: their launcher cannot be started" in said
    else:
        assert "needs n2" not in said
        switch_off(cluster, "n2")
    assert_ends_whole(cluster, job)


@pytest.mark.long
def test_a_waiting_guest_moves(slurm, osv):  # noqa: F811
    """Its ranks sleep meanwhile, so that this is quick enough for the lab node's one CPU."""
    slurm.configure(kernel=osv.env["OSVHPC_KERNEL"])
    words = ("mpirun", "--oversubscribe", "-np", "2", "/srv/programs/ranks")
    script = f'#PBS -l nodes=2:ppn=1\ncd "$PBS_O_WORKDIR"; {" ".join(words)} wait\n'
    job = slurm.submit(script, "-vm", "distro=osv,ram=256M,spare_nodes=1")
    job.await_files("ready-0", "ready-1")
    assert guests_on(slurm) == [1, 0]
    assert "from n1 to n2" in slurm.run("osvhpc", "migrate", job.id, "n1").stdout
    assert guests_on(slurm) == [0, 1]
    (job.folder / "go").touch()
    assert job.ended() == 0, job.describe()
    assert lines(job.stdout) == lines(slurm.run(*words, "sum").stdout)


def test_guests_leave_a_failing_node_by_themselves(running):
    cluster, job = running
    mark = "/run/osvhpc/failing"
    cluster.shell(f"mkdir -p /run/osvhpc; touch {mark}", "n2")
    try:
        wait_for(lambda: guests_on(cluster) == [1, 0, 1], explain=job.describe)
        refused = cluster.run("osvhpc", "migrate", job.id, "n1", "--to", "n2", check=False)
        assert "n2 is marked as failing" in refused.stderr
    finally:
        cluster.shell(f"rm {mark}", "n2")
    assert_ends_whole(cluster, job)


@pytest.mark.long
def test_a_launch_that_cannot_be_restored_on_its_new_node_goes_back(running):
    cluster, job = running
    cluster.shell("mount -t tmpfs none /srv/programs", "n3")
    try:
        refused = cluster.run("osvhpc", "migrate", job.id, "n2", check=False)
    finally:
        cluster.shell("umount /srv/programs", "n3")
    assert (refused.returncode, "the job goes on at n2" in refused.stderr) == (125, True)
    assert guests_on(cluster) == [1, 1, 0]
    assert_ends_whole(cluster, job)
    assert "/srv/programs/steady is missing" in job.stderr


def test_a_live_move_that_fails_leaves_the_guest_running(running):
    cluster, job = running
    with slow_link(cluster, "n1", "20mbit"):
        words = cluster.command("osvhpc", "migrate", job.id, "n1")
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as moving:
            received = "cat /sys/class/net/eth0/statistics/rx_bytes"
            before = int(cluster.shell(received, "n3"))
            wait_for(lambda: int(cluster.shell(received, "n3")) > before + 2**21)
            cluster.end("qemu-system", "n3")
            stderr = moving.communicate()[1]
    assert (moving.returncode, "Traceback" in stderr) == (125, False)
    assert guests_on(cluster) == [1, 1, 0]
    assert_ends_whole(cluster, job)


@pytest.mark.parametrize(
    "disturbance",
    [pytest.param(["suspend", "resume"], marks=pytest.mark.long), ["migrate"]],
    ids="-".join,
)
def test_openfoam_writes_the_same_fields(slurm_of_three, osv, tmp_path, disturbance):  # noqa: F811
    cluster, case = slurm_of_three, slurm_of_three.run_folder()
    env = foam.prepare("simpleFoam", tmp_path, 2, 4)
    shutil.copytree(tmp_path, case, dirs_exist_ok=True)
    solve = ["mpirun", "-np", "2", "simpleFoam", "-parallel"]
    as_root = ["--allow-run-as-root", "--oversubscribe"]
    bare = run([solve[0], *as_root, *solve[1:]], tmp_path, os.environ | env)

    cluster.configure(kernel=osv.env["OSVHPC_KERNEL"])
    script = f'#PBS -l nodes=3:ppn=1\ncd "$PBS_O_WORKDIR"\n{" ".join(solve)}\n'
    job = cluster.submit(script, "-vm", "distro=osv,ram=512M,spare_nodes=1", folder=case, env=env)
    wait_for(lambda: "Time = 1" in job.stdout, explain=job.describe)
    for verb in disturbance:
        assert "Time = 4" not in job.stdout
        cluster.run("osvhpc", verb, job.id, *["n2"] * (verb == "migrate"))
    if disturbance == ["migrate"]:
        switch_off(cluster, "n2")
    assert job.ended() == 0, job.describe()

    def solved(output):
        return [
            line for line in output.splitlines() if line.startswith("Time = ") or "Solving" in line
        ]

    assert solved(job.stdout) == solved(bare.stdout.decode())
    fields = [name for name in bare.files if "/4/" in name and bare.files[name][1]]
    assert {"processor0/4/U", "processor1/4/p"} <= set(fields)
    assert [name for name in fields if (case / name).read_bytes() != bare.files[name][1]] == []


def test_a_linux_guest_moves_with_the_script_in_it(slurm):
    count = "for step in $(seq 400); do echo $step; sleep 0.02; done"
    options = "--vm img=/srv/debian.qcow2,share_by=none,spare_nodes=1,ram=384M"
    script = f"#PBS -l nodes=2:ppn=1\ncd /; osvhpc job run {options} sh -c '{count}'\n"
    job = slurm.submit(script)
    wait_for(lambda: job.stdout, 300, job.describe)
    slurm.run("osvhpc", "migrate", job.id, "n1")
    assert (guests_on(slurm), "400" in job.stdout) == ([0, 1], False)
    assert job.ended() == 0, job.describe()
    assert job.stdout.split() == [str(step) for step in range(1, 401)]


def test_bench_gives_a_moves_pause_in_a_job_with_two_nodes(in_osv, slurm):
    job = slurm.submit("osvhpc bench pause --runs 3", "-l", "nodes=2:ppn=2")
    assert job.ended() == 0, job.describe()
    print(job.stdout)
    for measure in ("suspend (s)", "resume (s)", "migration pause (ms)"):
        assert float(re.search(rf"^{re.escape(measure)} +OSv +(\S+)", job.stdout, re.M)[1]) > 0
    slurm.assert_clean()
