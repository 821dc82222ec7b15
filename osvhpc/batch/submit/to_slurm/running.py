"""Runs a Slurm job's script when something is left to do after it."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from osvhpc.core import processes
from osvhpc.core.group_signals import SPREAD_SECONDS, GroupSignals


def run(
    command: Sequence[str],
    env: Mapping[str, str],
    on_signal: Callable[[int], None] = lambda _: None,
) -> int:
    """Its status. It gets the signals that Slurm sends to the batch shell alone, which is us."""
    group_signals = GroupSignals()
    script = subprocess.Popen(command, env=env, close_fds=False)

    def pass_on(number: int, _: object) -> None:
        on_signal(number)
        time.sleep(SPREAD_SECONDS)
        if not group_signals.has_reached(script.pid, number):
            os.kill(script.pid, number)

    for number in processes.JOB_SIGNALS:
        signal.signal(number, pass_on)
    # It stays a zombie until our handlers are gone, so that its pid cannot be another's.
    os.waitid(os.P_PID, script.pid, os.WEXITED | os.WNOWAIT)
    for number in processes.JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    group_signals.close()
    return processes.shell_status(script.wait())
