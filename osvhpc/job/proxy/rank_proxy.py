"""The process that a launcher sees as the rank. It has the rank's streams, signals and status.

One starts for every rank, so it imports little, and only from the standard library.
"""

from __future__ import annotations

import fcntl
import os
import resource
import select
import signal
import socket
import sys

from osvhpc.core.descriptors import exit_descriptor
from osvhpc.core.errors import OsvhpcError, from_os_error
from osvhpc.core.programs import find_program
from osvhpc.job.protocol import rendezvous
from osvhpc.job.protocol.rendezvous import (
    AGENTS,
    CWD,
    GUEST_FLAG,
    PRIVATE_PREFIX,
    SETTING_PREFIX,
    VM_FLAG,
)
from osvhpc.job.proxy import launcher

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from osvhpc.job.proxy.host_calls import Call

_LIMITS = 16
_SPREAD_SECONDS = 0.1


def given_environment() -> dict[str, str]:
    """As this process got it, less our own variables. Python adds LC_CTYPE to os.environ."""
    with open("/proc/self/environ", "rb") as file:
        pairs = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    return {
        name: value
        for name, equals, value in pairs
        if equals and name not in AGENTS and not name.startswith(PRIVATE_PREFIX)
    }


def _inherited_descriptors() -> list[tuple[int, int, int, int, int]]:
    found = []
    for fd in sorted(map(int, os.listdir("/proc/self/fd"))):
        try:
            if os.get_inheritable(fd):
                status = os.fstat(fd)
                flags = fcntl.fcntl(fd, fcntl.F_GETFL)
                found.append((fd, flags, status.st_mode, status.st_dev, status.st_ino))
        except OSError:
            continue  # the listing's own
    return found


def _take_index_suffix(env: dict[str, str]) -> str:
    """mpirun's --index-argv-by-rank adds the rank to argv[0], which here is Python's."""
    suffix = f"-{env.get('OMPI_COMM_WORLD_RANK')}"
    if not sys.executable.endswith(suffix) or os.path.exists(sys.executable):
        return ""
    sys.executable = sys.executable.removesuffix(suffix)
    return suffix


