"""Plans for nodes with more cores than an OSv guest has vCPUs."""

import fcntl
import os
import socket
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from osvhpc.batch import sizing
from osvhpc.core import places
from osvhpc.core.config.options import Limit, Settings, SiteOptions, VmOptions
from osvhpc.guests.plan import Place
from osvhpc.job.node import placement, provision
from osvhpc.job.node.context import Context
from osvhpc.job.protocol import rendezvous
from osvhpc.job.state.ledger import Job
from osvhpc.vm import capabilities
from osvhpc.vm.spec import MOST_PORTS, MachineSpec

MIB, GIB = 1 << 20, 1 << 30
BARE = MachineSpec("qemu", "kvm", 1, 0, 0)


@pytest.fixture(autouse=True)
def qemu(monkeypatch):
    monkeypatch.setattr(capabilities, "of", lambda _: SimpleNamespace(most_vcpus=255))


def plan(cores, *, ranks=None, persistent=False, site=None, limits=(), **vm):
    chosen = Settings(vm=VmOptions(**vm), site=SiteOptions(**site or {}), limits=limits)
    numa = {cpu: cpu // 64 for cpu in range(cores)}
    node = sizing.Hardware(tuple(range(cores)), 2 * GIB * cores, numa)
    planner = partial(sizing.plan, ranks or cores, node, chosen, ours=True)
    sized = provision.size(chosen, BARE, lambda most: planner(undivided=most))
    seats = [Place(f"v-{n}", n, persistent=persistent) for n in range(1, len(sized.guests) + 1)]
    context = Context("node", Job("1", "", "", [], "/", 0), None, chosen, None)
    return provision.plan(context, BARE, sized, seats, spans_nodes=False)


def blocks(found):
    return {each.machine.shared_memory for each in found.slots}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(("cores", "whole_vcpus"), [(128, 128), (256, 255)])
def test_guests_share_one_block_or_one_guest_has_all(cores, whole_vcpus, persistent):
    found = plan(cores, persistent=persistent)
    assert [each.machine.vcpus for each in found.slots] == [64] * (cores // 64)
    assert [each.machine.numa_node for each in found.slots] == list(range(cores // 64))
    ((path, size),) = blocks(found)
    assert os.stat(path).st_size == size == cores * 128 * MIB
    whole = found.whole
    assert (whole.machine.vcpus, whole.shape.slots) == (whole_vcpus, cores)
    assert whole.machine.ram == sum(each.machine.ram for each in found.slots)
    assert (whole.machine.lan, whole.machine.shared_memory, whole.place.number) == (None, None, 0)
    assert all(
        each.shape.slots < each.machine.ports <= MOST_PORTS for each in (whole, *found.slots)
    )


@pytest.mark.parametrize("vm", [{"unclot": False}, {"vms_per_node": 4}, {"spare_nodes": 1}])
def test_guests_that_were_asked_for_stay_apart(vm):
    found = plan(128, persistent=True, **vm)
    assert (len(found.slots), blocks(found), found.whole) == (
        vm.get("vms_per_node", 2),
        {None},
        None,
    )
    assert placement.names_guests(Settings(vm=VmOptions(**vm)), 2)


def test_the_launcher_sees_one_node():
    assert not placement.names_guests(Settings(), 2)


def test_few_ranks_on_a_large_node_need_one_guest():
    found = plan(256, ranks=64)
    assert (len(found.slots), blocks(found), found.whole) == (1, {None}, None)


def test_a_site_without_unclot_leaves_the_one_general_guest():
    site = {"features_off": ("unclot",)}
    found = plan(128, site=site, unclot=False)
    assert (blocks(found), found.whole.machine.vcpus) == ({None}, 128)
    only_osv = Settings(guest="osv", site=SiteOptions(**site), vm=VmOptions(unclot=False))
    assert placement.names_guests(only_osv, 2)


def test_a_linux_image_gets_one_guest():
    (only,) = plan(128, distro="debian").slots
    assert only.machine.vcpus == 128


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ({"unclot_shmem": 300 * MIB}, 512 * MIB),
        ({"ram": 4 * GIB}, 2 * GIB),
        ({"limits": (Limit("unclot_shmem", "", most=GIB),)}, GIB),
    ],
)
def test_the_block_gives_way_to_settings(given, size):
    assert [block[1] for block in blocks(plan(128, **given))] == [size]


def test_ranks_wait_in_a_full_queue_without_the_lock_that_their_agent_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("OSVHPC_RUN_DIR", str(tmp_path))
    _, listener = rendezvous.connect("key", stay=True)
    listener.listen(0)  # the first caller fills it
    late, connecting, real = [], threading.Event(), rendezvous.has_listener
    monkeypatch.setattr(rendezvous, "has_listener", lambda *a: connecting.set() or real(*a))
    caller = threading.Thread(target=lambda: late.extend(rendezvous.connect("key", stay=True)))
    caller.start()
    connecting.wait()
    fcntl.flock(folder := os.open(places.running(), os.O_RDONLY), fcntl.LOCK_EX)
    os.close(folder)
    accepted = [listener.accept()[0] for _ in range(2)]
    caller.join()
    late[0].sendall(b"late")
    assert (accepted[1].recv(4, socket.MSG_WAITALL), late[1]) == (b"late", None)
