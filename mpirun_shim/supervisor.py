"""Stays as the parent of mpirun and of this node's agent, and ends as mpirun ended.

Only a parent learns mpirun's status, which the job's record needs. And a process's CPU time reaches
`time` or a batch system only through parents that wait for their children.
"""

from __future__ import annotations

import os
import resource
import signal
import sys
import time
from collections.abc import Iterable
from typing import NoReturn

from osvhpc.core import group_signals
from osvhpc.core.errors import from_os_error
from osvhpc.job.state import event_log

_AGENT_SECONDS = 10
# A background job that uses its terminal must stop, and this process with it.
_FORWARDED = signal.valid_signals() - {signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU}


def become(program: str, words: list[str], env: dict[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, words, env)


def start(program: str, words: list[str], env: dict[str, str], mask: Iterable[int]) -> int:
    from osvhpc.core import processes  # slow to import, so the agent has been started first

    die_with_parent = processes.die_with_parent()
    if pid := os.fork():
        return pid
    status = 126
    try:
        die_with_parent()
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        become(program, words, env)
    except OSError as error:
        failure = from_os_error(error)
        print(failure.render(), end="", file=sys.stderr, flush=True)
        status = failure.status
    finally:
        os._exit(status)


def _raise_default(number: int) -> None:
    """Gives this process the signal's default action."""
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def wait_for_mpirun(pid: int) -> int:
    """Its exit code, or minus the signal that killed it."""
    shared = group_signals.GroupSignals()
    try:
        while True:
            changed, status = os.waitpid(pid, os.WNOHANG | os.WUNTRACED)
            if changed and not os.WIFSTOPPED(status):
                return os.waitstatus_to_exitcode(status)
            if changed and os.WSTOPSIG(status) == signal.SIGTSTP:
                _raise_default(signal.SIGTSTP)  # the shell waits for us to stop
            if (number := signal.sigwait({*_FORWARDED, signal.SIGCHLD})) != signal.SIGCHLD:
                time.sleep(group_signals.SPREAD_SECONDS)
                if not shared.has_reached(pid, number):
                    os.kill(pid, number)
    finally:
        shared.close()


def _wait_for_agent(pid: int) -> None:
    os.kill(pid, signal.SIGTERM)  # it may still be waiting for a first rank
    deadline = time.monotonic() + _AGENT_SECONDS
    while not os.waitpid(pid, os.WNOHANG)[0] and (left := deadline - time.monotonic()) > 0:
        signal.sigtimedwait([signal.SIGCHLD], left)


def hold_signals() -> Iterable[int]:
    """Call it before starting the agent. It returns the mask that mpirun is to have."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, children leave no status
    return signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})


def _unless_stopped(code: int, ledger_folder: str) -> int:
    """The ranks of a job that is saved and stopped all end with one status. But Hydra kills the
    others when the first has ended, and may then report that signal."""
    from pathlib import Path  # only a failure pays for these imports

    from osvhpc.job.protocol.snapshot import StoppedError
    from osvhpc.job.state.ledger import Ledger

    is_stopped = any(each["event"] == "stopped" for each in Ledger(Path(ledger_folder)).events())
    return StoppedError.status if is_stopped else code


def run(
    program: str,
    words: list[str],
    env: dict[str, str],
    *,
    mask: Iterable[int],
    agent: int,
    ledger_folder: str,
) -> NoReturn:
    code = wait_for_mpirun(start(program, words, env, mask))
    if code > 0:
        code = _unless_stopped(code, ledger_folder)
    status = 128 - code if code < 0 else code
    event_log.append(ledger_folder, "launcher", "job-end", status=status)
    if agent:
        _wait_for_agent(agent)
    end_as(code)


def end_as(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would be Python's core
        _raise_default(-code)
    os._exit(128 - code if code < 0 else code)
