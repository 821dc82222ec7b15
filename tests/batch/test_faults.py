"""Whatever ends a job, it fails within 30 s, our errors name the node, and nothing is left."""

import re
import shlex

import pytest

from tests.batch.cluster import HOME, wait_for
from tests.batch.software import BIN

PROMISE = 30
SCRIPT = """#!/bin/sh
#PBS -l nodes=2 -vm
cd "$PBS_O_WORKDIR"
hostname >first
mpirun -np 2 /srv/programs/ranks wait
echo the script went on
"""


def running_job(cluster, *options):
    """The job, and its node that is not the first."""
    job = cluster.submit(SCRIPT, *options)
    job.await_files("ready-0", "ready-1")
    (other,) = set(cluster.nodes) - {(job.folder / "first").read_text().strip()}
    return job, other


def assert_named(job, node):
    assert re.search(rf"^osvhpc: .*\b{node}\b", job.stderr, re.M), job.describe()


def test_qdel(in_osv, cluster):
    job, _ = running_job(cluster)
    job.cancel()
    assert job.wait(PROMISE) != 0
    cluster.assert_clean()


def test_walltime(in_osv, hooked):
    hooked.configure(site={"bridge": "br0"})
    hooked.run("osvhpc", "exec", "true")  # compiles the runtime, for which the job has no time
    job, _ = running_job(hooked, "-l", f"walltime={hooked.WALLTIME}")
    hooked.use_up_time(job.id)
    assert job.wait(PROMISE) != 0
    assert re.search("walltime|TIME LIMIT", job.stderr), job.describe()
    hooked.assert_clean()


@pytest.mark.parametrize("victim", ["qemu-system", "entry.py node"])
def test_a_killed_guest_or_agent(cluster, victim):
    job, other = running_job(cluster)
    cluster.end(victim, other)
    assert job.ended(PROMISE) != 0
    assert_named(job, other)
    cluster.assert_clean()


def test_a_cut_link(in_osv, cluster):
    """The batch system itself cannot close the job until the node is back."""
    job, other = running_job(cluster)
    cluster.cut(other)

    def ours():
        lines = [line for node in cluster.nodes for line in cluster.processes(node).values()]
        return [line for line in lines if re.search("osvhpc|qemu|mpirun|orted", line)]

    wait_for(lambda: not ours(), PROMISE, lambda: "\n".join(ours()))
    cluster.mend()
    assert job.ended() != 0
    assert_named(job, other)
    cluster.assert_clean()


def test_a_failed_prologue(hooked):
    """Our own, on a later node, where a status other than 0 would requeue the job for ever."""
    hooked.configure(site={"bridge": "br1"})
    broken, sound = hooked.nodes[::-1] if hooked.name == "slurm" else hooked.nodes
    hooked.shell("ip link add br1 type bridge; ip link set br1 up", sound)
    try:
        job = hooked.submit(SCRIPT)
        wait_for(lambda: hooked.leftovers() or job.status() is not None)
        assert job.ended(PROMISE) != 0
        assert_named(job, broken)
        assert "br1 does not exist" in job.stderr
        hooked.assert_clean()
    finally:
        hooked.shell("ip link delete br1", sound)


def test_a_failed_prologue_of_the_sites_own(torque):
    """Torque then runs no epilogue on the other node, where our prologue has booted a guest."""
    torque.configure(site={"bridge": "br0", "boot_in_prologue": True})
    hook = "/var/spool/torque/mom_priv/prologue"
    for node in torque.nodes:
        torque.shell(f"printf '#!/bin/sh\\nexit 1\\n' >{hook}; chmod 755 {hook}", node)
    torque.hooks("install")
    try:
        job = torque.submit(SCRIPT)
        wait_for(torque.leftovers)
        assert job.wait(PROMISE) != 0
        torque.assert_clean()
    finally:
        torque.hooks("uninstall")
        for node in torque.nodes:
            torque.shell(f"rm {hook}", node)


def test_the_precancel_hook_ends_the_guests_before_the_script_is_signalled(in_osv, torque):
    hook = "/var/spool/torque/mom_priv/epilogue.precancel"
    count = f"pgrep -c qemu >{HOME}/guests || true"  # a failure would mark the node down
    body = f'#!/bin/sh\n{BIN}/osvhpc hook epilogue.precancel "$@" || exit\n{count}'
    for node in torque.nodes:
        torque.shell(f"echo {shlex.quote(body)} >{hook}; chmod 755 {hook}", node)
    try:
        job, _ = running_job(torque)
        job.cancel()
        assert job.wait(PROMISE) != 0
        torque.assert_clean()
        assert torque.local(f"{HOME}/guests").read_text() == "0\n"
    finally:
        for node in torque.nodes:
            torque.shell(f"rm {hook}", node)
