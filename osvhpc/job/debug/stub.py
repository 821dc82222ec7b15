"""Answers gdb's remote protocol for one process, all of whose threads stop together."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import signal
import struct
from collections.abc import Awaitable, Callable
from xml.sax.saxutils import quoteattr

from osvhpc.job.debug import registers
from osvhpc.job.debug.target import Action, Target, TargetError, Thread

_TRAP = b"\xcc"
_POLL_SECONDS = (0.002, 0.1)
_FIXED_REPLIES = {
    "qSupported": "PacketSize=4000;QStartNoAckMode+;swbreak+;vContSupported+;"
    "qXfer:auxv:read+;qXfer:exec-file:read+;qXfer:threads:read+",
    "QStartNoAckMode": "OK",
    "qAttached": "1",
    "vCont?": "vCont;c;C;s;S",
}
_GDB_NUMBERS: dict[int, int] = {
    signal.SIGBUS: 10,
    signal.SIGSYS: 12,
    signal.SIGURG: 16,
    signal.SIGSTOP: 17,
    signal.SIGTSTP: 18,
    signal.SIGCONT: 19,
    signal.SIGCHLD: 20,
    signal.SIGIO: 23,
    signal.SIGUSR1: 30,
    signal.SIGUSR2: 31,
}
"""gdb's numbers for the signals, where they are not Linux's."""
_LINUX_NUMBERS = {theirs: ours for ours, theirs in _GDB_NUMBERS.items()}


def _escape(data: bytes) -> bytes:
    return re.sub(rb"[#$}*]", lambda found: bytes((ord("}"), found[0][0] ^ 0x20)), data)


class Stub:
    def __init__(self, target: Target, interrupted: asyncio.Event) -> None:
        """INTERRUPTED is set when the user presses Ctrl-C."""
        self._target, self._interrupted = target, interrupted
        self._threads: dict[int, Thread] = {}
        self._chosen = 0
        self._files: dict[str, bytes] = {}
        self._breakpoints: dict[int, bytes] = {}
        """The byte that each has replaced."""
        self._is_attached = False
        self._handlers: dict[str, Callable[..., Awaitable[str | bytes]]] = {
            r"qXfer:([\w-]+):read:\w*:(\w+),(\w+)": self._transfer,
            r"Hg(-?\w+)": self._choose,
            r"T(\w+)": self._is_alive,
            r"\?": self._first_stop,
            r"g": self._read_registers,
            r"G(\w+)": self._write_registers,
            r"m(\w+),(\w+)": self._read,
            r"M(\w+),\w+:(\w*)": self._write,
            r"Z0,(\w+),1": self._insert,
            r"z0,(\w+),1": self._remove,
            r"vCont;(.*)": self._run,
            r"D(?:;\w+)?": self.detach,
            r"vKill;\w+|k": self._kill,
        }

    async def attach(self) -> None:
        self._files["exec-file"], self._files["auxv"] = await self._target.attach()
        self._is_attached = True
        self._note(await self._target.stop())

    async def detach(self) -> str:
        """Leaves the process running, with its own code."""
        with contextlib.suppress(TargetError):
            if self._is_attached and self._note(await self._target.stop()):
                for address in list(self._breakpoints):
                    await self._remove(f"{address:x}")
                actions = [Action(each.id, self._owed(each)) for each in self._threads.values()]
                await self._target.resume(actions, detach=True)
        self._is_attached = False
        return "OK"

    async def answer(self, packet: str) -> bytes:
        """An empty answer tells gdb that the packet is not served."""
        reply: str | bytes = _FIXED_REPLIES.get(packet.partition(":")[0], "")
        for pattern, handler in self._handlers.items():
            if found := re.fullmatch(pattern, packet):
                try:
                    reply = await handler(*found.groups())
                except (TargetError, ValueError, KeyError, struct.error):
                    reply = "E01"
        return reply if isinstance(reply, bytes) else reply.encode()

    def _note(self, threads: list[Thread]) -> bool:
        self._threads = {thread.id: thread for thread in threads}
        self._chosen = threads[0].id if threads else 0
        listed = (f'<thread id="{each.id:x}" name={quoteattr(each.name)}/>' for each in threads)
        self._files["threads"] = f"<threads>{''.join(listed)}</threads>".encode()
        return bool(threads)

    @staticmethod
    def _owed(thread: Thread) -> int:
        """The signal to give it on leaving. A fault recurs, unless gdb itself caused it."""
        return thread.signal if thread.signal == signal.SIGABRT else 0

    async def _transfer(self, name: str, offset: str, size: str) -> bytes:
        start = int(offset, 16)
        part = self._files[name][start : start + int(size, 16)]
        return (b"m" if part else b"l") + _escape(part)

    async def _choose(self, thread: str) -> str:
        if (number := int(thread, 16)) > 0:
            self._chosen = self._threads[number].id
        return "OK"

    async def _is_alive(self, thread: str) -> str:
        return "OK" if int(thread, 16) in self._threads else "E01"

    async def _first_stop(self) -> str:
        return f"T00thread:{self._chosen:x};"

    async def _read_registers(self) -> str:
        text = registers.encode(thread := self._threads[self._chosen]).hex()
        return text if thread.registers["rsp"] else "x" * len(text)  # "x" is "not available"

    async def _set_registers(self, thread: Thread) -> None:
        await self._target.set_registers(thread)
        self._threads[thread.id] = thread

    async def _write_registers(self, data: str) -> str:
        thread = registers.decode(self._threads[self._chosen], bytes.fromhex(data))
        await self._set_registers(thread)
        return "OK"

    async def _read(self, address: str, size: str) -> str:
        data = bytearray(await self._target.read(start := int(address, 16), int(size, 16)))
        for place, original in self._breakpoints.items():
            if 0 <= place - start < len(data):
                data[place - start] = original[0]
        return data.hex()

    async def _write(self, address: str, data: str) -> str:
        await self._target.write(int(address, 16), bytes.fromhex(data))
        return "OK"

    async def _insert(self, address: str) -> str:
        if (place := int(address, 16)) not in self._breakpoints:
            original = await self._target.read(place, 1)
            await self._target.write(place, _TRAP)
            self._breakpoints[place] = original
        return "OK"

    async def _remove(self, address: str) -> str:
        original = self._breakpoints.pop(place := int(address, 16))
        with contextlib.suppress(TargetError):  # dlclose or exec may have taken the code away
            if await self._target.read(place, 1) == _TRAP:
                await self._target.write(place, original)
        return "OK"

    async def _kill(self) -> str:
        await self._target.kill()
        self._is_attached = False
        return "OK"

    def _action(self, thread: Thread, wishes: list[str]) -> Action | None:
        """The first of vCont's wishes that concerns the thread."""
        for wish in wishes:
            what, _, whom = wish.partition(":")
            if whom in ("", "-1") or int(whom, 16) == thread.id:
                number = int(what[1:] or "0", 16)
                return Action(thread.id, _LINUX_NUMBERS.get(number, number), what[0] in "sS")
        return None

    async def _await_event(self, held: set[int]) -> None:
        pause, longest = _POLL_SECONDS
        while threads := await self._target.threads():
            if self._interrupted.is_set() or any(t.signal and t.id not in held for t in threads):
                break
            await asyncio.sleep(pause := min(2 * pause, longest))
        self._interrupted.clear()

    async def _back_up(self, thread: Thread, stepped_from: int | None) -> bool:
        """If the thread has run into a breakpoint, puts it before that, and says so."""
        place = thread.registers["rip"] - len(_TRAP)
        is_trap = thread.signal == signal.SIGTRAP and stepped_from in (None, place)
        if hit := is_trap and place in self._breakpoints:
            await self._set_registers(thread._replace(registers=thread.registers | {"rip": place}))
        return hit

    async def _run(self, wishes: str) -> str:
        wanted = (self._action(thread, wishes.split(";")) for thread in self._threads.values())
        actions = {action.thread: action for action in wanted if action}
        held = self._threads.keys() - actions.keys()
        steps = {key: self._threads[key].registers["rip"] for key in actions if actions[key].step}
        await self._target.resume(actions.values())
        await self._await_event(held)
        if not self._note(await self._target.stop()):
            self._is_attached = False
            return _end_reply(self._target.status)
        events = [each for each in self._threads.values() if each.signal and each.id not in held]
        if not events:
            return f"T{signal.SIGINT:02x}thread:{self._chosen:x};"
        hit = {each.id: await self._back_up(each, steps.get(each.id)) for each in events}
        # gdb takes one event. The others' breakpoints and faults will recur, but a step would not.
        event = max(events, key=lambda each: each.id in steps)
        self._chosen, number = event.id, _GDB_NUMBERS.get(event.signal, event.signal)
        return f"T{number:02x}thread:{event.id:x};{'swbreak:;' * hit[event.id]}"


def _end_reply(status: int) -> str:
    if os.WIFSIGNALED(status):
        return f"X{_GDB_NUMBERS.get(os.WTERMSIG(status), os.WTERMSIG(status)):02x}"
    return f"W{os.WEXITSTATUS(status):02x}"
