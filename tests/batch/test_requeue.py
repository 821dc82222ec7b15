"""A job that needs several allocations finishes by itself, and does nothing twice."""

import re

import pytest

from tests.batch.cluster import HOME, PATIENCE, wait_for
from tests.vm.harness import SLOWNESS, snapshot
from tests.vm.restarts import STEPS

SCRIPT = """#!/bin/bash
cd "$PBS_O_WORKDIR"
echo before >>story
began=$PBS_JOBID; trap 'echo trap >>story' EXIT
mpirun -np 2 /srv/programs/steady >log
echo "status $? of $began" >>story
"""


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_job_outlasts_its_wall_time(in_osv, cluster):
    cluster.configure(vm={"ram": "256M"})
    cluster.run("osvhpc", "exec", "/srv/programs/ranks", "sum")  # fills the caches
    request = ("-l", f"nodes=2,walltime={60 * SLOWNESS}")
    job = cluster.submit(SCRIPT, *request, "-vm", "requeue=true")
    jobs, story = cluster.local(HOME) / ".local/state/osvhpc/jobs", job.folder / "story"

    def said():
        return "".join(path.read_text() for path in sorted(job.folder.glob("job.sh.e*")))

    def restores():
        logs = [path.read_text() for path in jobs.glob("*/events/n1*.jsonl")]
        if cluster.name == "slurm":  # it holds a requeued job back for two minutes
            cluster.shell(f"scontrol update JobId={job.id} StartTime=now || true")
        assert "not requeued" not in said(), said()
        return sum(bool(re.search(r'"phase": *"resume"', log)) for log in logs)

    before = restores()
    wait_for(lambda: restores() >= before + 2, 2 * PATIENCE, lambda: said() + job.describe())
    (job.folder / "go").touch()
    wait_for(lambda: "trap" in story.read_text(), explain=said)
    cluster.await_idle()
    cluster.assert_clean()
    assert story.read_text() == f"before\nstatus 0 of {job.id}\ntrap\n"
    steps = [(job.folder / name).read_text().split() for name in ("log", "steps-0", "steps-1")]
    assert steps == [[str(n + 1) for n in range(len(steps[0]))]] * 3
    assert not [*cluster.local(HOME).glob(".local/share/osvhpc/saves/*/save.json")]


ROUNDS = 3
IN_ROUNDS = f"""#!/bin/bash
#PBS -l nodes=2
cd "$PBS_O_WORKDIR/work"
echo before >>../story; trap 'echo trap >>../story' EXIT
LAUNCHER /srv/programs/restless {ROUNDS} children >../log
echo "status $?" >>../story; false
true
"""


class InRounds:
    """A job with requeue=true on Slurm, which gets no further than the test allows."""

    def __init__(self, cluster, launcher, vm=""):
        self.cluster, self.folder = cluster, self._prepared(cluster.run_folder())
        cluster.configure(vm={"ram": "256M"})
        script = IN_ROUNDS.replace("LAUNCHER", launcher)
        self.job = cluster.submit(script, "-vm", f"requeue=true,{vm}", folder=self.folder)
        self.saves = cluster.local(HOME) / ".local/share/osvhpc/saves"

    @staticmethod
    def _prepared(folder):
        (folder / "work").mkdir()
        (folder / "work/input").write_bytes(bytes(range(8)) * STEPS * ROUNDS)
        (folder / "log").touch()
        return folder

    def finish_round(self, number):
        def is_there():
            assert self.job.status() is None, self.job.describe()
            return (self.folder / "log").read_text().count("\n") == (number + 1) * STEPS

        (self.folder / f"round-{number}").touch()
        wait_for(is_there, explain=self.job.describe)

    def await_allocation(self, number):
        """And its restore."""
        jobs = self.cluster.local(HOME) / ".local/state/osvhpc/jobs"

        def is_there():  # Slurm holds a requeued job back for two minutes
            self.cluster.shell(f"scontrol update JobId={self.job.id} StartTime=now || true")
            assert self.job.status() is None, self.job.describe()
            return (jobs / f"{self.job.id}-{number}/continues").exists()

        wait_for(is_there, explain=self.job.describe)

    def await_save(self):
        wait_for((self.saves / self.job.id / "save.json").exists, explain=self.job.describe)

    def assert_ends_whole(self, story):
        bare = self._prepared(self.cluster.run_folder())
        for folder in (self.folder, bare):
            for number in range(ROUNDS):
                (folder / f"round-{number}").touch()
        assert self.job.ended() == 0, self.job.describe()
        assert {system.split()[0] for system in self.job.systems} == {"OSv"}
        self.cluster.give(bare)
        words = (
            "mpirun",
            "--oversubscribe",
            "-np",
            "2",
            "/srv/programs/restless",
            ROUNDS,
            "children",
        )
        printed = self.cluster.run(*words, cwd=bare / "work").stdout
        assert (self.folder / "log").read_text() == printed
        assert snapshot(self.folder / "work") == snapshot(bare / "work")
        assert (self.folder / "story").read_text().split("\n")[:-1] == story
        assert not [*self.saves.glob(f"{self.job.id}*/save.json")]


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("launcher", ["mpirun -np 2", "srun --mpi=pmix"])
def test_a_preempted_job_is_saved_in_its_grace_time(in_osv, slurm_of_three, launcher):
    """It has no periodic saves, so only a fresh one lets it go on."""
    job = InRounds(slurm_of_three, launcher)
    job.finish_round(0)
    with slurm_of_three.preempting(grace_time=600):
        job.await_allocation(2)
    job.assert_ends_whole(["before", "status 0", "trap"])
    slurm_of_three.assert_clean()


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_with_no_grace_time_a_job_goes_on_from_its_periodic_save(in_osv, slurm_of_three):
    job = InRounds(slurm_of_three, "mpirun -np 2", f"checkpoint={10 * SLOWNESS}")
    job.finish_round(0)
    job.await_save()
    job.finish_round(1)
    with slurm_of_three.preempting(grace_time=0):
        job.await_allocation(2)
    job.assert_ends_whole(["before", "trap", "status 0", "trap"])
    slurm_of_three.assert_clean()


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_statement_that_the_notice_of_a_preemption_ends_runs_again(in_osv, slurm_of_three):
    cluster, step = slurm_of_three, "srun -n1 sh -c 'test -e begun || { touch begun; sleep 999; }'"
    script = f'#!/bin/bash\ncd "$PBS_O_WORKDIR"\n{step}\necho "status $?" >>story\n'
    job = cluster.submit(script, "-vm", "requeue=true,ram=256M")
    job.await_files("begun")

    def has_ended():
        cluster.shell(f"scontrol update JobId={job.id} StartTime=now || true")
        return job.status() is not None

    with cluster.preempting(grace_time=600):
        wait_for(has_ended, explain=job.describe)
    assert (job.status(), (job.folder / "story").read_text()) == (0, "status 0\n"), job.describe()


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("victim", [0, 1], ids=["first", "second"])
def test_after_a_crash_a_job_goes_on_from_its_periodic_save(in_osv, slurm_of_three, victim):
    cluster = slurm_of_three
    job = InRounds(cluster, "mpirun -np 2", f"checkpoint={10 * SLOWNESS}")
    job.finish_round(0)
    job.await_save()
    job.finish_round(1)
    nodes = [node for node in cluster.nodes if cluster.pids_of("qemu-system", node)]
    with cluster.crashed(nodes[victim]):
        job.await_allocation(2)
        job.assert_ends_whole(["before", "status 0", "trap"])
    cluster.await_idle()
    cluster.assert_clean()
