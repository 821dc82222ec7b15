"""The long jobs, which run only where there is a Torque."""

import shutil

import pytest

from tests.batch.cluster import HOME
from tests.guests import IMAGE, osv  # noqa: F401
from tests.vm.harness import snapshot
from tests.vm.test_mpi import PITZ_DAILY
from tests.vm.witness import systems_in

CASE = """
export WM_PROJECT_DIR=/usr/share/openfoam
cat >system/decomposeParDict <<END
FoamFile { version 2.0; format ascii; class dictionary; object decomposeParDict; }
numberOfSubdomains 4; method simple; coeffs { n (4 1 1); }
END
echo '#remove functions' >>system/controlDict
echo 'endTime 2; writeInterval 2; writeFormat binary;' >>system/controlDict
blockMesh && decomposePar && mpirun -np 4 simpleFoam -parallel
"""


@pytest.mark.timeout(900)
def test_openfoam_on_four_ranks_in_osv_with_the_hooks(torque, osv):  # noqa: F811
    torque.configure(site={"bridge": "br0", "boot_in_prologue": True})
    folders = [torque.run_folder(), torque.run_folder()]
    for folder in folders:
        shutil.copytree(PITZ_DAILY, folder, dirs_exist_ok=True)
        torque.give(folder)
    torque.run("sh", "-c", CASE, cwd=folders[0], env={"OMPI_MCA_rmaps_base_oversubscribe": "1"})
    torque.hooks("install")
    try:
        options = ("-l", "nodes=2:ppn=2", "-vm", "distro=osv")
        script = f'cd "$PBS_O_WORKDIR"{CASE}'
        job = torque.submit(script, *options, folder=folders[1], env=osv.env)
        assert job.ended(800) == 0, job.describe()
        torque.assert_clean()
        logs = torque.local(HOME).glob(f".local/state/osvhpc/jobs/{job.id}*/events/*.jsonl")
        assert systems_in(logs) == [f"OSv {osv.env['OSVHPC_KERNEL']}"] * 4
    finally:
        torque.hooks("uninstall")
    for rank in range(4):
        bare, guest = (snapshot(folder / f"processor{rank}/2") for folder in folders)
        assert {"U", "p"} <= guest.keys()
        assert [name for name in bare if guest[name][1] != bare[name][1]] == []


@pytest.mark.timeout(900)
def test_with_an_image_the_script_runs_in_the_first_guest(torque):
    assert IMAGE.exists(), f"{IMAGE} is missing; `make test` builds it"
    torque.configure(image_timeout=750, cloud={"image_pool": "/srv"})
    script = 'cd "$PBS_O_WORKDIR"; hostname; echo "$PBS_JOBID $(id -u) $1"; cat "$PBS_NODEFILE"'
    job = torque.submit(script, "-l", "nodes=1:ppn=2", "-vm", "img=debian", "-F", "'a b'")
    assert job.ended(800) == 0, job.describe()
    name, facts, *slots = job.stdout.splitlines()
    assert name in ("vn1-1", "vn2-1")
    assert (facts, slots) == (f"{job.id} 4242 a b", [name] * 2)
    torque.assert_clean()
