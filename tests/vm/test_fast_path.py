"""Calls and data that go through memory which an OSv guest shares with its proxies."""

import os
import resource
from pathlib import Path

import pytest

from osvhpc.runtime.abi import wire
from tests.vm.harness import empty, processes_under, run, wait_until
from tests.vm.test_suspend import Steady


@pytest.mark.parametrize("largest_file", [resource.RLIM_INFINITY, 200 << 20], ids=["ram", "bounce"])
def test_large_transfers_with_every_kind_of_buffer(osv, programs, tmp_path, largest_file):
    """RAM that is larger than a file may be cannot be shared. At 4 GiB, it has a hole."""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, resource.RLIM_INFINITY))

    bare = run([programs / "bulk"], empty(tmp_path))
    command = osv.command("exec", programs / "bulk", vm="ram=4G")
    assert run(command, empty(tmp_path), osv.environment(), preexec_fn=limit) == bare
    assert bare.stdout.endswith(b"code 2 0\n")


def rings_in_use(folder):
    """The bytes of each pair of rings that a proxy has accepted."""
    (qemu,) = [pid for pid, line in processes_under(folder).items() if "qemu-system" in line]
    path = next(fd for fd in Path(f"/proc/{qemu}/fd").iterdir() if "bounce" in os.readlink(fd))
    with path.open("rb") as file:
        file.seek(wire.RINGS_AT)
        pairs = [file.read(wire.RINGS_SIZE) for _ in range(8)]
    replies = slice(wire.RINGS_SIZE // 2 + 256, None)
    return [pair for pair in pairs if any(pair[:8]) and any(pair[replies])]


def test_replies_come_through_the_rings_again_after_a_resume(osv, programs, tmp_path):
    with Steady(osv, programs, tmp_path) as job:
        job.must("suspend")
        job.must("resume")
        before = wait_until(lambda: rings_in_use(tmp_path))
        wait_until(lambda: rings_in_use(tmp_path) not in ([], before))
        job.assert_ends_whole()
