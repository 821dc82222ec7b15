"""Tells whether a signal came to this process alone, or to its whole process group or job.

A terminal, `timeout` and a batch system signal many processes at once. A parent that passed such a
signal on would give its child a second one, and mpirun takes a second one as an order to hurry.
Linux does not say who else got a signal. So an idle child blocks them all, and what is pending
there was sent to more than us.
"""

from __future__ import annotations

import os
import signal

SPREAD_SECONDS = 0.1
"""How long a sender may take to get from one process to the next. Wait so long before asking."""


def _start_idle_child() -> tuple[int, int]:
    """Its pid, and the pipe whose closing ends it."""
    readable, writable = os.pipe()
    files = [
        (os.POSIX_SPAWN_DUP2, readable, 0),
        (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    blocked = signal.valid_signals()
    pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=files, setsigmask=blocked)
    os.close(readable)
    return pid, writable


def _pending(pid: int) -> set[int]:
    try:
        with open(f"/proc/{pid}/status") as status:
            mask = next(int(line.split()[1], 16) for line in status if line.startswith("ShdPnd:"))
    except OSError:
        return set()
    return {number for number in range(1, 65) if mask >> number - 1 & 1}


class GroupSignals:
    def __init__(self) -> None:
        self.pid, self._pipe = _start_idle_child()
        self._seen: set[int] = set()

    def has_reached(self, pid: int, number: int) -> bool:
        """Whether process PID got the signal that we just got. Ask once for each signal."""
        if pending := _pending(self.pid):
            self._seen |= pending
            replacement = _start_idle_child()  # a pending signal cannot be cleared from outside
            self.close()
            self.pid, self._pipe = replacement
        was_shared = number in self._seen
        self._seen.discard(number)
        try:
            return was_shared and os.getpgid(pid) == os.getpgrp()
        except ProcessLookupError:
            return was_shared

    def close(self) -> None:
        os.close(self._pipe)
        try:
            if not os.waitpid(self.pid, os.WNOHANG)[0]:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
        except ChildProcessError:
            pass  # somebody killed it, and the caller has reaped it
