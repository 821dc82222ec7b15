"""Open MPI's launch agent: where mpirun would run `ssh HOST COMMAND`, it asks a node's agent."""

from __future__ import annotations

import os
from collections.abc import Callable

from osvhpc.core.processes import shell_status
from osvhpc.net import connections, messages
from osvhpc.net.messages import Message


class StartDaemon(Message):
    """Answered by any number of DaemonOutput, and then DaemonEnd."""

    host: str
    command: str
    env: dict[str, str]
    cwd: str


class DaemonOutput(Message):
    text: str


class DaemonEnd(Message):
    returncode: int


async def start_daemon(
    agent: connections.Address, host: str, command: str, show: Callable[[bytes], object]
) -> int:
    """Runs COMMAND for HOST, which is a node or a guest, and gives its exit status."""
    request = StartDaemon(host, command, dict(os.environ), os.getcwd())
    with await messages.call(agent, request) as connection:
        connection.break_on_silence()
        while True:
            match await messages.receive(connection, DaemonOutput, DaemonEnd):
                case DaemonOutput(text):
                    show(os.fsencode(text))
                case DaemonEnd(returncode):
                    return shell_status(returncode)
