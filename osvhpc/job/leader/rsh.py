"""The command that a job's launchers run in place of ssh."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from pathlib import Path

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.job.protocol import intel_gtool, rendezvous
from osvhpc.job.state.ledger import Ledger
from osvhpc.net import connections
from plm_osvrest.launch_agent import start_daemon


def _agent_of(ledger: Ledger, host: str) -> connections.Address:
    for number, (name, _) in ledger.roster().items():
        if name == host and (found := ledger.locate(number)):
            return found.agent
    for node, address in ledger.agents().items():
        if connections.same_host(node, host):
            return address
    raise OsvhpcError(
        f"{host} is not one of the job's nodes or guests", "leave out mpirun's list of hosts"
    )


def _is_unintercepted_hydra(command: str) -> bool:
    """Whether the caller is an mpiexec that bypassed our shim or tool, and starts no proxies."""
    if "hydra_pmi_proxy" not in command:
        return False
    words = Path(f"/proc/{os.getppid()}/cmdline").read_bytes()
    if b"osvhpc\0exec\0" in words:
        return False
    if "hydra_bstrap_proxy" in command:  # Intel's
        other = intel_gtool.rival(os.fsdecode(words).split("\0"), os.environ)
        return bool(other) or not os.environ.get(intel_gtool.VARIABLE)
    return os.fsencode(rendezvous.ENTRY) not in words


def main(arguments: list[str]) -> None:
    (folder, *words), launcher = arguments, os.getppid()
    while words[0].startswith("-"):  # options for ssh
        words.pop(0)
    # mpirun ends its daemons itself. If this process died first, mpirun would not wait for ranks.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    try:
        agent = _agent_of(Ledger(Path(folder)), words[0])
        command = " ".join(words[1:])
        if _is_unintercepted_hydra(command):
            raise UsageError(
                f"this mpiexec would run its ranks outside the guests, on {words[0]}",
                "start it with `osvhpc mpirun`; OSVHPC_MPIRUN can name it",
            )
        sys.exit(
            asyncio.run(start_daemon(agent, words[0], command, lambda data: os.write(2, data)))
        )
    except OsvhpcError as error:
        if os.getppid() == launcher:  # or mpirun has ended, and the job with it
            sys.stderr.write(error.render())
        sys.exit(error.status)
