"""Hosts whose kernel has no pidfd, or whose Python was built without it, as conda's is."""

import os
import signal

import pytest

from tests import old_kernel
from tests.vm.harness import OSVHPC, Job, Kind, lines, processes_under, run, wait_until
from tests.vm.test_large_nodes import boots

PYTHON = os.environ.get("OSVHPC_TEST_PYTHON")
"""Another Python, in which this osvhpc is installed."""


def assert_as_on_bare_metal(start, kind, programs, folder, verb):
    words = ("-np", 2, programs / "ranks", "sum")
    command = kind.command(verb, *["mpirun"] * (verb != "mpirun"), *words)
    guest = run([*start, *command[1:]], folder, kind.environment())
    bare = run(["mpirun", *words], folder)
    assert (guest.status, lines(guest.stdout), guest.stderr) == (0, lines(bare.stdout), b"")
    assert [name.lower() for name in boots(folder)] == [kind.flags[1]]


@pytest.mark.parametrize("verb", ["mpirun", pytest.param("job run", marks=pytest.mark.long)])
def test_a_kernel_without_pidfd(osv, programs, tmp_path, verb):
    assert_as_on_bare_metal([*old_kernel.COMMAND, OSVHPC[0]], osv, programs, tmp_path, verb)


class OnOldKernel(Kind):
    def command(self, *words, **options):
        return [*old_kernel.COMMAND, *super().command(*words, **options)]


@pytest.mark.long
def test_without_pidfd_a_killed_mpirun_takes_its_guest_along(osv, programs, tmp_path):
    kind = OnOldKernel(osv.name, osv.flags, osv.env)
    with Job(kind, tmp_path, "-np", 2, programs / "steady") as job:
        job.await_files("steps-1")
        job.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not processes_under(tmp_path))


@pytest.mark.long
@pytest.mark.skipif(not PYTHON, reason="OSVHPC_TEST_PYTHON names no other Python")
@pytest.mark.parametrize("verb", ["mpirun", "job run"])
def test_another_python(quick_guest, programs, tmp_path, verb):
    assert_as_on_bare_metal([PYTHON], quick_guest, programs, tmp_path, verb)
