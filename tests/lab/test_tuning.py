"""Under real KVM: memory on the right NUMA node in huge pages, vCPUs that keep their cores, and
devices of the host's. Each node is booted once, for all the tests that need its features."""

import contextlib
import json
import re
import subprocess

import pytest

from osvhpc.bench import selftest
from osvhpc.vm import capabilities, qemu
from tests.guests import BUILTIN, OSV_KINDS, guest_home  # noqa: F401
from tests.lab import kvm, node, parts
from tests.vm.harness import OSVHPC

pytestmark = [pytest.mark.long, pytest.mark.timeout(7200)]
QEMUS = "$(pgrep -f '^[^ ]*qemu-system')"  # the node has no others
HALTS = "/sys/kernel/debug/kvm/$pid-*/halt_exits"
BOOT_ID = "cat /proc/sys/kernel/random/boot_id"
SELFTEST = "mpirun -np 2 ./selftest"
TWO_GUESTS = "vms_per_node=2,ram=192M"
RANK = "./selftest && { [ $OMPI_COMM_WORLD_RANK = 1 ] || cat hold; }"
# What a site's hooks and its limits.conf would do, for the batch job 7.
DEVICES = f"""prlimit --memlock=unlimited --pid $PPID
    device=$(basename /sys/bus/pci/drivers/vfio-pci/0000:*)
    echo "site: {{vrdma_devices: ['$device']}}" >/run/site.yaml
    ip link add bridge0 up type bridge
    for tap in tap0 tap1; do
        ip tuntap add $tap mode tap user lab; ip link set $tap master bridge0 up
    done
    mkdir -p /run/osvhpc/7; printf 'lab\\nlab\\n' >/run/nodes
    echo '{json.dumps({"taps": ["tap0", "tap1"], "ramdisk": None})}' >/run/osvhpc/7/prepared.json"""


class Node:
    def __init__(self, lab, job):
        self.lab, self.job = lab, job

    def run(self, kind, words, **variables):
        env = kvm.environment(self.job.home) | kind.env | variables
        done = self.lab.run(words, cwd=self.job.folder, env=env, timeout=3000)
        output = (done.stdout + done.stderr).decode()
        assert done.returncode == 0, output
        return output

    def script(self, kind, vm, script, **variables):
        """The output of a job's SCRIPT, which runs on the node while the guests are up."""
        return self.run(kind, kind.command("job run", "sh", "-ec", script, vm=vm), **variables)


@pytest.fixture(scope="module")
def job(guest_home):  # noqa: F811
    """It has run emulated, which fills the caches."""
    job = kvm.TwoRanks(guest_home, OSVHPC)
    parts.write_qemu_script(guest_home / "qemu-10")
    for kind in (kind for kind in (*OSV_KINDS, BUILTIN) if kind.flags):
        env = kvm.environment(guest_home) | kind.env | {"OSVHPC_ACCEL": "tcg"}
        command = kind.command("job run", *SELFTEST.split(), vm=TWO_GUESTS)
        subprocess.run(command, cwd=job.folder, env=env, check=True, capture_output=True)
    return job


@contextlib.contextmanager
def booted(job, features, as_root, **options):
    spec = node.Spec(frozenset(features), own=(job.home, job.home / "cache"), **options)
    with node.Lab(spec) as lab:
        lab.set_up(as_root)
        yield Node(lab, job)


def assert_selftest_ran(output, kind):
    """OUTPUT begins with the node's boot id."""
    found = selftest.places_of_ranks(output, output.split()[0])
    assert found == [selftest.Place(kind.flags[1], "kvm")] * 2, output


