"""The suite's own tests of every guest and feature, run again under KVM."""

import os
import subprocess
import sys

import pytest

from tests.guests import OSV_KINDS, usable
from tests.lab.node import CHECKOUT

pytestmark = [pytest.mark.long, pytest.mark.timeout(4 * 3600)]
_CLUSTER = ("--root", "--module=bridge", "--module=veth", "--module=tun", "--module=sch_tbf")
ON_OSV = {
    "simplefoam": ["tests/vm/test_mpi.py", "-k", "openfoam and osv-"],
    "behaviour": ["tests/vm/test_behaviour.py", "-k", "osv-"],
    "guests-and-unclot": ["tests/vm/test_jobs.py", "-k", "osv-"],
    "composed-images": ["tests/vm/test_images.py"],
    "suspending": ["tests/vm/test_clocks.py", "tests/vm/test_suspend.py", "-k", "osv-"],
    "moving": [*_CLUSTER, "tests/batch/test_moving.py::test_a_waiting_guest_moves"],
}
ON_LINUX = {
    "built-in": [
        *(f"tests/vm/test_{name}.py" for name in ("behaviour", "mpi", "jobs")),
        *("-k", "linux and not osv-"),
    ],
    "cloud": ["tests/vm/test_behaviour.py", "-k", "cloud"],
}


def run_under_kvm(arguments):
    command = [sys.executable, "-m", "tests.lab.suite", "-q", *arguments]
    env = os.environ | {"OSVHPC_TEST_STRICT": "1"}
    assert subprocess.run(command, cwd=CHECKOUT, env=env).returncode == 0


@pytest.mark.parametrize("part", ON_OSV)
def test_on_osv(part):
    usable(OSV_KINDS[0])
    run_under_kvm(ON_OSV[part])


@pytest.mark.parametrize("part", ON_LINUX)
def test_on_linux(part):
    run_under_kvm(ON_LINUX[part])
