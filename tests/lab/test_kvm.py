"""The main job under real KVM, in each quick kind of guest."""

import pytest

from tests.guests import BUILTIN, OSV_KINDS, guest_home  # noqa: F401
from tests.lab import kvm
from tests.vm.harness import OSVHPC

pytestmark = pytest.mark.timeout(1800)
KINDS = [kind for kind in (*OSV_KINDS, BUILTIN) if kind.flags]


@pytest.fixture(scope="module")
def job(guest_home):  # noqa: F811
    return kvm.TwoRanks(guest_home, OSVHPC)


@pytest.fixture(scope="module")
def emulated(job):
    return {kind.name: job.run(kvm.ThisHost(), kind, "tcg") for kind in KINDS}


@pytest.fixture(scope="module")
def host(job, emulated):
    with kvm.host_with_kvm(job.home) as host:
        yield host


def test_two_ranks_see_the_emulator(quick_guest, emulated):
    kvm.assert_ran(emulated[quick_guest.name], quick_guest, "tcg")


def test_two_ranks_see_kvm(quick_guest, job, host):
    kvm.assert_ran(job.run(host, quick_guest, "kvm"), quick_guest, "kvm")


@pytest.mark.long
def test_a_cpu_with_52_address_bits(quick_guest, job, emulated):
    with kvm.host_with_kvm(job.home, cpu="phys-bits=52") as lab:
        assert b"52 bits physical" in lab.run(["cat", "/proc/cpuinfo"], cwd="/", env={}).stdout
        kvm.assert_ran(job.run(lab, quick_guest, "kvm"), quick_guest, "kvm")
