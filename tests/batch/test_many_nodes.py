"""A job on eight nodes, where every node's switch has a trunk to every other."""

import pytest

from tests.batch.slurm import Slurm
from tests.guests import osv  # noqa: F401
from tests.vm.harness import lines

NODES = 8


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_eight_nodes_give_bare_metals_result(clusters, osv):  # noqa: F811
    cluster = clusters(Slurm, NODES)
    cluster.configure(kernel=osv.env["OSVHPC_KERNEL"])
    words = ("mpirun", "--oversubscribe", "-np", str(NODES), "/srv/programs/streams", "all")
    script = f'#PBS -l nodes={NODES}:ppn=1\ncd "$PBS_O_WORKDIR"; {" ".join(words)}\n'
    job = cluster.submit(script, "-vm", "distro=osv,ram=256M")
    assert job.ended(1500) == 0, job.describe()
    assert [system.split()[0] for system in job.systems] == ["OSv"] * NODES
    assert lines(job.stdout) == lines(cluster.run(*words).stdout)
    assert len(lines(job.stdout)) == NODES
    cluster.assert_clean()
