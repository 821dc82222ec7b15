"""Jobs whose ranks have several CPUs, or whose nodes differ: each node's guests get its share."""

import re
from pathlib import Path

import pytest

from tests.batch.test_jobs import QEMU, RANKS, bare
from tests.vm.harness import lines

HOST_RAM = 256
FILES = "#SBATCH -o job.o%j -e job.e%j"
WAITING = "touch done; until [ -e leave ]; do sleep 0.5; done"


def machines(cluster):
    """Each node's one guest: its vCPUs, and its memory in MiB."""
    found = []
    for node in cluster.nodes:
        (line,) = [line for line in cluster.processes(node).values() if QEMU in line]
        found.append(tuple(int(re.search(rf" -{name} \D*(\d+)", line)[1]) for name in ("smp", "m")))
    return found


def while_it_waits(job, look):
    job.await_files("done")
    seen = look()
    (job.folder / "leave").touch()
    assert job.ended() == 0, job.describe()
    job.cluster.assert_clean()
    return seen


def test_a_rank_with_threads_gets_all_its_cpus(in_osv, cluster):
    if cluster.name == "torque":
        pytest.skip("Torque counts slots alone")
    script = f'cd "$PBS_O_WORKDIR"; mpirun {RANKS} sum; {WAITING}'
    request = ("-l", "select=2:ncpus=2:mpiprocs=1:ompthreads=2", "-l", "place=scatter")
    job = cluster.submit(script, *request, "-vm")
    assert [vcpus for vcpus, _ in while_it_waits(job, lambda: machines(cluster))] == [2, 2]
    assert lines(job.stdout) == lines(bare(cluster, job.folder, "mpirun", "-np", 2, RANKS, "sum"))
    assert len(job.systems) == 2


def heterogeneous(cluster, first="", second=""):
    """Each node's guest in a job of two components, the smaller first."""
    script = f"""#!/bin/sh
{FILES} -N1 -n1 {first}
#SBATCH hetjob
#SBATCH -N1 -n2 {second}
mpirun {RANKS} sum
srun --mpi=pmix {RANKS} sum : {RANKS} sum
{WAITING}
"""
    job = cluster.submit(script, "-vm")
    seen = sorted(while_it_waits(job, lambda: machines(cluster)))
    expected = bare(cluster, job.folder, "mpirun", "-np", 3, RANKS, "sum")
    assert lines(job.stdout) == lines(expected * 2)
    assert [system[:3] for system in job.systems] == ["OSv"] * 6
    return seen


@pytest.mark.long
def test_a_heterogeneous_job(in_osv, slurm):
    assert [vcpus for vcpus, _ in heterogeneous(slurm)] == [1, 2]


def test_under_cgroups_each_component_has_its_own_share(in_osv, confined_slurm):
    confined_slurm.configure(vm={})
    seen = heterogeneous(confined_slurm, "--mem-per-cpu=900M", "--mem-per-cpu=700M")
    assert seen == [(1, 900 - HOST_RAM), (2, 1400 - HOST_RAM)]
    assert not confined_slurm.job_cgroups()


def test_under_cgroups_every_node_has_its_whole_allocation_until_a_cancel(in_osv, confined_slurm):
    cluster = confined_slurm
    cluster.configure(vm={})
    script = f"""#!/bin/sh
{FILES} -N2 --ntasks-per-node=1 --cpus-per-task=2 --mem-per-cpu=600M
srun --mpi=pmix {RANKS} sum
mpirun {RANKS} sum
mpirun {RANKS} wait
"""
    job = cluster.submit(script, "-vm")
    job.await_files("ready-0", "ready-1")
    assert machines(cluster) == [(2, 1200 - HOST_RAM)] * 2
    for node in cluster.nodes:
        (pid,) = cluster.pids_of(QEMU, node)
        assert f"/job_{job.id}/" in Path(f"/proc/{pid}/cgroup").read_text()
    job.cancel()
    assert job.wait() != 0
    cluster.assert_clean()
    assert not cluster.job_cgroups()
    expected = bare(cluster, job.folder, "mpirun", "-np", 2, RANKS, "sum")
    assert lines(job.stdout) == lines(expected * 2)
    assert [system[:3] for system in job.systems] == ["OSv"] * 6
