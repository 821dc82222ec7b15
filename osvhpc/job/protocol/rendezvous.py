"""How a node's rank proxies find their agent. If there is none, the first of them starts it."""

from __future__ import annotations

import errno
import fcntl
import marshal
import os
import signal
import socket
import struct
import sys
import zlib

from osvhpc.core import places

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable

ENTRY = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "entry.py")
LENGTH = struct.Struct("<I")
SUFFIX = ".door"  # of agents' sockets; jobs of earlier releases must still be found
_BACKLOG = 4096  # the kernel may allow less
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
"""A rank proxy tells its agent of these, besides forwarding them to its rank."""

JOB = "OSVHPC_JOB"
"""The id of the `osvhpc job run` that a process is part of."""
# How `osvhpc mpirun` reaches rank proxies. Open MPI passes OMPI_* variables to every node.
# How a daemon in a guest starts ranks: by fork, since pspawn gives dup2 its arguments backwards.
IN_GUEST_STARTER = "^pspawn"
AGENTS = ("OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent")  # Open MPI 4 and 5
PRIVATE_PREFIX = "OMPI_OSVHPC_"
GUEST_FLAG = f"{PRIVATE_PREFIX}GUEST"
VM_FLAG = f"{PRIVATE_PREFIX}VM"
SETTING_PREFIX = f"{PRIVATE_PREFIX}SET_"
CWD = f"{PRIVATE_PREFIX}CWD"
LAUNCH = f"{PRIVATE_PREFIX}LAUNCH"
"""The id of a one-shot job."""
JOB_HAS_ROOT = f"{PRIVATE_PREFIX}JOB_HAS_ROOT"
"""Tells an mpirun of a job's script to look the job's root up."""
JOB_CAN_MOVE = f"{PRIVATE_PREFIX}JOB_CAN_MOVE"
"""The ledger of a job whose launches may have to be started again, after a move."""
IN_GUEST = f"{PRIVATE_PREFIX}IN_GUEST"
"""The guest that a launcher's daemon was started for."""
RANK_PROXY = "OSVHPC_RANK_PROXY"
"""For a daemon of MPICH's: the words that runtime/host/hydra.c puts before each rank."""
DAEMON = "osvhpc-daemon"
"""The command on a job's PATH through which a launcher's daemon is started."""


def fork_agent(python: str = sys.executable, entry: str = ENTRY) -> dict[str, str]:
    """The variables that make Open MPI start each rank through a rank proxy."""
    if not {*" :;"} & {*python, *entry}:
        return dict.fromkeys(AGENTS, f"{python} -I -S {entry} rank")
    # Launchers split the command at those; `env -S` takes a variable as one word.
    names = (f"{PRIVATE_PREFIX}PYTHON", f"{PRIVATE_PREFIX}ENTRY")
    command = rf"/usr/bin/env -S${{{names[0]}}}\_-I\_-S\_${{{names[1]}}}\_rank"
    return {**dict.fromkeys(AGENTS, command), names[0]: python, names[1]: entry}


def pack(*message: object) -> bytes:
    """Both ends are one user's processes, so marshal serves, and costs no import. The native proxy
    reads version 2, which has no references."""
    data = marshal.dumps(message, 2)  # type: ignore[arg-type]
    return LENGTH.pack(len(data)) + data


def receive(connection: socket.socket) -> tuple[tuple[object, ...], list[int]]:
    """The next message and the descriptors sent with it; an empty one if the agent is gone."""
    try:
        head, fds, _, _ = socket.recv_fds(connection, LENGTH.size, 2, socket.MSG_WAITALL)
        return marshal.loads(connection.recv(LENGTH.unpack(head)[0], socket.MSG_WAITALL)), fds
    except (ConnectionError, struct.error, EOFError):
        return (), []


def job_key(job: str) -> str:
    return f"job {job}"


def socket_path(key: str) -> str:
    text = os.fsencode(f"{socket.gethostname()} {key}")
    name = f"{zlib.crc32(text):08x}{zlib.crc32(text[::-1]):08x}{SUFFIX}"
    return os.path.join(places.running(), name)


def has_listener(connection: socket.socket, address: str) -> bool:
    """Starts to connect, and never waits. Callers hold the folder's lock, which a starting agent
    needs before it accepts anyone, so waiting for room in its queue would never end."""
    connection.setblocking(False)
    error = connection.connect_ex(address)
    connection.setblocking(True)
    return error in (0, errno.EAGAIN)


def connect(key: str, *, stay: bool) -> tuple[socket.socket | None, socket.socket | None]:
    """A connection to KEY's agent. If there is none and STAY is set, also a listener for one."""
    running, name = os.path.split(socket_path(key))
    folder = os.open(running, os.O_RDONLY | os.O_DIRECTORY)
    address = f"/proc/self/fd/{folder}/{name}"  # a socket's own path may have only 107 bytes
    connection = socket.socket(socket.AF_UNIX)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        if has_listener(connection, address):
            fcntl.flock(folder, fcntl.LOCK_UN)
            connection.connect_ex(address)  # waits if the queue was full; RHEL 8's holds only 128
            return connection, None
        if not stay:
            connection.close()
            return None, None
        if os.path.lexists(address):
            os.unlink(address)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(address)
        listener.listen(_BACKLOG)
        connection.connect(address)
        return connection, listener
    finally:
        os.close(folder)


def _become_agent(listener: socket.socket, serve: Callable[[], object], keep_stderr: bool) -> None:
    """It must hold none of a rank's descriptors, or the launcher would wait for it."""
    os.dup2(listener.fileno(), 0)
    os.set_inheritable(0, True)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in (1,) if keep_stderr else (1, 2):
        os.dup2(nowhere, fd)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    os.environ.pop("LD_PRELOAD", None)
    serve()


def join(
    key: str, serve: Callable[[], object] | None = None, *, as_child: bool = False
) -> tuple[socket.socket, int]:
    """A connection to KEY's agent. A new agent is a new Python, or a fork that keeps our stderr and
    calls SERVE. With AS_CHILD its pid comes too, for the caller to wait for, or else 0."""
    connection, listener = connect(key, stay=True)
    assert connection
    if not listener:
        return connection, 0
    words = [sys.executable, ENTRY, "agent", socket_path(key)]
    with listener:
        if not (pid := os.fork()):
            try:
                os.setsid()  # launchers signal a rank's whole process group
                if as_child or not os.fork():
                    start = serve or (lambda: os.execv(sys.executable, words))
                    _become_agent(listener, start, keep_stderr=bool(serve))
            finally:
                os._exit(0)
    if not as_child:
        os.waitpid(pid, 0)
    return connection, pid if as_child else 0