class TestCores:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls, job):
        with booted(job, {"numa", "huge_pages"}, "chmod a+rx /sys/kernel/debug") as lab:
            yield lab

    def test_a_guest_for_each_numa_node_in_huge_pages(self, lab, quick_guest):
        script = f"""{BOOT_ID}; {SELFTEST}
        for pid in {QEMUS}; do
            echo $(cat {HALTS}; grep ' huge' /proc/$pid/numa_maps;
                grep -h Cpus_allowed_list /proc/$pid/task/*/status | sort -u)
        done"""
        vm = "vms_per_node=numa,huge_pages=true,vcpu_pinning=on,ram=192M"
        output = lab.script(quick_guest, vm, script)
        assert_selftest_ran(output, quick_guest)
        line = r"^0 \w+ prefer:(\d) \S+ .*huge [^N]*N(\d)=\d+ kernelpagesize_kB=2048 \S+ (\d)$"
        assert sorted(re.findall(line, output, re.M)) == [("0",) * 3, ("1",) * 3], output

    def test_with_iocm_the_switch_polls_on_the_last_core(self, lab, quick_guest):
        pollers = "grep -h Cpus_allowed_list /proc/$(pgrep -x osvhpc-switch)/task/*/status"
        script = f"{BOOT_ID}; {SELFTEST}; {pollers} | tail -n 1"
        output = lab.script(quick_guest, f"{TWO_GUESTS},iocm=true", script)
        assert_selftest_ran(output, quick_guest)
        assert re.findall(r"Cpus_allowed_list:\s(\S+)", output) == ["1"], output

    def test_a_batch_jobs_bound_ranks_idle_without_leaving_the_guest(self, lab, quick_guest):
        assert self.halts(lab, quick_guest, OSVHPC_QEMU=str(lab.job.home / "qemu-10")) == 0

    def test_they_boot_with_the_hosts_qemu_too(self, lab, quick_guest):
        """Before QEMU 8, `cpu-pm` would stop a guest with two vCPUs in its firmware."""
        is_recent = capabilities.of(qemu.find_qemu(qemu.DEFAULT_NAME)).version >= (8, 0)
        assert (self.halts(lab, quick_guest) == 0) == is_recent

    @staticmethod
    def halts(lab, kind, **variables):
        script = f"""{BOOT_ID}; rm -f hold; mkfifo hold
        {{ "$@" || {{ : <>hold; false; }}; }} & exec 3>hold
        echo halts $(cat /sys/kernel/debug/kvm/*-*/halt_exits); exec 3>&-; wait $!"""
        launch = kind.command("mpirun", "-np", 2, "sh", "-c", RANK, vm="ram=256M")
        output = lab.run(kind, ["sh", "-ec", script, "sh", *launch], PBS_JOBID="7", **variables)
        assert_selftest_ran(output, kind)
        return int(re.search(r"halts (\d+)$", output, re.M)[1])


class TestDevices:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls, job):
        with booted(job, {"iommu", "vhost_net"}, DEVICES, modules=("bridge",)) as lab:
            yield lab

    def test_a_pci_device_is_passed_through(self, lab):
        script = "mpirun -np 1 sh -c 'cat /sys/bus/pci/devices/*/device'"
        site = {"OSVHPC_SITE_CONFIG": "/run/site.yaml"}
        assert "0x11e8" in lab.script(BUILTIN, "vrdma=true,ram=192M", script, **site).split()

    def test_vhost_net_carries_the_messages(self, lab, quick_guest):
        """Its thread is woken for each frame, and otherwise only to be set up."""
        threads = f"$(for pid in {QEMUS}; do grep -l ^vhost- /proc/$pid/task/*/comm; done)"
        wakes = f"""for name in {threads}; do
            echo wakes $(sed -n 's/^voluntary_ctxt_switches://p' ${{name%comm}}status)
        done"""
        script = f"{BOOT_ID}; {wakes}; {SELFTEST}; {wakes}"
        batch_job = {"PBS_JOBID": "7", "PBS_NODEFILE": "/run/nodes"}
        output = lab.script(quick_guest, f"{TWO_GUESTS},fabric=tap", script, **batch_job)
        assert_selftest_ran(output, quick_guest)
        counts = [int(count) for count in re.findall(r"wakes (\d+)", output)]
        assert len(counts) == 4, output
        assert all(after > before + 5 for before, after in zip(counts[:2], counts[2:], strict=True))
