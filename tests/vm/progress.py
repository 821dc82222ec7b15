"""What tests of suspending and moving share: a job that never rests, and the check of its work."""

from tests.vm.harness import SLOWNESS, wait_until


def steps(folder):
    path = folder / "steps-1"
    return path.read_text().count("\n") if path.exists() else 0


def await_progress(folder, alive=lambda: True):
    target = steps(folder) + 3

    def further():
        assert alive(), "the job has ended"
        return steps(folder) >= target

    wait_until(further, 90 * SLOWNESS)


def assert_whole(folder, stdout):
    """No line of the output or of the ranks' open files was lost or doubled."""
    expected = [str(step) for step in range(1, steps(folder) + 1)]
    assert len(expected) > 3
    assert stdout.split() == expected
    assert [(folder / f"steps-{rank}").read_text().split() for rank in (0, 1)] == [expected] * 2
