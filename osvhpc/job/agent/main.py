"""The start of a node agent's process. There is one for each job and node."""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import signal
import socket
from collections.abc import Iterable
from pathlib import Path

from osvhpc.core.processes import JOB_SIGNALS
from osvhpc.job.agent import preboot
from osvhpc.job.state.run_folders import RunFolder


def _prepare_process(blocked: Iterable[int] = ()) -> None:
    with contextlib.suppress(OSError):  # one that was forked still has its parent's command line
        Path("/proc/self/comm").write_text("osvhpc-agent")
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(OSError, ValueError):  # each rank takes a few
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _listener() -> socket.socket:
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    return listener


def for_launch(socket_path: str, command: str = "", launcher: int = 0) -> None:
    """A one-shot agent. Descriptor 0 listens at SOCKET_PATH. If `osvhpc mpirun` starts it ahead
    of the ranks, COMMAND is a digest of that command line, LAUNCHER is its pid, and our stderr
    is its own."""
    gc.disable()  # while modules load
    _prepare_process(JOB_SIGNALS)  # until there are handlers for them
    stderr = os.dup(2) if launcher else None
    os.dup2(1, 2)
    listener, early, run_folder = _listener(), preboot.Preboot(command, launcher), RunFolder()
    early.boot(run_folder.folder)
    import asyncio
    import logging

    from osvhpc.job.agent import one_shot

    logging.disable()
    gc.freeze()
    gc.enable()
    asyncio.run(one_shot.serve(listener, Path(socket_path), run_folder, early, stderr))
    if early.guess:
        early.guess.kill()
    run_folder.close()
    os._exit(0)  # the last rank proxy waits, and Python's own clean-up has nothing to add


def for_job(folder: str, not_on: str) -> None:
    """FOLDER is the job's ledger. The job's leader has started the agent of NOT_ON itself."""
    _prepare_process()
    import logging

    from osvhpc.job.agent import persistent

    logging.disable()
    persistent.main(Path(folder), not_on)
