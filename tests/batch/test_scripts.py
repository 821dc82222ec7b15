"""Job scripts as people write them, on real batch systems."""

import re

import pytest

from tests.batch.cluster import HOME, wait_for
from tests.batch.test_jobs import RANKS, bare, guests
from tests.vm.harness import lines

SELECT = """#!/bin/sh
#PBS \u2013l select=2:ncpus=2:mpiprocs=1:ompthreads=2:mem=100mb,place=scatter
#PBS -l walltime=10:00:00,cput=1:00:00 -W umask=027
#PBS -o $PBS_O_WORKDIR/$PBS_JOBID/run.out -j oe
#SBATCH --nice=7
trap 'echo warned; exit 5' USR1
mkdir "$PBS_O_WORKDIR/$PBS_JOBID" || exit
echo "$PWD" $(umask) $OMP_NUM_THREADS $(cat "$PBS_NODEFILE")
touch "$PBS_O_WORKDIR/ready"
while sleep 0.2; do :; done
"""


def test_slurm_gives_a_script_for_pbs_what_it_asks_for(slurm):
    job = slurm.submit(SELECT)
    job.await_files("ready")
    shown = slurm.run("scontrol", "show", "job", job.id).stdout.split()
    asked = {"NumNodes=2", "NumTasks=2", "CPUs/Task=2", "MinMemoryNode=100M", "TimeLimit=10:00:00"}
    assert asked | {"Nice=7"} <= {*shown}
    slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    assert job.wait() == 5, job.describe()
    assert (job.folder / job.id / "run.out").read_text() == f"{HOME} 0027 2 n1 n2\nwarned\n"
    assert job.stdout == ""
    wait_for(lambda: not list(slurm.local(HOME).glob(".local/state/osvhpc/jobs/.plain-*")))


@pytest.mark.long
def test_slurm_gives_more_ranks_than_cpus_all_their_cpus(slurm):
    script = """#PBS -l select=2:ncpus=2:mpiprocs=3
        echo $SLURM_JOB_CPUS_PER_NODE $(cat "$PBS_NODEFILE")
        mpirun --bind-to none uname -n | sort | xargs; srun uname -n | sort | xargs
    """
    job = slurm.submit(script)
    assert job.ended() == 0, job.describe()
    assert job.stdout == "2(x2) " + "n1 n1 n1 n2 n2 n2\n" * 3


def test_a_name_that_slurm_lacks_is_traced_to_its_line(slurm):
    (folder := slurm.run_folder()).joinpath("job.sh").write_text("#PBS -q elsewhere\ntrue\n")
    refused = slurm.run("vsub", "job.sh", cwd=folder, check=False)
    hint = "job.sh:1: this became --partition=elsewhere; to replace it, give vsub --partition=OTHER"
    assert (refused.returncode, refused.stderr.splitlines()[-1]) == (1, f"osvhpc: {hint}")
    assert slurm.submit("#PBS -q elsewhere\ntrue\n", "--partition=batch").ended() == 0


def test_torques_options_get_a_cure_under_openpbs(openpbs):
    (folder := openpbs.run_folder()).joinpath("job.sh").write_text("#PBS -vm\n#PBS -t 1-3\ntrue\n")
    refused = openpbs.run("vsub", "-h", "job.sh", cwd=folder, check=False)
    assert refused.returncode
    assert "job.sh:2: -t is Torque's; write -J" in refused.stderr
    assert "[]" in openpbs.submit("#PBS -vm\n#PBS -J 1-3\ntrue\n", "-h").id


def test_each_chunk_has_guests_of_its_own(in_osv, cluster):
    chunks = "select=1+1:ncpus=2:mpiprocs=2" if cluster.name == "openpbs" else "nodes=1+1:ppn=2"
    script = f"""#!/bin/sh
        #PBS -l {chunks}
        #PBS -vm ram=640M+ram=384M,vms_per_node=2
        cd "$PBS_O_WORKDIR"
        mpirun -np 3 {RANKS} sum
        sort "${{PBS_NODEFILE:-/dev/null}}" | uniq -u >single
        touch done; until [ -e leave ]; do sleep 0.2; done
    """
    job = cluster.submit(script)
    job.await_files("done")
    sizes = [
        [re.search(r" -m (?:size=)?(\d+)", cluster.processes(node)[pid])[1] for pid in pids]
        for node, pids in zip(cluster.nodes, guests(cluster), strict=True)
    ]
    (job.folder / "leave").touch()
    assert job.ended() == 0, job.describe()
    cluster.assert_clean()
    single = (job.folder / "single").read_text().strip()
    assert sizes == [["640"] if node == single else ["384", "384"] for node in cluster.nodes]
    assert single in cluster.nodes
    assert lines(job.stdout) == lines(bare(cluster, job.folder, "sh", "job.sh"))
