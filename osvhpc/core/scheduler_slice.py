"""Lets a thread that vCPUs wait for take a core from them as soon as it wakes."""

from __future__ import annotations

import ctypes
import os
import struct

_SCHED_SETATTR, _KEEP_POLICY, _NANOSECONDS = 314, 8, 100_000


def shorten(thread: int = 0) -> None:
    """Since Linux 6.12, a thread preempts another only if its scheduler slice is shorter.
    A short slice gives it no more CPU time in all. Older kernels ignore the request."""
    nice = os.getpriority(os.PRIO_PROCESS, thread)
    wanted = struct.pack("<IIQiIQ16x", 48, 0, _KEEP_POLICY, nice, 0, _NANOSECONDS)
    ctypes.CDLL(None).syscall(_SCHED_SETATTR, thread, wanted, 0)
