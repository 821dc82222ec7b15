"""The signals that are sent to a rank proxy, and that it passes on to its rank.

Masks are set with the system call itself, since glibc hides signals 32 and 33 from its callers.
"""

from __future__ import annotations

import ctypes
import os
import signal
import struct

from osvhpc.job.proxy.host_calls import libc
from osvhpc.runtime.abi import wire

CANCEL = 16
"""Interrupts a thread that waits in a call for the rank. Linux never sends it on x86-64."""

_RT_SIGACTION, _RT_SIGPROCMASK = 13, 14
_MASK_SIZE = 8
# Stops from the terminal must stop the proxy, like any job.
_FORWARDED = 2**64 - 1 - (1 << signal.SIGTTIN - 1) - (1 << signal.SIGTTOU - 1)
_INFO = struct.Struct(f"<I8xI{wire.SIGNAL_INFO_SIZE - 16}x")  # a signalfd_siginfo's number and pid


def _set_mask(mask: int) -> None:
    libc.syscall(_RT_SIGPROCMASK, signal.SIG_SETMASK, struct.pack("Q", mask), 0, _MASK_SIZE, 0, 0)


def block(*, cancellable: bool = False) -> None:
    """Blocks the forwarded signals in this thread. glibc unblocks some when it starts a thread."""
    _set_mask(_FORWARDED & ~(cancellable << CANCEL - 1))


def die_by(number: int) -> None:
    """Ends this process by the signal's default action."""
    libc.syscall(_RT_SIGACTION, number, bytes(32), 0, _MASK_SIZE, 0, 0)
    _set_mask(_FORWARDED & ~(1 << number - 1))
    os.kill(os.getpid(), number)


class Receiver:
    """From its making on, signals do not act on the proxy, but make PENDING readable.

    A thread that waits in a call cannot block CANCEL. When it gets that, HANDLED is readable."""

    def __init__(self) -> None:
        self.handled, self._handled_writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.signal(CANCEL, lambda *_: None)
        block()
        signal.set_wakeup_fd(self._handled_writer, warn_on_full_buffer=False)
        flags = os.O_CLOEXEC | os.O_NONBLOCK
        self.pending: int = libc.signalfd(-1, struct.pack("Q120x", _FORWARDED), flags)
        if self.pending < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for fd in (self.pending, self.handled, self._handled_writer):
            os.close(fd)

    def take(self) -> bytes | None:
        """A pending signal's struct signalfd_siginfo."""
        try:
            info = os.read(self.pending, wire.SIGNAL_INFO_SIZE)
        except BlockingIOError:
            return None
        # When a write finds a broken pipe, the guest raises SIGPIPE itself.
        return None if _INFO.unpack(info) == (signal.SIGPIPE, os.getpid()) else info

    def take_cancel(self) -> bytes | None:
        """The same for CANCEL, if a waiting thread has had it since the last call of this."""
        try:
            return _INFO.pack(CANCEL, 0) if CANCEL in os.read(self.handled, 1 << 16) else None
        except BlockingIOError:
            return None
