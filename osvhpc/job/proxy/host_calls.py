"""Makes a rank's file and socket calls on the host, as the user."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import struct

from osvhpc.job.proxy.mapped_files import store
from osvhpc.runtime.abi import syscalls, wire

libc = ctypes.CDLL(None, use_errno=True)
_syscall = libc.syscall
_syscall.restype = ctypes.c_long
_syscall.argtypes = [ctypes.c_void_p] * 7
_bounce_buffers: list[memoryview] = []

_NUMBERS = syscalls.made_by_proxy()
ALLOWED = frozenset(_NUMBERS.values())
_FSTAT, _IOCTL, _OPENAT, _FSTATAT = map(
    _NUMBERS.__getitem__, ("fstat", "ioctl", "openat", "newfstatat")
)
_SIOCGIFCONF = 0x8912
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100


class Call:
    """One request. An argument with input or output is a buffer; any other is a number."""

    __slots__ = ("flags", "inputs", "number", "output_sizes", "tag", "trimmed", "values")

    def __init__(self, fields: tuple[int, ...], inputs: list[bytes]) -> None:
        self.tag, self.number, self.flags, self.trimmed = fields[:4]
        self.values = fields[4:10]
        self.output_sizes = fields[16:]
        self.inputs = inputs

    def may_wait(self) -> bool:
        if self.number != _OPENAT:
            return bool(self.flags & wire.CALL_BLOCKS)
        folder = ctypes.c_int(self.values[0]).value
        try:  # opening a named pipe waits for its other end
            path = self.inputs[1].rstrip(b"\0")
            return stat.S_ISFIFO(
                os.stat(path, dir_fd=None if folder == _AT_FDCWD else folder).st_mode
            )
        except (OSError, ValueError):
            return False


def take_call(data: bytearray) -> Call | None:
    """Removes the first call from DATA, if all of it is there."""
    if len(data) < wire.CALL.size:
        return None
    fields = wire.CALL.unpack_from(data)
    if max(fields[10:]) > wire.WIRE_MAX_BUFFER:
        raise ValueError("a call's buffer is too large")
    if len(data) < wire.CALL.size + sum(fields[10:16]):
        return None
    inputs, at = [], wire.CALL.size
    with memoryview(data) as view:
        for size in fields[10:16]:
            inputs.append(bytes(view[at : at + size]) if size else b"")
            at += size
    del data[:at]
    return Call(fields, inputs)


def _raw(number: int, *arguments: object) -> int:
    result: int = _syscall(number, *arguments, *[0] * (6 - len(arguments)))
    return -ctypes.get_errno() if result == -1 else result


def _forward(call: Call) -> tuple[int, list[bytes]]:
    arguments: list[object] = []
    outputs = []
    for index, (value, data, size) in enumerate(
        zip(call.values, call.inputs, call.output_sizes, strict=True), 1
    ):
        if size:
            buffer = ctypes.create_string_buffer(data, max(size, len(data)))
            outputs.append((buffer, size, index == call.trimmed))
            arguments.append(buffer)
        else:
            arguments.append(data or value)
    result = _raw(call.number, *arguments)
    if result < 0:
        return result, []
    parts = [
        ctypes.string_at(each, min(size, result) if cut else size) for each, size, cut in outputs
    ]
    if call.flags & wire.CALL_OPENS:
        status = ctypes.create_string_buffer(wire.STAT_SIZE)
        _raw(_FSTAT, result, status)
        parts.insert(0, status.raw)
    return result, parts


def _list_interfaces(fd: int, size: int) -> tuple[int, list[bytes]]:
    entries = ctypes.create_string_buffer(size)
    request = ctypes.create_string_buffer(
        struct.pack("iP", size, ctypes.addressof(entries) if size else 0)
    )
    if (result := _raw(_IOCTL, fd, _SIOCGIFCONF, request)) < 0:
        return result, []
    (filled,) = struct.unpack_from("i", request)
    return filled, [entries.raw[:filled]]


def _stat_names(folder: int, names: bytes) -> tuple[int, list[bytes]]:
    results = []
    for name in names.split(b"\0")[:-1]:
        status = ctypes.create_string_buffer(wire.STAT_SIZE)
        _raw(_FSTATAT, folder, name, status, _AT_SYMLINK_NOFOLLOW)
        results.append(status.raw)
    return len(results), results


def _write_changes(fd: int, data: bytes, changed: bytes, offset: int) -> None:
    changed += b"\0"
    start = changed.find(1)
    while start >= 0:
        end = changed.find(0, start)
        start = changed.find(1, start + os.pwrite(fd, data[start:end], offset + start))


def map_bounce_buffer(fd: int, port: int) -> memoryview:
    """Maps memory that the guest has too, and returns PORT's mailbox for replies."""
    import mmap

    _bounce_buffers.append(memoryview(mmap.mmap(fd, 0)))
    os.close(fd)
    return _bounce_buffers[0][wire.MAILBOXES_AT + port * wire.MAILBOX_SIZE :][: wire.MAILBOX_SIZE]


def _through_bounce_buffer(call: Call) -> int:
    fd, start, size, offset = call.values[:4]
    buffers, is_current = [_bounce_buffers[0][start : start + size]], offset >> 63
    if call.number == wire.CALL_READ_BOUNCE:
        return os.readv(fd, buffers) if is_current else os.preadv(fd, buffers, offset)
    return os.writev(fd, buffers) if is_current else os.pwritev(fd, buffers, offset)


def perform(call: Call) -> tuple[int, list[bytes]]:
    """The result, negative for an errno, and the call's output."""
    if call.number in ALLOWED:
        return _forward(call)
    try:
        if call.number == wire.CALL_CLOSE:
            os.close(call.values[0])
            return 0, []
        if call.number == wire.CALL_FLUSH:
            os.close(os.dup(call.values[0]))
            return 0, []
        if call.number == wire.CALL_STAT_NAMES:
            return _stat_names(call.values[0], call.inputs[1])
        if call.number == wire.CALL_WRITE_CHANGES:
            _write_changes(call.values[0], call.inputs[1], call.inputs[2], call.values[3])
            return 0, []
        if call.number == wire.CALL_LOAD:
            data = os.pread(call.values[0], call.output_sizes[1], call.values[3])
            data = b"" if data == bytes(len(data)) else data.rstrip(b"\0")
            return len(data), [data]
        if call.number == wire.CALL_STORE:
            return store(call.values[0], call.inputs[1], call.inputs[2], call.values[3]), []
        if call.number in (wire.CALL_READ_BOUNCE, wire.CALL_WRITE_BOUNCE):
            return _through_bounce_buffer(call), []
        if call.number == wire.CALL_INTERFACES:
            return _list_interfaces(call.values[0], call.output_sizes[1])
    except OSError as error:
        return -(error.errno or errno.EIO), []
    return -errno.ENOSYS, []
