"""The status with which `osvhpc mpirun` ends."""

import subprocess
import sys

import pytest

from osvhpc.job.state import event_log

LAUNCH = """
import sys
from mpirun_shim import supervisor
mask = supervisor.hold_signals()
supervisor.run("/bin/sh", ["sh", "-c", "exit 9"], {}, mask=mask, agent=0, ledger_folder=sys.argv[1])
"""


@pytest.mark.parametrize(("event", "status"), [("guest-end", 9), ("stopped", 75)])
def test_it_is_the_launchers_unless_the_job_was_stopped(tmp_path, event, status):
    (tmp_path / "events").mkdir()
    event_log.append(tmp_path, "n1", event)
    assert subprocess.run([sys.executable, "-c", LAUNCH, tmp_path]).returncode == status
