"""A job goes on under a new launcher, after every process of the old one is gone."""

from tests.vm.restarts import STEPS, Restless, must


def test_a_job_is_stopped_killed_and_restored(osv, programs, tmp_path):
    with Restless(osv, programs / "restless", tmp_path, 4, ranks=3) as job:
        job.start()
        job.reach(STEPS // 2)
        first = job.stop()
        job.start(f"restore={first}")
        job.reach(STEPS + 5)
        must("checkpoint", job.id)
        job.reach(3 * STEPS)
        job.kill()
        job.start(f"restore={first}")
        assert "files back as at the save" in job.assert_ends_whole()
