"""The start of the process that a launcher sees as the rank. It finds the node's agent, or starts
one, and describes the rank. Then it becomes the native proxy, which is in runtime/proxy/.

One may start for every rank, so it imports little, and only from the standard library.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import sys

from osvhpc.core.descriptors import exit_descriptor
from osvhpc.core.errors import OsvhpcError, from_os_error
from osvhpc.job.protocol import rendezvous
from osvhpc.job.proxy import description, launcher


def given_environment() -> dict[str, str]:
    """As this process got it, less our own variables."""
    return description.without_ours(description.environment_of(os.getpid()))


def _take_index_suffix(env: dict[str, str]) -> str:
    """mpirun's --index-argv-by-rank adds the rank to argv[0], which here is Python's."""
    suffix = f"-{env.get('OMPI_COMM_WORLD_RANK')}"
    if not sys.executable.endswith(suffix) or os.path.exists(sys.executable):
        return ""
    sys.executable = sys.executable.removesuffix(suffix)
    return suffix


def _print_error(text: object) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.write(2, os.fsencode(str(text)))
    except OSError:
        pass


class _Ended(Exception):
    """The rank is over, with this wait status."""

    def __init__(self, status: int) -> None:
        self.status = status


def _await_program(agent: socket.socket, parent: list[int]) -> str:
    """Waits until the agent has a guest for the rank, and gives the path of the native proxy."""
    while True:
        if agent.fileno() not in select.select([agent.fileno(), *parent], [], [])[0]:
            raise _Ended(signal.SIGKILL)
        match rendezvous.receive(agent)[0]:
            case ("notice", text):
                _print_error(text)
            case ("exec", str(path)):
                return path
            case ("fail", text, int(status)):
                _print_error(text)
                raise _Ended(status << 8)
            case ("killed", text, int(number)):
                _print_error(text)
                raise _Ended(number)
            case _:
                raise OsvhpcError(
                    f"the agent on {socket.gethostname()} ended, and the guest with it",
                    "if nobody killed it, `osvhpc doctor` may show why",
                )


def _join(position: launcher.Position) -> tuple[socket.socket, int, str]:
    """A connection to the agent, the agent's pid if it is our child, and the job's id."""
    if job := os.environ.get(rendezvous.JOB):
        if agent := rendezvous.connect(rendezvous.job_key(job), stay=False)[0]:
            return agent, 0, job
        raise OsvhpcError(
            f"job {job} has no agent on {socket.gethostname()}",
            f"use the job's own nodes; if it has ended, unset {rendezvous.JOB}",
        )
    launch = os.environ.get(rendezvous.LAUNCH)
    key = launch if launch and launcher.is_beside_mpirun(os.environ) else position.key
    # Of several rank proxies, the one that starts the agent may have to exit before the others.
    agent, pid = rendezvous.join(key, as_child=position.local_size == 1)
    return agent, pid, launch or position.job or os.urandom(4).hex()


def _act_as_rank(argv: list[str], flags: description.Flags, role: str) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    env = given_environment()
    position = launcher.position({} if role else env)
    launcher.close_leaked_descriptors(position, env)
    rank = description.rank(os.getpid(), argv, _take_index_suffix(env), env, os.getcwd(), position)
    # A launcher that is killed takes its ranks along. A shell that exits leaves its jobs running.
    launcher_pid = os.getppid() if position.launched else 0
    parent = [exit_descriptor(launcher_pid)] if launcher_pid else []
    agent, agent_pid, job = _join(position)
    greeting = description.greeting(
        rank | {"role": role}, position, flags, os.environ, launcher=launcher_pid, job=job
    )
    try:
        agent.sendall(rendezvous.pack("rank", position.key, greeting))
        program = _await_program(agent, parent)
        agent.set_inheritable(True)
        options = {"agent": agent.fileno(), "agent_child": agent_pid, "launcher": launcher_pid}
        os.execv(program, ["osvhpc-proxy", *(f"{k}={v}" for k, v in options.items()), "--", *argv])
    finally:
        if agent_pid:
            agent.close()
            try:  # noqa: SIM105 (contextlib is slow to import)
                os.waitpid(agent_pid, 0)  # adds its CPU time, and QEMU's, to that of our children
            except ChildProcessError:
                pass


def run_under_mpirun(argv: list[str]) -> None:
    os.environ.update(description.forwarded_settings(os.environ))
    run(argv, *description.mpiruns_flags(os.environ))


def run(
    argv: list[str], guest: str | None, vm: list[str], cwd: str | None = None, role: str = ""
) -> None:
    """Runs ARGV in a guest, and ends this process as the program ended. Paths in the flags
    start from CWD."""
    try:
        try:
            _act_as_rank(argv, (guest, vm, cwd), role)
        except OSError as error:
            raise from_os_error(error) from None
    except OsvhpcError as error:
        _print_error(error.render())
        status = error.status << 8
    except _Ended as ended:
        status = ended.status
    if number := status & 0x7F:
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        os.kill(os.getpid(), number)
    os._exit(128 + number if number else status >> 8)
