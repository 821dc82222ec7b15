"""A job that needs several allocations finishes by itself, and does nothing twice."""

import re

import pytest

from tests.batch.cluster import HOME, PATIENCE, wait_for
from tests.vm.harness import SLOWNESS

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
