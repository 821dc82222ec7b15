"""Making sure that no process outlives the one that started it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
JOB_SIGNALS = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU),
)
"""What a batch system or a terminal may send to every process of a job. They are meant for the
ranks, so whatever the ranks run on must outlive them."""


def die_with_parent(blocked: Iterable[int] = ()) -> Callable[[], None]:
    """A preexec_fn. The signal follows the thread that starts the child, so that must live on.

    The child starts with the BLOCKED signals blocked. Ignoring them would not do for QEMU, which
    installs handlers of its own."""
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def arm() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_BLOCK, blocked)

    return arm


def adopt_orphans() -> None:
    """Makes this process a subreaper: its orphaned descendants become its children."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def reap_orphans(own: Iterable[subprocess.Popen[bytes]]) -> None:
    """Waits for all children that have ended. Those in OWN keep their statuses."""
    known = {process.pid: process for process in own}
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if process := known.pop(ended.si_pid, None):
                process.poll()
            else:
                os.waitpid(ended.si_pid, 0)


def shell_status(returncode: int) -> int:
    """As a shell gives it. Python's is negative after a signal."""
    return 128 - returncode if returncode < 0 else returncode


def cpu_seconds(pid: int) -> float:
    """By the clock that clock_getcpuclockid would name, which is finer than /proc's."""
    return time.clock_gettime(~pid << 3 | 2)


def detach() -> None:
    """Makes a forked child a daemon, which holds none of its caller's descriptors or locks."""
    os.setsid()
    let_go_of_descriptors()


def let_go_of_descriptors() -> None:
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(nowhere, fd)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))


def children_by_parent() -> dict[int, list[int]]:
    """The processes that have not ended."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                state, parent, *rest = file.read().rpartition(b")")[2].split()
        except (OSError, ValueError):
            continue
        if state != b"Z" or int(rest[15]) > 1:  # its other threads may outlive its first
            children.setdefault(int(parent), []).append(int(name))
    return children


def descendants(root: int) -> list[int]:
    children = children_by_parent()
    found = list(children.get(root, ()))
    for pid in found:  # grows as it goes
        found += children.get(pid, ())
    return found
