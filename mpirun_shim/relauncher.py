"""In a job with several nodes, stays as the parent of mpirun, and starts it again after a move."""

from __future__ import annotations

import os
import signal
import stat
from typing import NoReturn

from mpirun_shim import supervisor
from osvhpc.job.protocol import rendezvous
from osvhpc.job.proxy import starter
from osvhpc.job.state.relaunch import Relaunch

_POLL_SECONDS = 0.02


def _input_offset() -> int | None:
    """None if a second mpirun could not be given the same input."""
    try:
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode) or os.path.samestat(status, os.stat(os.devnull)):
            return os.lseek(0, 0, os.SEEK_CUR)
    except OSError:
        pass
    return None


def run(program: str, words: list[str], env: dict[str, str], ledger: str) -> NoReturn:
    env = starter.put_first(env)
    if (offset := _input_offset()) is None:
        supervisor.become(program, words, env)
    relaunch = Relaunch(ledger)
    mask = supervisor.hold_signals()
    while True:
        with relaunch.supervising():
            relaunch.take_order()
            code = supervisor.wait_for_mpirun(supervisor.start(program, words, env, mask))
        while relaunch.is_held() and not relaunch.is_ordered():
            if ending := signal.sigtimedwait(rendezvous.ENDING_SIGNALS, _POLL_SECONDS):
                supervisor.end_as(-ending.si_signo)
        if not relaunch.is_ordered():
            supervisor.end_as(code)
        os.lseek(0, offset, os.SEEK_SET)
