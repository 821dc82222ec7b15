"""The benchmarks that need KVM."""

import json

import pytest

from osvhpc.bench.bed import BARE, LINUX, OSV
from tests.guests import BUILTIN, OSV_KINDS, guest_home, usable  # noqa: F401
from tests.lab import kvm
from tests.vm.harness import OSVHPC

pytestmark = [pytest.mark.long, pytest.mark.timeout(7200)]


@pytest.fixture(scope="module")
def bench(guest_home):  # noqa: F811
    """Gives a benchmark's figures, by measure and subject."""
    job, osv = kvm.TwoRanks(guest_home, OSVHPC), usable(OSV_KINDS[0])
    for kind in (osv, BUILTIN):  # which fills the caches
        job.run(kvm.ThisHost(), kind, "tcg")

    def run(name):
        words, env = [*OSVHPC, "bench", name, "--runs", "1", "--json"], kvm.environment(guest_home)
        done = host.run(words, cwd=job.folder, env=env | osv.env, timeout=3000)
        assert done.returncode == 0, done.stderr.decode()
        found = {}
        for figure in json.loads(done.stdout)["figures"]:
            found.setdefault(figure["measure"], {})[figure["subject"]] = figure["median"]
        print(found)
        return found

    with kvm.host_with_kvm(guest_home, guest_home / "cache") as host:
        yield run


def test_osv_leaves_the_guest_less_often_than_linux(bench):
    figures = bench("exits").values()
    assert [each[OSV.name] < each[LINUX.name] for each in figures] == [True] * 3, figures


def test_computing_is_measured_beside_bare_metal(bench):
    figures = bench("compute").values()
    assert len(figures) == 3
    assert all(each[subject.name] > 0 for each in figures for subject in (BARE, OSV, LINUX))
