"""Open MPI 5, MPICH and Intel MPI on two nodes, beside the same program on bare metal."""

import pytest

from osvhpc.bench.codes import own
from tests.guests import PROGRAMS
from tests.vm.harness import lines
from tests.vm.test_codes import prefix  # noqa: F401


@pytest.mark.long
def test_another_mpi_on_two_nodes(in_osv, cluster, prefix):  # noqa: F811
    folder = cluster.run_folder()
    own.build(PROGRAMS / "ranks.c", folder / "ranks", prefix)
    module = f"export PATH={prefix}/bin:$PATH FI_PROVIDER_PATH={prefix}/lib/libfabric"
    cluster.give(folder)
    crowded = {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
    line = f"{module}; mpirun -np 4 ./ranks sum"
    expected = lines(cluster.run("sh", "-c", line, cwd=folder, env=crowded).stdout)
    # As with a module, the script itself puts the MPI on PATH.
    script = f'cd "$PBS_O_WORKDIR"; {module}; mpirun ./ranks sum && mpirun uname -n'
    job = cluster.submit(script, "-l", "nodes=2:ppn=2", "-vm", folder=folder)
    assert job.ended() == 0, job.describe()
    assert (lines(job.stdout), len(expected)) == (["n1", "n1", "n2", "n2", *expected], 4)
    assert [system[:3] for system in job.systems] == ["OSv"] * 8
    cluster.assert_clean()
