"""Stores the bytes that a rank changed in a mapped file, and no others.

The changes may be millions of short runs, too many for a write each. So the file is mapped here
too, and the kernel scatters the runs into that mapping. Like the rank's own stores on Linux, this
ignores O_APPEND and never makes the file longer. A full disk gives an error, not a SIGBUS.
"""

from __future__ import annotations

import ctypes
import errno
import os
from array import array
from itertools import accumulate

from osvhpc.core.descriptors import memory_file

# Not the mmap module: it closes a copy of the descriptor, which would drop the rank's POSIX locks.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_long
_libc.mmap.argtypes = _libc.process_vm_readv.argtypes = [ctypes.c_long] * 6
_libc.preadv.argtypes = [ctypes.c_long] * 4
_libc.munmap.argtypes = [ctypes.c_long] * 2
_READ_WRITE, _MAP_SHARED = 3, 1
_VECTOR_WORDS = 2 * 1024  # IOV_MAX addresses and sizes


def _copy(data: bytes, vector: array[int]) -> int:
    """Copies DATA to at most IOV_MAX addresses and sizes, and gives how many bytes arrived."""
    address, count = vector.buffer_info()[0], len(vector) // 2
    source = array("B", data)
    whole = array("Q", source.buffer_info())
    got: int = _libc.process_vm_readv(os.getpid(), address, count, whole.buffer_info()[0], 1, 0)
    # That needs no descriptor, of which the rank may have left none. But some containers forbid it.
    if got < 0 and ctypes.get_errno() in (errno.EPERM, errno.ENOSYS):
        with open(memory_file("changes"), "wb") as file:
            file.write(data)
            file.flush()
            got = _libc.preadv(file.fileno(), address, count, 0)
    return max(got, 0)


def _scatter(data: bytes, vector: array[int]) -> int:
    done = 0
    for start in range(0, len(vector), _VECTOR_WORDS):
        part = vector[start : start + _VECTOR_WORDS]
        end = done + sum(part[1::2])
        done += _copy(data[done:end], part)
        if done < end:
            break
    return done


def store(fd: int, runs: bytes, data: bytes, offset: int) -> int:
    """Serves CALL_STORE, and gives 0 or a negative errno."""
    steps = array("I", runs)
    span = sum(steps)
    start = _libc.mmap(0, span, _READ_WRITE, _MAP_SHARED, fd, offset)
    if start == -1:
        return -ctypes.get_errno()
    try:
        vector = array("Q", steps)
        vector[::2] = array("Q", accumulate(steps, initial=start))[1::2]
        done = _scatter(data, vector)
    finally:
        _libc.munmap(start, span)
    if done == len(data):
        return 0
    for address, size in zip(vector[::2], vector[1::2], strict=True):
        if done < size:  # bytes past the end are lost on Linux too, if the file was just truncated
            was_truncated = offset + address - start + done >= os.fstat(fd).st_size
            return 0 if was_truncated else -errno.EFAULT
        done -= size
    return -errno.EINVAL
