"""A thread's registers in gdb's order for x86-64 Linux."""

from __future__ import annotations

import struct

from osvhpc.job.debug.target import Thread

_GENERAL = (
    *("rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "rsp"),
    *(f"r{number}" for number in range(8, 16)),
    *("rip", "eflags", "cs", "ss", "ds", "es", "fs", "gs"),
)
_LAST = ("orig_rax", "fs_base", "gs_base")
_HEAD, _TAIL = struct.Struct("<17Q7I"), struct.Struct("<3Q")
_STATUS, _TAG = 2, 4
# Where FXSAVE has each of the registers in between: its offset and size there, and gdb's size.
_FPU = (
    *((32 + 16 * number, 10, 10) for number in range(8)),
    *((0, 2, 4), (_STATUS, 2, 4), (_TAG, 1, 4), (12, 4, 4), (8, 4, 4), (20, 4, 4), (16, 4, 4)),
    (6, 2, 4),
    *((160 + 16 * number, 16, 16) for number in range(16)),
    (24, 4, 4),
)
_EMPTY = 3
"""gdb's tag word has two bits for each x87 register, and FXSAVE's has one, which means "in use"."""


def encode(thread: Thread) -> bytes:
    parts = []
    for offset, size, room in _FPU:
        value = thread.fpu[offset : offset + size]
        if offset == _TAG:
            tags = sum(_EMPTY << 2 * bit for bit in range(8) if not value[0] >> bit & 1)
            value = tags.to_bytes(2, "little")
        parts.append(value.ljust(room, b"\0"))
    head = _HEAD.pack(*(thread.registers[name] for name in _GENERAL))
    return head + b"".join(parts) + _TAIL.pack(*(thread.registers[name] for name in _LAST))


def decode(thread: Thread, data: bytes) -> Thread:
    """THREAD with the registers that gdb has sent."""
    values = (*_HEAD.unpack_from(data), *_TAIL.unpack(data[-_TAIL.size :]))
    fpu, at = bytearray(thread.fpu), _HEAD.size
    for offset, size, room in _FPU:
        fpu[offset : offset + size] = data[at : at + size]
        if offset == _TAG:
            tags = int.from_bytes(data[at : at + room], "little")
            fpu[offset] = sum(1 << bit for bit in range(8) if tags >> 2 * bit & _EMPTY != _EMPTY)
        at += room
    registers = dict(zip((*_GENERAL, *_LAST), values, strict=True))
    return thread._replace(registers=registers, fpu=bytes(fpu))
