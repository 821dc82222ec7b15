"""Debian 13's Open MPI 5, from each kind of source, on two nodes that have another system."""

import os
import shutil
import subprocess

import pytest

from tests import roots
from tests.lab import parts
from tests.vm.harness import lines

pytestmark = pytest.mark.long
DEBIAN_13 = os.environ.get("OSVHPC_TEST_ROOT") or parts.FOLDER / "debian13-1"
SOURCES = ("folder", "root.tar", "layout", "oci.tar", "docker.tar", "root.sqfs", "root.sif")
IN_CHROOT = """
mount --rbind /dev "$0/dev"; mount --rbind /proc "$0/proc"; mount -t tmpfs none "$0/tmp"
ip link set lo up
exec chroot "$0" mpirun.openmpi --allow-run-as-root --oversubscribe -np 2 solver
"""


def write_sources(folder, solver):
    if not os.path.isdir(DEBIAN_13):
        pytest.skip(f"{DEBIAN_13} is missing; `python -m tests.lab.debian13` builds it")
    folder.mkdir()
    subprocess.run(["cp", "-a", DEBIAN_13, root := folder / "folder"], check=True)
    (root / "dev").mkdir(exist_ok=True)
    shutil.copy(solver, root / "usr/bin/solver")
    subprocess.run(["chmod", "-R", "a+rX", root], check=True)
    subprocess.run(["tar", "-cf", folder / "root.tar", "-C", root, "."], check=True)
    layers = [(folder / "root.tar").read_bytes()]
    roots.write(folder / "layout", layout := roots.oci_files(layers, pack=bytes))
    (folder / "oci.tar").write_bytes(roots.tar(layout))
    (folder / "docker.tar").write_bytes(roots.tar(roots.docker_files(layers, ["OTHER=id"])))
    image = roots.squashfs(root, folder / "root.sqfs").read_bytes()
    (folder / "root.sif").write_bytes(roots.sif(image))
    return root


@pytest.mark.parametrize("source", SOURCES)
def test_two_nodes_give_a_chroots_results(slurm, in_osv, programs, source):
    if not (root := slurm.local("/srv/roots/folder")).exists():
        write_sources(root.parent, programs / "reduce")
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
