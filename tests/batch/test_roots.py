"""Roots on two nodes: Debian 13's Open MPI 5 from each kind of source, and other MPIs."""

import shutil
import subprocess

import pytest

from osvhpc.bench.codes import own
from tests import roots
from tests.guests import PROGRAMS
from tests.vm.harness import lines
from tests.vm.test_codes import prefix  # noqa: F401

pytestmark = pytest.mark.long
IN_CHROOT = """
mount --rbind /dev "$0/dev"; mount --rbind /proc "$0/proc"; mount -t tmpfs none "$0/tmp"
ip link set lo up
exec chroot "$0" mpirun.openmpi --allow-run-as-root --oversubscribe -np 2 solver
"""


def write_debian_13(root, solver):
    original = roots.debian_13()
    root.parent.mkdir()
    subprocess.run(["cp", "-a", original, root], check=True)
    (root / "dev").mkdir(exist_ok=True)
    shutil.copy(solver, root / "usr/bin/solver")
    subprocess.run(["chmod", "-R", "a+rX", root], check=True)
    roots.write_sources(root)


@pytest.mark.timeout(1200)  # the first case writes all the sources
@pytest.mark.parametrize("source", roots.SOURCES)
def test_two_nodes_give_a_chroots_results(slurm, in_osv, programs, source):
    if not (root := slurm.local("/srv/roots/folder")).exists():
        write_debian_13(root, programs / "reduce")
    bare = subprocess.check_output(["unshare", "-mn", "sh", "-ec", IN_CHROOT, root], text=True)
    script = f"""#!/bin/sh
        #PBS -l nodes=2:ppn=1
        #PBS -vm distro=osv,ram=256M,root=/srv/roots/{source}
        cd "$PBS_O_WORKDIR" && ! command -v solver && mpirun -np 2 solver
    """
    job = slurm.submit(script)
    assert job.ended() == 0, job.describe()
    assert lines(job.stdout) == lines(bare) == ["rank 0 has 12285", "rank 1 has 12285"]
    assert [system[:3] for system in job.systems] == ["OSv", "OSv"]
    slurm.assert_clean()


def test_another_mpi_runs_on_two_nodes_with_its_own_launcher(slurm, in_osv, prefix):  # noqa: F811
    own.build(PROGRAMS / "ranks.c", (folder := slurm.run_folder()) / "ranks", prefix)
    root = slurm.inside(roots.of_mpi(prefix, folder))
    expected = lines(slurm.run("mpirun", "-np", 2, "/srv/programs/ranks", "sum").stdout)
    script = 'cd "$PBS_O_WORKDIR" && mpirun -np 2 ./ranks sum'
    job = slurm.submit(script, "-l", "nodes=2:ppn=1", "-vm", f"root={root}", folder=folder)
    assert job.ended() == 0, job.describe()
    assert (lines(job.stdout), len(expected)) == (expected, 2)
    assert [system[:3] for system in job.systems] == ["OSv", "OSv"]
    slurm.assert_clean()
