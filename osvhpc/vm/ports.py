"""The connections behind a guest's serial ports. They outlast its QEMU, so a save loses no byte."""

from __future__ import annotations

import asyncio
import select
import socket

from osvhpc.core.errors import OsvhpcError
from osvhpc.vm.machine import Machine

_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.01
_QUIET_POLLS = 4


class Ports:
    def __init__(self, ends: dict[int, socket.socket]) -> None:
        self.ends = ends
        """QEMU's end of each connection."""
        self.changing = asyncio.Lock()

    async def open(self, machine: Machine) -> tuple[int, socket.socket]:
        """A port that is not in use, and our end of a new connection to it."""
        async with self.changing:
            for _ in range(int(_PATIENCE_SECONDS / _POLL_SECONDS)):
                if idle := await machine.idle_ports():
                    for port in idle & self.ends.keys():
                        self.ends.pop(port).close()
                    ours, self.ends[min(idle)] = socket.socketpair()
                    await machine.plug(min(idle), self.ends[min(idle)])
                    return min(idle), ours
                await asyncio.sleep(_POLL_SECONDS)  # a rank that has ended frees its own
        raise OsvhpcError(
            f"it holds at most {machine.spec.ports - 1} ranks at a time",
            "run fewer at once, or give more slots or a higher vms_per_node",
        )

    async def settle(self, machine: Machine) -> None:
        """A stopped QEMU reads no more, but may have bytes left to write. They must not be both
        written and saved, so this waits until every connection has had room for a while."""
        writable, quiet = select.poll(), 0
        for end in self.ends.values():
            writable.register(end, select.POLLOUT)
        for _ in range(int(_PATIENCE_SECONDS / _POLL_SECONDS)):
            await machine.execute("query-status")  # makes QEMU's main loop run once
            quiet = quiet + 1 if len(writable.poll(0)) == len(self.ends) else 0
            if quiet == _QUIET_POLLS:
                return
            await asyncio.sleep(0 if quiet else _POLL_SECONDS)
        raise OsvhpcError("a rank is in the middle of a large write", "the job runs on; try again")

    def close(self) -> None:
        for end in self.ends.values():
            end.close()
        self.ends.clear()
