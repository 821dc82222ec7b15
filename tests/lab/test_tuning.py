"""Under real KVM: memory on the right NUMA node in huge pages, vCPUs that keep their cores, and
devices of the host's."""

import os
import re
import subprocess

import pytest

from tests.guests import BUILTIN, OSV_KINDS, guest_home, usable  # noqa: F401
from tests.lab import node
from tests.lab.test_rdma import environment
from tests.vm.harness import OSVHPC

pytestmark = [pytest.mark.long, pytest.mark.timeout(7200)]
QEMUS = "$(pgrep -f '^[^ ]*qemu-system')"  # the node has no others


def in_lab(features, home, folder, kind, vm, script, *, as_root=":", **variables):
    """The output of a job's SCRIPT, which runs on the node while the guests are up."""
    env = environment(home) | kind.env
    job = [*OSVHPC, "job", "run", *kind.flags, "--vm"]
    emulated = env | {"OSVHPC_ACCEL": "tcg"}  # which fills the caches
    subprocess.run([*job, "vms_per_node=2,ram=192M", "true"], cwd=folder, env=emulated, check=True)
    with node.Lab(node.Spec(frozenset(features), own=(home, home / "cache", folder))) as lab:
        path = {"PATH": f"{os.defpath}:/usr/sbin"}
        done = lab.run(["sh", "-ec", as_root], cwd="/", env=path, root=True)
        if not done.returncode:
            words = [*job, vm, "sh", "-ec", script]
            done = lab.run(words, cwd=folder, env=env | variables, timeout=3000)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_a_guest_for_each_numa_node_in_huge_pages(guest_home, tmp_path):  # noqa: F811
    script = f"""for pid in {QEMUS}; do
        echo $(grep -ac cpu-pm=on /proc/$pid/cmdline; grep ' huge' /proc/$pid/numa_maps;
            grep -h Cpus_allowed_list /proc/$pid/task/*/status | sort -u)
    done"""
    vm = "vms_per_node=numa,huge_pages=true,vcpu_pinning=on,ram=192M"
    kind = usable(OSV_KINDS[0])
    output = in_lab({"numa", "huge_pages"}, guest_home, tmp_path, kind, vm, script)
    line = r"^1 \w+ prefer:(\d) \S+ .*huge [^N]*N(\d)=\d+ kernelpagesize_kB=2048 \S+ (\d)$"
    assert sorted(re.findall(line, output, re.M)) == [("0",) * 3, ("1",) * 3], output


def test_a_pci_device_is_passed_through(guest_home, tmp_path):  # noqa: F811
    site = tmp_path / "site.yaml"
    as_root = f"""prlimit --memlock=unlimited --pid $PPID
        device=$(basename /sys/bus/pci/drivers/vfio-pci/0000:*)
        echo "site: {{vrdma_devices: ['$device']}}" >{site}"""
    script = "mpirun -np 1 sh -c 'cat /sys/bus/pci/devices/*/device'"
    vm, given = "vrdma=true,ram=192M", {"OSVHPC_SITE_CONFIG": str(site)}
    output = in_lab({"iommu"}, guest_home, tmp_path, BUILTIN, vm, script, as_root=as_root, **given)
    assert "0x11e8" in output.split()  # QEMU's `edu`
