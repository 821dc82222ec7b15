"""Nodes with more cores than an OSv guest has vCPUs. With that limit at 1, two cores make one."""

import json
import os
from pathlib import Path

import pytest

from osvhpc.bench.codes import own
from osvhpc.core import places
from osvhpc.job.state.ledger import Ledger
from tests.guests import PROGRAMS
from tests.vm.harness import OSVHPC, run
from tests.vm.test_codes import prefix  # noqa: F401

MESSAGE_BYTES = 32 << 20
"""What each rank of neighbours.c sends."""

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")


@pytest.fixture
def large(osv, tmp_path_factory):
    """The environment of a node on which each rank needs an OSv guest of its own."""
    folder = tmp_path_factory.mktemp("large")
    lowering = "from osvhpc.batch import sizing\nsizing.MOST_VCPUS = 1\n"
    (folder / "sitecustomize.py").write_text(lowering)
    return osv.environment(PYTHONPATH=str(folder))


def events(folder):
    jobs = Path(places.jobs()).glob("*/job.json")
    (job,) = [path.parent for path in jobs if json.loads(path.read_text())["cwd"] == str(folder)]
    return Ledger(job).events()


def boots(folder):
    return [event["kind"].split()[0] for event in events(folder) if event.get("phase") == "boot"]


def ranks_by_guest(folder):
    """For each launch and guest in turn, the number of its ranks."""
    return [len(event["pids"]) for event in events(folder) if event.get("phase") == "start"]


def network_bytes(folder):
    """All that the guests sent on the job's network."""
    ends = [event for event in events(folder) if event["event"] == "qemu-end"]
    return sum(event.get("sent_bytes", 0) for event in ends)


def assert_shared_memory(folder, env, command, bare):
    expected, guest = run(bare, folder, env), run(command, folder, env)
    assert b"neighbours 4\n" in expected.stdout
    assert (guest.status, guest.stdout) == (0, expected.stdout), guest.stderr
    assert network_bytes(folder) < MESSAGE_BYTES / 100
    return guest


def test_a_plain_mpirun_shares_memory_between_guests(large, programs, tmp_path):
    words = ["mpirun", "-np", 2, programs / "neighbours"]
    guest = assert_shared_memory(tmp_path, large, [*OSVHPC, *words], words)
    assert (guest.stderr, boots(tmp_path)) == (b"", ["OSv", "OSv"])


@pytest.mark.long
@pytest.mark.parametrize("verb", [[], ["job", "run"]], ids=["one-shot", "persistent"])
def test_another_mpi_shares_memory_between_guests(large, prefix, tmp_path, verb):  # noqa: F811
    own.build(PROGRAMS / "neighbours.c", tmp_path / "neighbours", prefix)
    env = large | {"PATH": f"{prefix}/bin:{large['PATH']}"}
    words = ["mpirun", "-np", 2, "./neighbours"]
    assert_shared_memory(tmp_path, env, [*OSVHPC, *verb, *words], words)
    assert (boots(tmp_path), ranks_by_guest(tmp_path)) == (["OSv", "OSv"], [1, 1])


def test_a_job_changes_between_osv_guests_and_one_linux_guest(large, programs, tmp_path):
    script = """
        mpirun -np 2 "$1/neighbours"
        mpirun -np 2 "$1/tracer" grep -c ^processor /proc/cpuinfo > cpus
        mpirun -np 2 true
    """
    words = ["sh", "-ec", script, "sh", programs]
    command = [*OSVHPC, "job", "run", "--nodes", f"{os.uname().nodename}:2", *words]
    guest = assert_shared_memory(tmp_path, large, command, words)
    assert (tmp_path / "cpus").read_text() == "2\n2\n"
    assert guest.stderr.count(b"using a Linux guest") == 1
    assert boots(tmp_path) == ["OSv", "OSv", "Linux", "OSv", "OSv"]
    assert ranks_by_guest(tmp_path) == [1, 1, 2, 1, 1]


@pytest.mark.long
@pytest.mark.parametrize("cause", ["asked", "site"])
def test_one_linux_guest_serves_the_whole_node(large, programs, tmp_path, tmp_path_factory, cause):
    site = tmp_path_factory.mktemp("site") / "config.yaml"
    site.write_text("site: {features_off: [unclot]}\n" if cause == "site" else "format: 1\n")
    env = large | {"OSVHPC_SITE_CONFIG": str(site)}
    flags, words = ["--guest", "linux"] * (cause == "asked"), ["-np", 2, programs / "neighbours"]
    command = [*OSVHPC, "mpirun", *flags, *words]
    guest = assert_shared_memory(tmp_path, env, command, ["mpirun", *words])
    assert (b"the site lets them share no memory" in guest.stderr) == (cause == "site")
    assert (boots(tmp_path), ranks_by_guest(tmp_path)) == (["Linux"], [2])


@pytest.mark.long
def test_unclot_false_keeps_the_guests_apart(large, programs, tmp_path):
    words = ["mpirun", "-np", 2, programs / "neighbours"]
    command = [*OSVHPC, "job", "run", "--vm", "unclot=false", *words]
    guest = run(command, tmp_path, large)
    assert (guest.status, b"neighbours 2\n" in guest.stdout) == (0, True), guest.stderr
    assert boots(tmp_path) == ["OSv", "OSv"]
    assert network_bytes(tmp_path) > 2 * MESSAGE_BYTES
