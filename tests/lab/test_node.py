"""The lab node itself: its commands, its files, and each feature that can be asked for."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import node

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("own 'folder', $x"), tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def lab(folders):
    spec = node.Spec(frozenset(node.FEATURES), own=folders[:1], shares=folders[1:])
    with node.Lab(spec) as lab:
        yield lab


def output(lab, *words, cwd="/"):
    done = lab.run(words, cwd=cwd, env={"PATH": os.defpath}, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().split()


def shell(lab, script, **options):
    return output(lab, "sh", "-ec", script, **options)


def python(lab, code):
    return output(lab, sys.executable, "-IS", "-c", f"import fcntl, mmap, os, struct\n{code}")


def test_an_ordinary_user_can_make_a_virtual_machine(lab):
    create_vm = "fcntl.ioctl(os.open('/dev/kvm', os.O_RDWR), 0xAE01) > 0"
    assert python(lab, f"print(os.getuid() > 0, {create_vm})") == ["True", "True"]
    assert shell(lab, "grep CapEff /proc/self/status; ls /sys/class/net")[1:] == [
        "0" * 16,
        "dummy0",
        "lo",
    ]


def test_a_command_has_its_streams_and_its_status(lab):
    script = 'printf %s "$1"; echo "$GIVEN" >&2; exit 7'
    done = lab.run(["sh", "-c", script, "sh", "a 'b'\n\udcff"], cwd="/", env={"GIVEN": "$x"})
    assert (done.returncode, done.stdout, done.stderr) == (7, b"a 'b'\n\xff", b"$x\n")
    assert lab.run(["no-such-program"], cwd="/", env={}).returncode == 127
    assert lab.run(["sleep", "1000"], cwd="/", env={}, timeout=0.1).returncode == -9


def test_only_a_shared_folder_keeps_what_is_written(lab, folders):
    for folder in folders:
        assert shell(lab, "echo text >file; cat file", cwd=folder) == ["text"]
    assert [os.listdir(folder) for folder in folders] == [[], ["file"]]


def test_files_keep_the_identity_by_which_caches_know_them(lab):
    words = ["stat", "-L", "-c", "%i %s %.9Y %.9Z", "/bin/sh", __file__]
    assert output(lab, *words) == subprocess.check_output(words, text=True).split()


def test_numa(lab):
    script = "cd /sys/devices/system/node; cat has_memory node0/cpulist node1/cpulist"
    assert shell(lab, script) == ["0-1", "0", "1"]


def test_huge_pages(lab):
    code = """
def free(): return int(open("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages").read())
before, file = free(), os.open("/dev/hugepages/file", os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 2 << 20)
mmap.mmap(file, 0)[0] = 1
print(before, free())"""
    assert python(lab, code) == ["256", "255"]


def test_cgroups(lab):
    script = """cd /sys/fs/cgroup/lab; mkdir job; echo 1 >job/cpuset.cpus; echo 8M >job/memory.max
        echo $$ >job/cgroup.procs; grep Cpus_allowed_list /proc/self/status
        dd if=/dev/zero of=/dev/null bs=32M count=1 || grep 'oom_kill ' job/memory.events"""
    assert shell(lab, script) == ["Cpus_allowed_list:", "1", "oom_kill", "1"]


def test_vhost_net(lab):
    code = """
os.open("/dev/net/tun", os.O_RDWR)
features = fcntl.ioctl(os.open("/dev/vhost-net", os.O_RDWR), 0x8008AF00, bytes(8))
print(struct.unpack("Q", features)[0] >> 32 & 1)  # VIRTIO_F_VERSION_1"""
    assert python(lab, code) == ["1"]


def test_iommu(lab):
    code = """
(name,) = filter(str.isdecimal, os.listdir("/dev/vfio"))
container, group = (os.open(f"/dev/vfio/{each}", os.O_RDWR) for each in ("vfio", name))
fcntl.ioctl(group, 0x3B68, struct.pack("i", container))  # VFIO_GROUP_SET_CONTAINER
print(fcntl.ioctl(container, 0x3B66, 3))  # VFIO_SET_IOMMU, to VFIO_TYPE1v2_IOMMU"""
    assert python(lab, code) == ["0"]


@pytest.mark.long
def test_the_command_line_gives_a_plain_node_by_default():
    script = "cat /sys/devices/system/node/online; ls /dev/vfio /dev/vhost-net /dev/hugepages"
    command = [sys.executable, "-m", "tests.lab", "--", "sh", "-c", script]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, b"0\n", 3)
