"""What a guest is shown of its cores, and what KVM is asked for."""

import subprocess
from types import SimpleNamespace

import pytest

from osvhpc.batch.sizing import Shape
from osvhpc.core.config.options import Settings, VmOptions
from osvhpc.core.errors import UsageError
from osvhpc.guests import layout
from osvhpc.guests.osv import sysfs
from osvhpc.guests.osv.topology import HOST, Topology
from osvhpc.job.node import tuning


@pytest.fixture
def two_sockets(tmp_path):
    """Each has two cores and a NUMA node. CPUs N and N + 4 are one core's threads."""
    files = {}
    for cpu in range(8):
        core, package = f"{cpu % 4},{cpu % 4 + 4}", ("0-1,4-5", "2-3,6-7")[cpu % 4 // 2]
        own = {"topology/thread_siblings_list": core, "topology/core_siblings_list": package}
        own |= {"cache/index2/shared_cpu_list": core, "cache/index2/size": "1024K"}
        own |= {"cache/index3/shared_cpu_list": package, "cache/index3/size": "32768K"}
        files |= {f"cpu/cpu{cpu}/{name}": text for name, text in own.items()}
    files |= {"node/node0/cpulist": "0-1,4-5", "node/node0/distance": "10 32"}
    files |= {"node/node1/cpulist": "2-3,6-7", "node/node1/distance": "32 10"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    return tmp_path


def test_a_pinned_guest_sees_the_part_of_the_host_that_it_has(two_sockets):
    files = Topology(4, (1, 2, 3, 6), two_sockets).files(4 << 30)

    def of_each(name):
        return [files[f"cpu/cpu{vcpu}/{name}"] for vcpu in range(4)]

    assert of_each("topology/physical_package_id") == ["0", "1", "1", "1"]
    assert of_each("topology/thread_siblings_list") == ["0", "1,3", "2", "1,3"]
    assert of_each("cache/index3/shared_cpu_list") == ["0", "1,2,3", "1,2,3", "1,2,3"]
    assert of_each("cache/index2/size") == ["1024K"] * 4
    assert (files["node/node1/cpumap"], files["node/node1/distance"]) == ("0000000e", "32 10")
    assert files["node/node0/meminfo"] == "Node 0 MemTotal: 1048576 kB"


def test_a_guest_that_is_not_pinned_is_told_nothing_of_the_host(two_sockets):
    files = Topology(2, (), two_sockets).files(1 << 30)
    assert not [name for name in files if "cache" in name or name.startswith("node")]
    assert files["cpu/cpu1/topology/core_siblings"] == "00000003"


def test_lscpu_finds_the_hosts_cache_in_the_description(tmp_path):
    sysfs.write(tmp_path, layout.plan([[0]], 1, [0], pinned=True), 1 << 30)
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").symlink_to(tmp_path / "cpuinfo")
    words = ["lscpu", "--caches=NAME,ONE-SIZE,WAYS"]
    shown = subprocess.check_output([*words, "--sysroot", tmp_path]).split()
    assert bool(shown) == (HOST / "cpu/cpu0/cache/index0").exists()
    assert shown == subprocess.check_output(words).split()


def context(**vm):
    return SimpleNamespace(name="n1", settings=Settings(vm=VmOptions(**vm)))


def shape(cpus, vcpus=2, *, pinned=True):
    return Shape(vcpus, vcpus, 1 << 40, cpus, pinned, (), None)


@pytest.mark.parametrize(
    ("guests", "pinning", "batch", "persistent", "owned"),
    [
        ([shape((0, 1))], "on", False, True, True),
        ([shape((0, 1))], "auto", True, False, True),
        ([shape((0, 1))], "auto", True, True, False),
        ([shape((0, 1))], "auto", False, False, False),
        ([shape((0, 1), pinned=False)], "auto", True, False, False),
        ([shape((0, 1), 3)], "on", True, False, False),
        ([shape((0, 1)), shape((1, 2))], "on", True, False, False),
    ],
)
def test_who_owns_cores(monkeypatch, guests, pinning, batch, persistent, owned):
    monkeypatch.delenv("PBS_JOBID", raising=False)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setattr(tuning.hardware, "is_confined", lambda *_: True)
    if batch:
        monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert tuning.owns_cores(context(vcpu_pinning=pinning), guests, persistent=persistent) is owned


def test_too_few_huge_pages_are_refused():
    with pytest.raises(UsageError, match="needs 2097152 MiB of them, and n1 has"):
        tuning.require_huge_pages(context(), [shape((0, 1))] * 2)


@pytest.mark.parametrize(
    ("version", "vcpus", "may"), [((7, 2, 0), 1, True), ((7, 2, 0), 2, False), ((8, 0, 0), 2, True)]
)
def test_cpu_pm_needs_qemu_8_for_several_vcpus(monkeypatch, version, vcpus, may):
    found = tuning.capabilities.Capabilities(version, frozenset(), True, 255, True, ())
    monkeypatch.setattr(tuning.capabilities, "of", lambda _: found)
    assert tuning.may_keep_cores("qemu", vcpus) is may
