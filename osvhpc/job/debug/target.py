"""A process in a guest, as its runtime shows it to a debugger."""

from __future__ import annotations

import asyncio
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

from osvhpc.core.errors import OsvhpcError
from osvhpc.runtime.abi import debug
from plm_osvrest.client import RestClient

REGISTERS = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx"),
    *("rsi", "rdi", "orig_rax", "rip", "cs", "eflags", "rsp", "ss", "fs_base", "gs_base"),
    *("ds", "es", "fs", "gs"),
)
"""The order of Linux's struct user_regs_struct."""
_RESULT = struct.Struct("<q")
_NAME = 16
_PAGE = 4096
_STOP_TRIES, _STOP_PAUSE = 100, 0.02


class TargetError(OsvhpcError):
    """The guest answered, but could not do it."""


class Thread(NamedTuple):
    id: int
    signal: int
    """The one that it stopped for, or 0."""
    stopped: bool
    name: str
    registers: dict[str, int]
    fpu: bytes
    """As FXSAVE stores it."""


class Action(NamedTuple):
    thread: int
    signal: int = 0
    step: bool = False


def _threads(data: bytes) -> list[Thread]:
    found = []
    for number, signal, stopped, _, *rest in debug.THREAD.iter_unpack(data):
        name, fpu = bytes(rest[:_NAME]), bytes(rest[_NAME + len(REGISTERS) :])
        registers = dict(zip(REGISTERS, rest[_NAME:], strict=False))
        text = name.partition(b"\0")[0].decode(errors="replace")
        found.append(Thread(number, signal, bool(stopped), text, registers, fpu))
    return found


class Target:
    def __init__(self, client: RestClient, process: int) -> None:
        self._client, self.process = client, process
        self._pages: dict[int, bytes] = {}
        """What has been read since it last ran. gdb reads a few bytes at a time."""
        self.status = 0
        """As wait gives it, once the process has no threads."""

    async def _ask(
        self, operation: int, data: bytes = b"", address: int = 0, size: int = 0
    ) -> bytes:
        command = debug.COMMAND.pack(operation, self.process, address, size or len(data))
        # A request that is given up would leave its answer to the agent's next one.
        answer = await asyncio.shield(self._client.request("POST", "/debug", body=command + data))
        (result,) = _RESULT.unpack_from(answer)
        if result < 0:
            raise TargetError(f"cannot debug process {self.process}: {os.strerror(-result)}")
        self.status = result
        return answer[_RESULT.size :]

    async def family(self) -> list[tuple[int, str]]:
        """The ids and names of a rank's processes. The target must be the pid in /ranks."""
        return [(each.id, each.name) for each in _threads(await self._ask(debug.DEBUG_LIST))]

    async def attach(self) -> tuple[bytes, bytes]:
        """Gives the program's path and its auxiliary vector."""
        program, _, vector = (await self._ask(debug.DEBUG_ATTACH)).partition(b"\0")
        return program, vector

    async def threads(self) -> list[Thread]:
        return _threads(await self._ask(debug.DEBUG_THREADS))

    async def stop(self) -> list[Thread]:
        """A thread in a call that nothing interrupts is given up on, and stops afterwards."""
        for _ in range(_STOP_TRIES):
            threads = _threads(await self._ask(debug.DEBUG_STOP))
            if all(thread.stopped for thread in threads):
                break
            await asyncio.sleep(_STOP_PAUSE)
        return threads

    async def read(self, address: int, size: int) -> bytes:
        """No further than the end of the page."""
        page, offset = divmod(address, _PAGE)
        if page not in self._pages:
            self._pages[page] = await self._ask(debug.DEBUG_READ, address=page * _PAGE, size=_PAGE)
        return self._pages[page][offset : offset + size]

    async def write(self, address: int, data: bytes) -> None:
        self._pages.clear()
        await self._ask(debug.DEBUG_WRITE, data, address)

    async def set_registers(self, thread: Thread) -> None:
        values = (thread.registers[name] for name in REGISTERS)
        record = debug.THREAD.pack(thread.id, 0, 0, 0, *bytes(_NAME), *values, *thread.fpu)
        await self._ask(debug.DEBUG_SET_REGISTERS, record)

    async def resume(self, actions: Iterable[Action], detach: bool = False) -> None:
        self._pages.clear()
        data = b"".join(debug.ACTION.pack(*action) for action in actions)
        await self._ask(debug.DEBUG_DETACH if detach else debug.DEBUG_RESUME, data)

    async def kill(self) -> None:
        await self._ask(debug.DEBUG_KILL)