def _describe(
    argv: list[str], env: dict[str, str], position: launcher.Position
) -> dict[str, object]:
    """The fields of core.ranks.RankRequest."""
    umask = os.umask(0)
    os.umask(umask)
    try:
        path = env.get("OMPI_exec_path", "") if position.launched else ""  # mpirun --path
        program, not_found = find_program(argv[0], also_here=position.launched, first=path), None
    except OsvhpcError as error:  # an image may have it
        program, not_found = "", (error.message, error.hint, error.status)
    set_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    ignored = [
        number
        for number in range(1, 65)
        if number not in set_by_python and signal.getsignal(number) == signal.SIG_IGN
    ]
    return {
        "pid": os.getpid(),
        "local_rank": position.local_rank,
        "launched": position.launched,
        "program": program,
        "not_found": not_found,
        "argv": [argv[0] + _take_index_suffix(env), *argv[1:]],
        "env": env,
        "cwd": os.getcwd(),
        "umask": umask,
        "cpus": sorted(os.sched_getaffinity(0)),
        "descriptors": _inherited_descriptors(),
        "limits": [resource.getrlimit(number) for number in range(_LIMITS)],
        "blocked": sum(1 << n - 1 for n in signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "ignored": sum(1 << n - 1 for n in ignored),
    }


def _print_error(text: object) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.write(2, os.fsencode(str(text)))
    except OSError:
        pass


class _Ended(Exception):
    """The rank is over, with this wait status."""

    def __init__(self, status: int) -> None:
        self.status = status


def _await_agent(agent: socket.socket, parent: list[int]) -> tuple[list[object], list[int]]:
    """Waits until the agent says to go on, and returns the values and descriptors that it sent."""
    while True:
        if agent.fileno() not in select.select([agent.fileno(), *parent], [], [])[0]:
            raise _Ended(signal.SIGKILL)
        message, fds = rendezvous.receive(agent)
        match message:
            case ("notice", text):
                _print_error(text)
            case ("go", *values):
                return values, fds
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


def _act_as_rank(
    argv: list[str], flags: tuple[str | None, list[str], str | None], role: str
) -> int:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    env = given_environment()
    position = launcher.position({} if role else env)
    launcher.close_leaked_descriptors(position, env)
    rank = _describe(argv, env, position) | {"role": role}
    # A launcher that is killed takes its ranks along. A shell that exits leaves its jobs running.
    parent = [exit_descriptor(os.getppid())] if position.launched else []
    agent, agent_pid, job = _join(position)
    greeting = {
        "rank": rank,
        "local_size": position.local_size,
        "flags": (flags[0] or os.environ.get("OSVHPC_GUEST", "").lower() or None, *flags[1:]),
        "spare_cpus": sorted(os.sched_getaffinity(os.getppid() if position.launched else 0)),
        "job": job,
        "guest": os.environ.get(rendezvous.IN_GUEST, ""),
    }
    try:
        agent.sendall(rendezvous.pack("rank", position.key, greeting))
        return _serve_rank(argv, agent, parent)
    finally:
        if agent_pid:
            agent.close()
            try:  # noqa: SIM105 (contextlib is slow to import)
                os.waitpid(agent_pid, 0)  # adds its CPU time, and QEMU's, to that of our children
            except ChildProcessError:
                pass


def _outlives_parent(has_had_sigterm: bool) -> bool:
    """A SIGTERM to the whole job kills a wrapper shell at once, and the rank must still get to
    handle its own, which may come a moment later."""
    if not has_had_sigterm:
        select.select([], [], [], _SPREAD_SECONDS)
    return has_had_sigterm or signal.SIGTERM in signal.sigpending()


def _serve_rank(argv: list[str], agent: socket.socket, parent: list[int]) -> int:
    """Gives the rank's wait status."""
    from osvhpc.job.proxy import (
        host_calls,
        relay,  # while the guest boots
    )
    from osvhpc.runtime.abi import wire

    (port,), (connection, *bounce_buffer) = _await_agent(agent, parent)
    assert isinstance(port, int)
    mailbox = host_calls.map_bounce_buffer(bounce_buffer[0], port) if bounce_buffer else None
    # One that was ignored from the start, as under nohup, is no order to end.
    ending = {n for n in rendezvous.ENDING_SIGNALS if signal.getsignal(n) != signal.SIG_IGN}
    reported: set[int] = set()

    def report(number: int) -> None:
        """The agent ends the rank if its guest cannot deliver the signal."""
        if number in ending and number not in reported:
            reported.add(number)
            agent.send(rendezvous.pack("signal", number))

    server = relay.Relay(socket.socket(fileno=connection), mailbox, report)
    while not (last := server.run([agent.fileno(), *parent])) or last.number == wire.CALL_FORK:
        if not last:
            if select.select(parent, [], [], 0)[0] and _outlives_parent(signal.SIGTERM in reported):
                parent = []
            else:
                _await_agent(agent, parent)
            continue
        agent.sendall(rendezvous.pack("port"))
        (port,), (fd,) = _await_agent(agent, parent)
        if child := server.fork(last, port, socket.socket(fileno=fd)):
            agent.close()
            last = child.run([exit_descriptor(os.getppid())])
            return _status(argv, last) if last else signal.SIGKILL
    status = _status(argv, last)
    # The last rank waits here until the guest is gone, so that nothing outlives the job.
    try:
        code = 128 + (status & 0x7F) if status & 0x7F else status >> 8
        agent.send(rendezvous.pack("ended", code, last.inputs[1]))
        server.stop_forwarding_signals()
        _await_agent(agent, parent)
    except _Ended as ended:  # a failure in cleaning up must not hide the rank's own
        return status or ended.status
    return status


def _status(argv: list[str], last: Call) -> int:
    from osvhpc.runtime.abi import wire

    if last.number == wire.CALL_EXIT:
        return last.values[0]
    call = last.inputs[0].rstrip(b"\0").decode(errors="replace") or "posix_spawn in a child"
    raise OsvhpcError(
        f"{argv[0]} called {call} on {socket.gethostname()}, which OSv cannot serve",
        "run it in a Linux guest, with --guest linux or OSVHPC_GUEST=linux",
    )


def run_under_mpirun(argv: list[str]) -> None:
    for name, value in list(os.environ.items()):
        if name.startswith(SETTING_PREFIX):
            os.environ.setdefault(name.removeprefix(SETTING_PREFIX), value)
    run(argv, os.environ.get(GUEST_FLAG), [os.environ.get(VM_FLAG, "")], os.environ.get(CWD))


def run(
    argv: list[str], guest: str | None, vm: list[str], cwd: str | None = None, role: str = ""
) -> None:
    """Runs ARGV in a guest, and ends this process as the program ended. Paths in the flags
    start from CWD."""
    try:
        try:
            status = _act_as_rank(argv, (guest, vm, cwd), role)
        except ValueError as error:
            raise OsvhpcError(f"the guest sent nonsense ({error})", "try --guest linux") from None
        except OSError as error:
            raise from_os_error(error) from None
    except OsvhpcError as error:
        _print_error(error.render())
        status = error.status << 8
    except _Ended as ended:
        status = ended.status
    if number := status & 0x7F:
        from osvhpc.job.proxy import signals

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would be Python's core
        signals.die_by(number)
    os._exit(128 + number if number else status >> 8)
