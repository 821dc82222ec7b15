"""`vrdma` on the lab node's Soft-RoCE device, which two guests share, with no root."""

import contextlib
import os
import re
import subprocess
import sys

import pytest

from osvhpc.bench import foam
from tests.guests import guest_home  # noqa: F401
from tests.lab import kvm, node
from tests.vm.harness import OSVHPC

pytestmark = [pytest.mark.long, pytest.mark.timeout(7200)]
# A distribution's udev rules give every user the device.
SET_UP = "rdma link add rxe0 type rxe netdev dummy0; chmod 666 /dev/infiniband/uverbs0"
COUNTER = "/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts"
LARGEST_PACKET = 4096
GUESTS = "vms_per_node=2,ram=512M"
NETPIPE = ("NPopenmpi", "-i", "-n", "2", "-l", "4096", "-u", str(2**20), "-p", "0")
SOLVER = ("simpleFoam", "-parallel")


class RdmaNode:
    def __init__(self, lab, home):
        self.lab, self.home = lab, home

    def packets(self):
        return int(self.lab.run(["cat", COUNTER], cwd="/", env={"PATH": os.defpath}).stdout)

    def run(self, words, folder, env=()):
        """Gives the command's output, and the packets that the device sent meanwhile."""
        before, given = self.packets(), environment(self.home) | dict(env)
        done = self.lab.run(words, cwd=folder, env=given, timeout=3000)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()[-4000:]
        return done, self.packets() - before


def environment(home):
    return node.environment() | kvm.MPI | {"HOME": str(home), "OSVHPC_HOME": str(home)}


def launch(kind, words, vm=f"{GUESTS},vrdma=true"):
    return [*OSVHPC, "mpirun", *kind.flags, "--vm", vm, "-np", "2", *words]


def build_switch(home):
    build = "from osvhpc.job.node import network; network.build_switch(verbs=True)"
    subprocess.run([sys.executable, "-c", build], env=environment(home), check=True)


def fill_caches(kind, words, home, folder, env=()):
    """Compiling and composing take twenty times longer in the node."""
    given = environment(home) | kind.env | {"OSVHPC_ACCEL": "tcg"} | dict(env)
    subprocess.run(launch(kind, words, GUESTS), cwd=folder, env=given, capture_output=True)
    build_switch(home)


@pytest.fixture
def boot(guest_home, tmp_path):  # noqa: F811
    """The node caches what it reads, so it is booted once the test has made its files."""
    spec = node.Spec(
        modules=("crc32_generic", "rdma_rxe"), own=(guest_home, guest_home / "cache", tmp_path)
    )

    def start():
        lab = stack.enter_context(node.Lab(spec))
        path = {"PATH": f"{os.defpath}:/usr/sbin"}
        done = lab.run(["sh", "-ec", SET_UP], cwd="/", env=path, root=True)
        assert done.returncode == 0, done.stderr
        return RdmaNode(lab, guest_home)

    with contextlib.ExitStack() as stack:
        yield start


def test_the_switch_alone(boot, guest_home):  # noqa: F811
    """Sleeping and polling, within a node and between two, and after a trunk breaks."""
    build_switch(guest_home)
    words = [sys.executable, "-m", "tests.lab.rdma_switch"]
    _, packets = boot().run(words, node.CHECKOUT)
    assert packets > 1000


def test_netpipe_finds_every_byte_right(quick_guest, boot, guest_home, tmp_path):  # noqa: F811
    """NetPIPE stops early once a message takes a second, as large ones can in the lab."""
    fill_caches(quick_guest, [NETPIPE[0], "-h"], guest_home, tmp_path)
    done, packets = boot().run(launch(quick_guest, NETPIPE), tmp_path, quick_guest.env)
    print(f"{packets} packets")
    checks = re.findall(rb"(\d+) bytes .*Integrity check (\w+)", done.stderr)
    sizes = [int(size) for size, _ in checks]
    assert ({verdict for _, verdict in checks}, max(sizes) >= 2**17) == ({b"passed"}, True)
    assert packets > 2 * sum(sizes) / LARGEST_PACKET


def test_simplefoam_writes_bare_metals_fields(quick_guest, boot, guest_home, tmp_path):  # noqa: F811
    sums = "sha256sum processor*/2/[Upk]"
    cases = {name: tmp_path / name for name in ("bare", "guests")}
    env = [foam.prepare("simpleFoam", folder, 2, 2) for folder in cases.values()][-1]
    script = ["sh", "-ec", f'"$@" >log; {sums}', "sh"]
    bare = subprocess.check_output(
        [*script, "mpirun", "-np", "2", *SOLVER], cwd=cases["bare"], env=os.environ | kvm.MPI | env
    )
    fill_caches(quick_guest, [SOLVER[0], "-help"], guest_home, tmp_path, env)
    words = [*script, *launch(quick_guest, SOLVER)]
    done, packets = boot().run(words, cases["guests"], quick_guest.env | env)
    print(f"{packets} packets")
    assert (done.stdout, len(bare.splitlines())) == (bare, 6)
    assert packets > 1000
