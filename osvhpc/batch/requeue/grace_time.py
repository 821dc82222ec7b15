"""How a Slurm job learns that it has been preempted, and that its grace time runs.

Slurm then signals the job's steps, but not its script. So the job keeps a step that only sleeps,
and asks Slurm whenever that step ends.
"""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import threading

from osvhpc.batch import remote_start

_RETRY_SECONDS = 60
_IN_GRACE_TIME = " PreemptTime=[0-9].* SuspendTime=None "
"""A job that was preempted by suspending it keeps that time after it has been resumed."""
_STEP = ("--overlap", "--nodes=1", "--ntasks=1", "--mem=0", "--mpi=none", "--cpu-bind=none")
_SLEEPER = ("--job-name=osvhpc-notice", "/bin/sleep", "infinity")


def _question(job: str) -> list[str]:
    return ["env", "SLURM_TIME_FORMAT=standard", "scontrol", "--oneliner", "show", "job", job]


def condition(job: str) -> str:
    """`is_running` for bash."""
    return f"{shlex.join(_question(job))} | command -p grep -q {shlex.quote(_IN_GRACE_TIME)}"


def is_running(job: str) -> bool:
    said = subprocess.run(_question(job), stdin=subprocess.DEVNULL, capture_output=True).stdout
    return bool(re.search(_IN_GRACE_TIME.encode(), said))


class Watch:
    def __init__(self, job: str) -> None:
        self._job, self._is_closed = job, threading.Event()
        self._step: subprocess.Popen[bytes] | None = None
        self._starting = threading.Lock()

    def wait(self) -> bool:
        """True once the grace time has begun, and False after `close`."""
        streams = subprocess.DEVNULL
        while True:
            with self._starting:
                if self._is_closed.is_set():
                    return False
                words = [*remote_start.plain_srun(os.environ), *_STEP, *_SLEEPER]
                self._step = step = subprocess.Popen(
                    words, stdin=streams, stdout=streams, stderr=streams, start_new_session=True
                )
            step.wait()
            if not self._is_closed.is_set() and is_running(self._job):
                return True
            # If Slurm refuses the step, this becomes a question each minute.
            if not self._is_closed.wait(_RETRY_SECONDS) and is_running(self._job):
                return True

    def close(self) -> None:
        with self._starting:
            self._is_closed.set()
            if self._step:
                self._step.terminate()
