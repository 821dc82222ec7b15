"""`sandbox=true` on two nodes. All that the ranks try to read is the test's own dummy."""

import pytest

from tests.batch.cluster import HOME
from tests.vm.harness import lines

pytestmark = pytest.mark.long
SUM = "/srv/programs/ranks sum"
TRY = f"sh -c 'uname -n; cat {HOME}/dummy 2>/dev/null; echo $GIVEN,$HELD'"
SRUN = "srun --mpi=pmix"


@pytest.fixture
def expected(slurm, in_osv):
    slurm.run("sh", "-c", "echo outside >dummy")
    return lines(slurm.run("sh", "-c", f"{SRUN} -N2 -n2 {SUM}").stdout)


@pytest.mark.parametrize("guest", ["osv", "linux"])
def test_a_jobs_mpirun_and_srun_are_confined(slurm, expected, guest):
    script = f"""#!/bin/sh -e
        cd "$PBS_O_WORKDIR"; export GIVEN=passed HELD=held
        mpirun {SUM}; mpirun -x GIVEN {TRY}
        {SRUN} {SUM}; srun {TRY}
    """
    options = ("-l", "nodes=2:ppn=1", "-vm", "sandbox=true,ram=512M", "-V")
    job = slurm.submit(script, *options, env={"OSVHPC_GUEST": guest})
    assert job.ended() == 0, job.describe()
    assert lines(job.stdout) == sorted([*expected, "n1", "n2", "passed,", ","] * 2)
    assert [system.lower()[:3] for system in job.systems] == [guest[:3]] * 8
    slurm.assert_clean()


def test_a_step_of_srun_is_confined_without_a_job(slurm, expected):
    step = f"{SRUN} -N2 -n2 osvhpc exec --guest osv --vm sandbox=true,ram=256M"
    script = f"export GIVEN=held HELD=held; {step} {SUM} && {step} {TRY}"
    found = slurm.run("sh", "-c", script, cwd=slurm.run_folder()).stdout
    assert lines(found) == sorted([*expected, "n1", "n2", ",", ","])
    slurm.assert_clean()
