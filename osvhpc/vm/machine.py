"""Controls a running QEMU through QMP."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from osvhpc.core import scheduler_slice
from osvhpc.core.descriptors import exit_descriptor
from osvhpc.core.errors import OsvhpcError
from osvhpc.vm import qemu
from osvhpc.vm.process import Process

if TYPE_CHECKING:
    from qemu.qmp import QMPClient

_POLL_SECONDS = 0.005


class MonitorError(OsvhpcError):
    """QEMU refused a command, or is gone."""


class Machine:
    def __init__(self, process: Process) -> None:
        self.process, self.folder = process, process.folder
        self.spec = process.spec
        """As the machine is now, with all that was added since its boot."""
        self._monitor: QMPClient | None = None
        self._passing = asyncio.Lock()
        self._shared_addresses: dict[str, int] | None = None
        self._exit_fd = exit_descriptor(process.qemu.pid)

    async def attach(self) -> None:
        from qemu.qmp import QMPClient  # slow to import, so it waits until QEMU is booting

        self._monitor = QMPClient()
        await self._monitor.connect(self.process.monitor)
        if self.process.booted:
            while (await self.execute("query-status"))["status"] == "inmigrate":
                await asyncio.sleep(_POLL_SECONDS)
            await self.execute("cont")

    async def execute(self, command: str, arguments: dict[str, Any] | None = None) -> Any:
        from qemu.qmp import QMPError

        assert self._monitor
        try:
            return await self._monitor.execute(command, arguments)
        except (QMPError, OSError, EOFError) as error:
            raise MonitorError(f"QEMU did not do {command}: {error}") from None

    async def execute_with(self, fd: int, command: str, arguments: dict[str, Any]) -> None:
        """Passes FD to QEMU and runs COMMAND, whose ARGUMENTS refer to it as "passed"."""
        async with self._passing:
            # QEMU keeps a descriptor that comes with white space for the next command.
            with contextlib.suppress(OSError):
                socket.send_fds(self.process.monitor, [b" "], [fd])
            await self.execute("getfd", {"fdname": "passed"})
            await self.execute(command, arguments)

    async def shared_addresses(self) -> dict[str, int]:
        """The guest-physical address of the bounce buffer and the shared memory, by DIMM id."""
        if self._shared_addresses is None:
            devices = (each["data"] for each in await self.execute("query-memory-devices"))
            self._shared_addresses = {device["id"]: device["addr"] for device in devices}
        return self._shared_addresses

    async def plug(self, port: int, connection: socket.socket) -> None:
        """Puts CONNECTION behind a serial port. The guest must be running."""
        while port > self.spec.ports_at_boot:
            self.spec = self.spec._replace(ports_at_boot=(added := self.spec.ports_at_boot + 1))
            device = {"driver": "virtserialport", "nr": added, "chardev": qemu.port_name(added)}
            await self.execute("device_add", device)
        address = {"type": "fd", "data": {"str": "passed"}}
        backend = {"type": "socket", "data": {"addr": address, "server": False}}
        change = {"id": qemu.port_name(port), "backend": backend}
        await self.execute_with(connection.fileno(), "chardev-change", change)

    async def idle_ports(self) -> set[int]:
        """The serial ports that neither the guest nor the host has open."""
        idle = {
            each["label"]
            for each in await self.execute("query-chardev")
            if not each["frontend-open"] and each["filename"].startswith(("null", "disconnected"))
        }
        return {port for port in range(1, self.spec.ports + 1) if qemu.port_name(port) in idle}

    async def insert(self, path: str) -> int | None:
        """Puts a file in an empty late disk, and gives its number among all disks."""
        late = list(self.spec.late_disks)
        if "" not in late:
            return None
        late[index := late.index("")] = path
        self.spec = self.spec._replace(late_disks=tuple(late))
        file = {"driver": "file", "filename": path, "locking": "off", "read-only": True}
        await self.execute("blockdev-add", {**file, "node-name": f"file{index}"})
        raw = {"driver": "raw", "node-name": f"late{index}", "read-only": True}
        options = {**raw, "offset": qemu.LATE_OFFSET, "file": f"file{index}"}
        await self.execute("blockdev-reopen", {"options": [options]})
        return len(self.spec.disks) + index

    async def open_gate(self) -> None:
        assert self.spec.network
        await self.execute("object-del", {"id": qemu.GATE})
        self.spec = self.spec._replace(network=self.spec.network._replace(gated=False))

    async def ssh_port(self) -> int:
        table = await self.execute("human-monitor-command", {"command-line": "info usernet"})
        return next(int(line.split()[3]) for line in table.splitlines() if "HOST_FORWARD" in line)

    async def pin(self, vcpus: Sequence[Collection[int]], others: Collection[int]) -> None:
        """Keeps vCPU N on the Nth set of host CPUs, and QEMU's other threads on OTHERS."""
        threads = {
            vcpu["thread-id"]: vcpus[vcpu["cpu-index"]]
            for vcpu in await self.execute("query-cpus-fast")
        }
        for thread in map(int, os.listdir(f"/proc/{self.process.qemu.pid}/task")):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread, threads.get(thread, others))
                if thread not in threads:
                    scheduler_slice.shorten(thread)

    async def ended(self) -> str:
        """Waits until QEMU ends, and says how."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._exit_fd, done.set)
        try:
            await done.wait()
        finally:
            loop.remove_reader(self._exit_fd)
        status = self.process.qemu.wait()
        if status < 0:
            return f"QEMU was killed by signal {-status}"
        return f"QEMU failed with status {status}" if status else "it powered off"

    async def stopped_by_error(self) -> str:
        """Waits until QEMU stops the guest over an error, and says which."""
        assert self._monitor
        while True:
            if (await self._monitor.events.get())["event"] == "STOP":
                state = (await self.execute("query-status"))["status"]
                if state in ("internal-error", "io-error", "guest-panicked"):
                    return f"QEMU stopped it ({state})"

    async def close(self) -> None:
        self.process.kill()
        if self._monitor:
            with contextlib.suppress(Exception):  # it reports the lost connection
                await self._monitor.disconnect()
        os.close(self._exit_fd)
