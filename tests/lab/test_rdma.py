"""`vrdma` on the lab node's Soft-RoCE device, which two guests share, with no root."""

import os
import re
import subprocess
import sys

import pytest

from osvhpc.bench import foam
from tests.guests import BUILTIN, OSV_KINDS, guest_home  # noqa: F401
from tests.lab import kvm, node
from tests.vm.witness import systems_in

pytestmark = [pytest.mark.long, pytest.mark.timeout(7200)]
# A distribution's udev rules give every user the device.
SET_UP = "rdma link add rxe0 type rxe netdev dummy0; chmod 666 /dev/infiniband/uverbs0"
COUNTER = "/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts"
LARGEST_PACKET = 4096
GUESTS = "vms_per_node=2,ram=512M"
SMALLEST, LARGEST = 4096, 2**20
SOLVER = ("simpleFoam", "-parallel")
WITH_SUMS = ("sh", "-ec", '"$@" >log; sha256sum processor*/2/[Upk]; rm -r processor*/2', "sh")


def netpipe(smallest):
    return f"NPopenmpi -i -n 2 -l {smallest} -u {LARGEST} -p 0".split()


def checks(output):
    """NetPIPE's verdict on each size of message."""
    found = re.findall(rb"(\d+) bytes .*Integrity check (\w+)", output)
    return {int(size): verdict for size, verdict in found}


class RdmaNode:
    def __init__(self, lab, home, folder, env):
        self.lab, self.home, self.folder, self.env = lab, home, folder, env

    def _read(self, pattern):
        script = f"cat {pattern}"
        return self.lab.run(["sh", "-c", script], cwd=self.home, env={"PATH": os.defpath}).stdout

    def run(self, words, folder, env=()):
        """Gives the command's output, and the packets that the device sent meanwhile."""
        before = int(self._read(COUNTER))
        done = self.lab.run(words, cwd=folder, env=self.env | dict(env), timeout=3000)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()[-4000:]
        return done, int(self._read(COUNTER)) - before

    def launch(self, kind, words, around=()):
        """The same for two ranks, each in a guest of its own."""
        command = kind.command("mpirun", "-np", 2, *words, vm=f"{GUESTS},vrdma=true")
        self.run(["rm", "-rf", "jobs"], self.home)
        result = self.run([*around, *command], self.folder, kind.env)
        (log := self.home / "events").write_bytes(self._read("jobs/*/events/*.jsonl"))
        assert [system.split()[0].lower() for system in systems_in([log])] == [kind.flags[1]] * 2
        return result

    def on_bare_metal(self, words, around=()):
        command = [*around, "mpirun", "-np", "2", *words]
        options = {"cwd": self.folder.with_name("bare"), "env": self.env}
        return subprocess.run(command, capture_output=True, check=True, **options)


@pytest.fixture(scope="module")
def rdma(guest_home, tmp_path_factory):  # noqa: F811
    """Compiling and composing take twenty times longer in the node, so they are done before."""
    folder = tmp_path_factory.mktemp("rdma") / "guests"
    for each in (folder, folder.with_name("bare")):
        env = kvm.environment(guest_home) | foam.prepare("simpleFoam", each, 2, 2)
    build = "from osvhpc.job.node import network; network.build_switch(verbs=True)"
    subprocess.run([sys.executable, "-c", build], env=env, check=True)
    for kind in (kind for kind in (*OSV_KINDS, BUILTIN) if kind.flags):
        emulated = env | kind.env | {"OSVHPC_ACCEL": "tcg"}
        # Only OSv has a disk for each program.
        for words in [["true"]] if kind is BUILTIN else (["NPopenmpi", "-h"], [SOLVER[0], "-help"]):
            command = kind.command("mpirun", "-np", 1, *words, vm="ram=512M")
            subprocess.run(command, cwd=folder, env=emulated, capture_output=True)
    own = (guest_home, guest_home / "cache", folder)
    with node.Lab(node.Spec(modules=("crc32_generic", "rdma_rxe"), own=own)) as lab:
        lab.set_up(SET_UP)
        yield RdmaNode(lab, guest_home, folder, env)


def test_the_switch_alone(rdma):
    """Sleeping and polling, within a node and between two, and after a trunk breaks."""
    _, packets = rdma.run([sys.executable, "-m", "tests.lab.rdma_switch"], node.CHECKOUT)
    assert packets > 1000


def test_netpipe_finds_every_byte_right(quick_guest, rdma):
    """NetPIPE stops once a message takes a second, as large ones can in the lab. It is then started
    again at the next size."""
    bare = checks(rdma.on_bare_metal(netpipe(SMALLEST)).stderr)
    assert (set(bare.values()), min(bare), max(bare)) == ({b"passed"}, SMALLEST, LARGEST)
    found = {}
    while left := sorted(bare.keys() - found.keys()):
        done, packets = rdma.launch(quick_guest, netpipe(left[0]))
        found |= (new := checks(done.stderr))
        print(f"{packets} packets for the sizes {list(new)}")
        assert (left[0] in new, set(new.values())) == (True, {b"passed"}), done.stderr
        assert packets > 2 * sum(new) / LARGEST_PACKET


def test_simplefoam_writes_bare_metals_fields(quick_guest, rdma):
    bare = rdma.on_bare_metal(SOLVER, WITH_SUMS).stdout
    done, packets = rdma.launch(quick_guest, SOLVER, WITH_SUMS)
    print(f"{packets} packets")
    assert (done.stdout, len(bare.splitlines())) == (bare, 6)
    assert packets > 1000
