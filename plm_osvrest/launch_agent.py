"""Open MPI's launch agent: where mpirun would run `ssh HOST COMMAND`, it asks a node's agent."""

from __future__ import annotations

import os
from collections.abc import Callable

from osvhpc.core.processes import shell_status
from osvhpc.net import lines


async def start_daemon(
    agent: lines.Address, host: str, command: str, show: Callable[[bytes], object]
) -> int:
    """Runs COMMAND for HOST, which is a node or a guest, and gives its exit status."""
    request = {"host": host, "command": command, "env": dict(os.environ), "cwd": os.getcwd()}
    with await lines.call(agent, "daemon", **request) as line:
        line.break_on_silence()
        while "status" not in (message := await line.receive()):
            show(os.fsencode(message["output"]))
    return shell_status(message["status"])
