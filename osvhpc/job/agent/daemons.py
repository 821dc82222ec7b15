"""Starts an MPI launcher's daemon for one of this node's guests, as ssh would on a host."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pwd
import signal

from osvhpc.core.processes import die_with_parent
from osvhpc.core.tasks import in_thread
from osvhpc.guests import toolchain
from osvhpc.job.node.node import Node
from osvhpc.job.protocol import rendezvous
from osvhpc.job.state import preemption
from osvhpc.net import messages
from osvhpc.net.connections import Connection, ConnectionLostError
from plm_osvrest.launch_agent import DaemonEnd, DaemonOutput, StartDaemon

RENAMER, HOSTNAME = "OSVHPC_RENAMER", "OSVHPC_HOSTNAME"
_OWN = ("OSVHPC_RUN_DIR", "TMPDIR", "SLURMD_NODENAME", "SLURM_NODEID", "PBS_NODENUM", "HOSTNAME")
"""These describe a node, so they come from this agent's environment, not the caller's."""


async def _environment(node: Node, host: str, given: dict[str, str]) -> dict[str, str]:
    env = {name: value for name, value in given.items() if name != rendezvous.IN_GUEST}
    env |= {name: os.environ[name] for name in _OWN if name in os.environ}
    if not os.path.isdir(env.get("TMPDIR", "/")):
        del env["TMPDIR"]
    for name in ("OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"):
        env[name] = str(node.context.folder)  # so that a killed daemon leaves nothing
    # Open MPI treats daemons with the same host name as one node, so each gets its guest's.
    if is_guest := any(slot.name == host for slot in node.slots):
        env |= {rendezvous.IN_GUEST: host, HOSTNAME: host}
    if is_guest or rendezvous.RANK_PROXY in env:
        env[RENAMER] = str(await in_thread(lambda: toolchain.build("host", ("-shared", "-fPIC"))))
    return env


def _shell() -> str:
    """Open MPI writes the command for the user's login shell."""
    with contextlib.suppress(KeyError):
        if os.path.basename(shell := pwd.getpwuid(os.getuid()).pw_shell) in ("csh", "tcsh"):
            return shell
    return "/bin/sh"


async def _forward(output: asyncio.StreamReader, connection: Connection) -> None:
    while data := await output.read(1 << 16):
        await messages.send(connection, DaemonOutput(os.fsdecode(data)))


async def serve(node: Node, connection: Connection, request: StartDaemon) -> None:
    connection.break_on_silence()
    # The SIGTERM that starts a grace time would make the daemon kill its ranks before their save.
    is_shielded = preemption.folder_of(node.context.ledger) is not None
    arm = die_with_parent([signal.SIGTERM] * is_shielded)

    def set_apart() -> None:
        os.setpgrp()  # a daemon signals its ranks' whole group, which may be its own
        arm()

    process = await asyncio.create_subprocess_exec(
        *(_shell(), "-c", request.command),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=await _environment(node, request.host, request.env),
        cwd=request.cwd if os.path.isdir(request.cwd) else None,
        preexec_fn=set_apart,
    )
    assert process.stdout
    forwarding = asyncio.create_task(_forward(process.stdout, connection))
    hung_up = asyncio.create_task(connection.read(1))
    try:
        await asyncio.wait([forwarding, hung_up], return_when=asyncio.FIRST_COMPLETED)
        if not hung_up.done():
            await messages.send(connection, DaemonEnd(await process.wait()))
    finally:
        for task in (forwarding, hung_up):
            task.cancel()
        with contextlib.suppress(ProcessLookupError):
            # Open MPI may put the daemon in a subshell.
            os.killpg(process.pid, signal.SIGKILL if is_shielded else signal.SIGTERM)
        with contextlib.suppress(ConnectionLostError, asyncio.CancelledError):
            await asyncio.gather(forwarding, hung_up, return_exceptions=True)
