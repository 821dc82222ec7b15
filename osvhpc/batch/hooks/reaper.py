"""A process of the hook's that outlives whatever the hook starts as a user, and then kills it.

A hook's children are in no job, so the batch system would never end them. And the user has a say in
what they run, through settings, kernels and caches. So their ending cannot be left to themselves.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

from osvhpc.core import processes

_WATCH_SECONDS = 0.5


def _has_children() -> bool:
    """Reaps those that have ended."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _kill_all() -> None:
    """Only a child's pid is sure to be still its own. Its children are ours in the next round."""
    while _has_children():
        for pid in processes.children_by_parent().get(os.getpid(), ()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def run(work: Callable[[], str], may_stay: Callable[[], bool]) -> str:
    """WORK's answer, from a forked process. What WORK leaves running is killed unless, and as soon
    as no longer, MAY_STAY. The answer is empty if WORK raised an exception."""
    readable, writable = os.pipe()
    if os.fork():
        os.close(writable)
        with open(readable, "rb") as answer:
            return os.fsdecode(answer.read())
    try:
        os.setsid()  # the batch system kills a hook's process group
        processes.adopt_orphans()
        answer_bytes = os.fsencode(work())
        if not may_stay():
            _kill_all()
        with open(writable, "wb") as to_hook:
            to_hook.write(answer_bytes)
        processes.let_go_of_descriptors()
        while _has_children() and may_stay():
            time.sleep(_WATCH_SECONDS)
    finally:
        try:
            _kill_all()
        finally:
            os._exit(0)
