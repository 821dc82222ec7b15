"""A batch job whose nodes each need two OSv guests, with OSv's limit lowered to one vCPU."""

import pytest

from tests.batch.test_jobs import guests

SCRIPT = """#!/bin/sh
#PBS -l nodes=2:ppn=2
cd "$PBS_O_WORKDIR"
mpirun -np 4 /srv/programs/neighbours
touch done; until [ -e leave ]; do sleep 0.2; done
"""


@pytest.mark.long
def test_each_nodes_ranks_share_memory(in_osv, slurm):
    folder = slurm.workplace()
    lowering = "from osvhpc.batch import sizing\nsizing.MOST_VCPUS = 1\n"
    (folder / "sitecustomize.py").write_text(lowering)
    env = {"PYTHONPATH": str(slurm.inside(folder))}
    job = slurm.submit(SCRIPT, "-V", "-vm", "distro=osv,ram=512M", folder=folder, env=env)
    job.await_files("done")
    assert list(map(len, guests(slurm))) == [2, 2]
    (folder / "leave").touch()
    assert job.ended() == 0, job.describe()
    slurm.assert_clean()
    # Each rank has one neighbour, whose stores it sees: 2 * (8*1 + 7*2 + 10*3 + 9*4).
    assert job.stdout.splitlines()[1:] == ["neighbours 8", "stores 176", "accumulated 8000"]
