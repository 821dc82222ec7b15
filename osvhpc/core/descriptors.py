"""Descriptors that not every Python or kernel offers.

conda's Python is built without os.memfd_create and os.pidfd_open, and RHEL 8's kernel has no
pidfd. Every rank proxy imports this module, so it imports ctypes only where it must.
"""

from __future__ import annotations

import _thread
import errno
import os
import select
import signal

_SYS_PIDFD_OPEN = 434
_PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE
_MFD_CLOEXEC = 1
_POLL_MILLISECONDS = 200
# Among the fields of /proc/PID/stat that follow the command's name
_STATE, _THREADS = 0, 17


def memory_file(name: str) -> int:
    """An empty file in memory that has no path. It is closed on exec. NAME shows in /proc."""
    return _call_libc("memfd_create", os.fsencode(name), _MFD_CLOEXEC)


def punch_hole(fd: int, size: int) -> None:
    """Frees the first SIZE bytes of a file, which then read as zeros. Its length stays."""
    import ctypes

    _call_libc("fallocate", fd, _PUNCH_HOLE, ctypes.c_long(0), ctypes.c_long(size))


def exit_descriptor(pid: int) -> int:
    """Becomes readable once process PID has ended, and stays so. The caller polls and closes it,
    but never reads it. A child is not reaped.

    Without pidfd a thread of this process keeps watch, so the descriptor is of use after a fork
    only while this process lives. The end of a process that is no child is then seen up to a fifth
    of a second late."""
    try:
        if pidfd_open := getattr(os, "pidfd_open", None):
            return int(pidfd_open(pid))
        return _call_libc("syscall", _SYS_PIDFD_OPEN, pid, 0)
    except OSError as error:
        # A container's seccomp filter answers EPERM to calls that it does not know.
        if error.errno not in (errno.ENOSYS, errno.EPERM, errno.ESRCH):
            raise
    return _watch_in_thread(pid)


def _call_libc(function: str, *arguments: object) -> int:
    import ctypes

    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _watch_in_thread(pid: int) -> int:
    try:
        # Once open, this file names the same process even if its number is given out again.
        stat = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        stat = None  # it has ended, or /proc hides other users' processes
    readable, writable = os.pipe()
    # The thread inherits this mask, so it never takes a signal that is meant for a signalfd.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        # Before 3.11.6, Python can crash if it exits while a thread has yet to start.
        (started := _thread.allocate_lock()).acquire()
        _thread.start_new_thread(_watch, (pid, stat, writable, started))
        started.acquire()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return readable


def _watch(pid: int, stat: int | None, writable: int, started: _thread.LockType) -> None:
    started.release()
    try:
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        except ChildProcessError:
            abandoned = select.poll()
            abandoned.register(writable, select.POLLERR)
            while _is_running(pid, stat):
                if abandoned.poll(_POLL_MILLISECONDS):
                    return
        os.write(writable, b"\0")  # closing is not enough: a forked child may hold a copy
    except BrokenPipeError:
        pass  # the caller has closed its end
    finally:
        os.close(writable)
        if stat is not None:
            os.close(stat)


def _is_running(pid: int, stat: int | None) -> bool:
    try:
        if stat is None:
            os.kill(pid, 0)
            return True
        fields = os.pread(stat, 4096, 0).rpartition(b")")[2].split()
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    # A process whose first thread has ended shows as a zombie while its other threads run.
    return fields[_STATE] not in b"ZX" or int(fields[_THREADS]) > 1
