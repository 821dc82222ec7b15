"""Allocations, the shapes of a node's guests, and where ranks sit."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.batch import allocation, sizing
from osvhpc.batch.allocation import Host
from osvhpc.batch.sizing import Hardware
from osvhpc.core.config.options import Settings, SiteOptions, VmOptions
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.guests import layout
from osvhpc.vm import qemu, spec

GIB = 1 << 30


def node(cpus, numa_nodes=1):
    return Hardware(tuple(range(cpus)), 64 * GIB, {n: n % numa_nodes for n in range(cpus)})


def plan(slots, hardware, site=None, allocated=0, **vm):
    chosen = Settings(vm=VmOptions(**vm), site=SiteOptions(**site or {}))
    return sizing.plan(slots, hardware, chosen, ours=True, allocated=allocated)


def test_slurm_allocation():
    env = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "n[08-10,3],r[1-2]c[0]",
        "SLURM_TASKS_PER_NODE": "2(x5),1",
    }
    names = ["n08", "n09", "n10", "n3", "r1c0", "r2c0"]
    assert allocation.detect(env) == ("slurm", "7", tuple(map(Host, names, [2] * 5 + [1])))
    with pytest.raises(OsvhpcError, match="list of nodes"):
        allocation.detect(env | {"SLURM_TASKS_PER_NODE": "2"})


def test_torque_allocation_keeps_its_order(tmp_path):
    (tmp_path / "nodes").write_text("b\nb\na\nb\n")
    found = allocation.detect({"PBS_JOBID": "21[1].s", "PBS_NODEFILE": str(tmp_path / "nodes")})
    assert found == ("torque", "21[1].s", (Host("b", 3), Host("a", 1)))


@given(st.text("ab-.:,019 $", max_size=12))
def test_hosts_are_read_or_refused(text):
    try:
        found = allocation.hosts(text)
    except UsageError:
        return
    assert all(slots > 0 and name[0] != "-" and "$" not in name for name, slots in found)


@given(st.integers(1, 600), st.integers(1, 300), st.integers(1, 20))
def test_every_slot_and_core_is_given_once(slots, cpus, guests):
    found = plan(slots, node(cpus), vms_per_node=guests)
    assert len(found) >= guests
    assert all(1 <= shape.vcpus <= 64 and shape.slots >= 1 for shape in found)
    assert sum(shape.slots for shape in found) >= slots
    assert sum(shape.ram for shape in found) <= 64 * GIB
    if len(found) <= cpus:
        assert [cpu for shape in found for cpu in shape.cpus] == list(range(cpus))


def test_more_ranks_than_one_guest_holds():
    assert [(each.slots, each.vcpus) for each in plan(128, node(128))] == [(64, 64)] * 2


def test_cores_for_the_host_and_for_io():
    (shape,) = plan(16, node(16), {"host_cores": 1}, iocm=True, iocm_min_cores=2)
    assert (shape.vcpus, shape.cpus, shape.io_cpus) == (13, tuple(range(1, 14)), (14, 15))
    with pytest.raises(UsageError, match="leaves the guests none"):
        plan(1, node(1), iocm=True)


def test_a_guest_for_each_numa_node():
    found = plan(4, node(4, 2), vms_per_node="numa")
    assert [(each.cpus, each.numa_node) for each in found] == [((0, 2), 0), ((1, 3), 1)]


def test_a_mapping_file(tmp_path):
    (path := tmp_path / "map").write_bytes(b"\xef\xbb\xbf3, 1 # first\r\n\r\n0\r\n")
    found = plan(3, node(4), vms_per_node=2, vcpu_pinning=str(path))
    assert [(each.cpus, each.pinned) for each in found] == [((3, 1), True), ((0,), True)]
    with pytest.raises(UsageError, match="CPU 3, which the job does not have"):
        plan(3, node(2), vms_per_node=2, vcpu_pinning=str(path))
    with pytest.raises(UsageError, match="2 lines for 1 guests"):
        plan(3, node(4), vcpu_pinning=str(path))


def test_ranks_keep_their_binding_or_spread():
    assert [seat.vcpus for seat in layout.plan([[6], [4]], 2, [4, 6]).bindings] == [(1,), (0,)]
    spread = layout.plan([range(8)] * 3, 2, [4, 6])
    assert ([seat.home for seat in spread.bindings], spread.crowded) == ([0, 1, 0], True)


@pytest.mark.parametrize(
    ("lan", "wanted"),
    [
        (spec.Lan("m", "tap", "a,b"), "tap,ifname=a,,b,script=no"),
        (spec.Lan("m", "vhost-user", "/s"), "memory-backend-memfd,share=on"),
    ],
)
def test_a_machine_survives_json_and_gets_its_devices(lan, wanted):
    machine = spec.MachineSpec(
        "q", "tcg", 1, GIB, 2, lan=lan, passed_through="0000:01:00.0", io_threads=1, numa_node=1
    )
    assert spec.from_json(json.loads(json.dumps(spec.to_json(machine)))) == machine
    line = " ".join(qemu.arguments(machine, qemu.Given(3, 4, {}, 5)))
    for part in (wanted, "vfio-pci,host=0000:01:00.0", "iothread,id=io0", "host-nodes=1"):
        assert part in line
