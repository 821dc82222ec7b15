"""The command that a job's launchers run in place of ssh."""

from __future__ import annotations

import asyncio
import os
import shlex
import signal
import sys
from pathlib import Path

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.programs import find_program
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


def _starts_ranks_by_execvp(daemon: str) -> bool:
    """Whether a preloaded execvp will be called. A static program takes no preloads."""
    from osvhpc.composer.elf import elf_file

    try:
        imports = elf_file.facts(find_program(daemon)).imports
    except OsvhpcError:
        return False
    return "execvp" in imports


def _with_proxies(host: str, command: str) -> str:
    """COMMAND starts a launcher's daemon. One of Hydra's must be made to start rank proxies, unless
    its mpiexec has them already."""
    if "hydra_pmi_proxy" not in command:
        return command
    words = Path(f"/proc/{os.getppid()}/cmdline").read_bytes()
    if b"osvhpc\0exec\0" in words or os.fsencode(rendezvous.ENTRY) in words:
        return command
    if "hydra_bstrap_proxy" in command:  # Intel's
        other = intel_gtool.rival(os.fsdecode(words).split("\0"), os.environ)
        if not other and os.environ.get(intel_gtool.VARIABLE):
            return command
        cure = f"leave out {other}" if other else f"keep the job's {intel_gtool.VARIABLE}"
    elif os.environ.get("OMPI_MCA_odls") == rendezvous.IN_GUEST_STARTER:
        cure = "leave out orted=guest, which is for Open MPI 4"
    elif _starts_ranks_by_execvp(shlex.split(command)[0]):
        proxy = (sys.executable, "-I", "-S", rendezvous.ENTRY, "rank")
        os.environ[rendezvous.RANK_PROXY] = "\n".join(proxy)
        return f"exec {rendezvous.DAEMON} {command}"
    else:
        cure = "start it with `osvhpc mpirun`; OSVHPC_MPIRUN can name it"
    raise UsageError(f"this mpiexec would run its ranks outside the guests, on {host}", cure)


def main(arguments: list[str]) -> None:
    (folder, *words), launcher = arguments, os.getppid()
    while words[0].startswith("-"):  # options for ssh
        words.pop(0)
    # mpirun ends its daemons itself. If this process died first, mpirun would not wait for ranks.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # The daemon's command starts with a script of the job's, and the user may have set PATH anew.
    if (ours := os.path.join(folder, "bin")) not in (path := os.get_exec_path()):
        os.environ["PATH"] = os.pathsep.join([*path, ours])
    try:
        agent = _agent_of(Ledger(Path(folder)), words[0])
        command = _with_proxies(words[0], " ".join(words[1:]))
        sys.exit(
            asyncio.run(start_daemon(agent, words[0], command, lambda data: os.write(2, data)))
        )
    except OsvhpcError as error:
        if os.getppid() == launcher:  # or mpirun has ended, and the job with it
            sys.stderr.write(error.render())
        sys.exit(error.status)
