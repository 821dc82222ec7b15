"""The main job on Debian 13's glibc, gcc, QEMU, Python and Open MPI."""

import subprocess

import pytest

from tests.guests import USER_STORE
from tests.lab import debian13, kvm, node, parts

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    home = tmp_path_factory.mktemp("debian13")
    (home / "store").mkdir()
    stores = [(USER_STORE / name).resolve() for name in ("kernels", "linux")]
    for name, store in zip(("kernels", "linux"), stores, strict=True):
        (home / "store" / name).symlink_to(store)
    inside = debian13.entering(home, node.CHECKOUT, *(each for each in stores if each.exists()))
    return kvm.TwoRanks(home, ["python3", "-m", "osvhpc"], inside)


def test_the_stack_is_debian_13s(job):
    script = "ldd --version; gcc -dumpversion; python3 -V; mpirun -V; qemu-system-x86_64 -version"
    said = subprocess.check_output([*job.inside, "sh", "-ec", script], cwd="/", text=True)
    for version in ("GLIBC 2.41", "\n14\n", "Python 3.13", "(Open MPI) 5.", "version 10."):
        assert version in said


def test_two_ranks_emulated_and_under_kvm(job, quick_guest):
    kvm.assert_ran(job.run(kvm.ThisHost(), quick_guest, "tcg"), quick_guest, "tcg")
    with kvm.host_with_kvm(job.home, parts.FOLDER) as host:
        kvm.assert_ran(job.run(host, quick_guest, "kvm"), quick_guest, "kvm")
