"""Records what a node's guests and their ranks use. Nothing here makes a launch wait.

A guest's counters are this node's share, over all the QEMUs that it has had here. A rank's are
the guest's own, so they move with it. docs/monitoring.md describes the records.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from osvhpc.core import places, processes
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import write_text
from osvhpc.runtime.abi import wire

if TYPE_CHECKING:
    from osvhpc.guests.running import RunningGuest
    from osvhpc.job.node.context import Context
    from osvhpc.job.node.proxies import RankProxy
    from osvhpc.job.node.slot import GuestSlot
    from osvhpc.net.switch import Switch
    from osvhpc.vm.machine import Machine

HEARTBEAT_SECONDS = 10
_NETWORK = ("received_bytes", "sent_bytes")
GUEST_COUNTERS = ("cpu_seconds", *_NETWORK, "disk_read_bytes", "disk_written_bytes")
GUEST_GAUGES = ("cpu_load", "vcpus", "memory_bytes", "ram_bytes", "ram_free_bytes")
RANK_COUNTERS = ("cpu_seconds", "read_bytes", "written_bytes", *_NETWORK)

_ANSWER_SECONDS = 1
_LOAD_SECONDS = 0.5  # over less, the load is mostly noise
_HISTORY_STEPS = 200
"""History is kept at steps of at least this part of the agent's age, so it grows ever slower."""
_Figures = dict[str, Any]


def _rank_figures(usage: _Figures) -> _Figures:
    figures = {
        name: usage[name]
        for name in wire.USAGE.names
        if usage.get(name, wire.NOT_COUNTED) != wire.NOT_COUNTED
    }
    return {"cpu_seconds": round(figures.pop("cpu_nanoseconds") / 1e9, 6)} | figures


class _Tally:
    """One guest on this node."""

    def __init__(self) -> None:
        self.earlier: _Figures = {}
        """The counters of QEMUs that have ended."""
        self.machine: Machine | None = None
        self.current: _Figures = {}
        self.network_before = (0, 0)
        self.load_since = (time.monotonic(), 0.0)
        self.ranks: dict[int, _Figures] = {}
        self.asking: asyncio.Task[None] | None = None

    def counters(self) -> _Figures:
        return {
            name: round(self.earlier.get(name, 0) + self.current.get(name, 0), 6)
            for name in GUEST_COUNTERS
            if name in self.earlier or name in self.current
        }


class Sampler:
    def __init__(
        self, context: Context, switch: Switch, slots: Callable[[], Sequence[GuestSlot]]
    ) -> None:
        self._context, self._switch, self._slots = context, switch, slots
        self._tallies: dict[str, _Tally] = {}
        self._began = self._kept = time.monotonic()
        self._count = 0
        self._tasks = [
            asyncio.create_task(work) for work in (self._send_heartbeats(), self._keep_sampling())
        ]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _send_heartbeats(self) -> None:
        """Touches the agent's record, for nodes that cannot connect to see that it lives, and the
        cached disks that are in use, so that they are not pruned."""
        while True:
            await asyncio.sleep(min(HEARTBEAT_SECONDS, self._context.settings.sample_interval))
            specs = [slot.guest.machine.spec for slot in self._slots() if slot.guest]
            disks = [Path(disk.path) for spec in specs for disk in spec.disks]
            disks += [Path(path) for spec in specs for path in spec.late_disks]
            cached = [path for path in disks if path.is_relative_to(places.cache())]
            for path in (self._context.ledger.agent_path(self._context.name), *cached):
                with contextlib.suppress(OSError):
                    os.utime(path)

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(self._context.settings.sample_interval)
            await self.sample()

    def _network(self, slot: GuestSlot, machine: Machine) -> tuple[int, int] | None:
        """The bytes that the guest has received and sent on the job's network."""
        lan = machine.spec.lan
        if lan and lan.kind == "switch":
            return self._switch.traffic(slot.number)
        if lan and lan.kind == "tap":
            with contextlib.suppress(OSError):  # what the host sends, the guest receives
                folder = Path("/sys/class/net", lan.name, "statistics")
                return int((folder / "tx_bytes").read_text()), int(
                    (folder / "rx_bytes").read_text()
                )
        return None

    def _read_counters(self, slot: GuestSlot, machine: Machine, tally: _Tally) -> None:
        if machine.process.qemu.returncode is None:
            with contextlib.suppress(OSError):
                tally.current["cpu_seconds"] = processes.cpu_seconds(machine.process.qemu.pid)
        if network := self._network(slot, machine):
            for name, now, before in zip(_NETWORK, network, tally.network_before, strict=True):
                tally.current[name] = max(now - before, tally.current.get(name, 0))

    @contextlib.contextmanager
    def following(self, slot: GuestSlot, machine: Machine) -> Iterator[None]:
        """Lasts until just before this QEMU ends."""
        tally = self._tallies.setdefault(slot.name, _Tally())
        tally.machine, tally.load_since = machine, (time.monotonic(), 0.0)
        tally.current = {"vcpus": machine.spec.vcpus, "ram_bytes": machine.spec.ram}
        tally.network_before = self._network(slot, machine) or (0, 0)
        try:
            yield
        finally:
            if tally.asking:  # no answer will come
                tally.asking.cancel()
            self._read_counters(slot, machine, tally)
            tally.earlier, tally.current, tally.machine = tally.counters(), {}, None
            self._context.log("qemu-end", guest=slot.name, **tally.earlier)

    @contextlib.contextmanager
    def accounting(self, slot: GuestSlot, group: Sequence[RankProxy]) -> Iterator[None]:
        """Logs the totals that came with the ranks' statuses, or else their last samples."""
        try:
            yield
        finally:
            tally, ranks = self._tallies.setdefault(slot.name, _Tally()), []
            for proxy in group:
                rank, figures = proxy.rank, tally.ranks.pop(proxy.rank.pid, {})
                figures.pop("running", None)
                if len(proxy.usage) == wire.USAGE.size:
                    values = wire.USAGE.unpack(proxy.usage)
                    figures = _rank_figures(dict(zip(wire.USAGE.names, values, strict=True)))
                if figures:
                    label, program = rank.labels
                    ranks.append({"pid": rank.pid, "rank": label, "program": program} | figures)
            self._context.log("ranks-end", guest=slot.name, ranks=ranks)

    async def _ask(self, guest: RunningGuest, tally: _Tally) -> None:
        """A request is never cancelled while QEMU runs, or a save could miss its late answer."""
        current = tally.current

        def is_free() -> bool:
            return guest.awake.is_set() and not guest.client.turn.locked()

        with contextlib.suppress(OsvhpcError):  # a guest's failure is reported elsewhere
            if is_free():
                running = await guest.client.json("GET", "/ranks", [("running", 1)])
                for rank in tally.ranks.values():
                    rank["running"] = False
                for rank in running:
                    labels = {name: rank[name] for name in ("pid", "rank", "program")}
                    tally.ranks[rank["pid"]] = labels | _rank_figures(rank) | {"running": True}
            if is_free():
                current["ram_free_bytes"] = await guest.client.json("GET", "/os/memory/free")
            if guest.awake.is_set():
                disks = [each["stats"] for each in await guest.machine.execute("query-blockstats")]
                current["disk_read_bytes"] = sum(disk["rd_bytes"] for disk in disks)
                current["disk_written_bytes"] = sum(disk["wr_bytes"] for disk in disks)

    def _record(self, slot: GuestSlot, tally: _Tally) -> _Figures:
        current, now = tally.current, time.monotonic()
        if machine := tally.machine:
            self._read_counters(slot, machine, tally)
            with contextlib.suppress(OSError):
                pages = Path(f"/proc/{machine.process.qemu.pid}/statm").read_bytes().split()[1]
                current["memory_bytes"] = int(pages) * os.sysconf("SC_PAGESIZE")
            (then, before), used = tally.load_since, current.get("cpu_seconds", 0)
            if now - then >= _LOAD_SECONDS:
                current["cpu_load"] = round((used - before) / (now - then), 3)
                tally.load_since = now, used
        head = {"time": time.time(), "node": self._context.name, "guest": slot.name}
        ranks = list(tally.ranks.values())
        return head | {"sample": self._count} | current | tally.counters() | {"ranks": ranks}

    async def sample(self) -> None:
        asking = []
        for slot in self._slots():
            if slot.guest and (tally := self._tallies.get(slot.name)):
                if not tally.asking or tally.asking.done():
                    tally.asking = asyncio.create_task(self._ask(slot.guest, tally))
                asking.append(tally.asking)
        if not asking:
            return
        await asyncio.wait(asking, timeout=_ANSWER_SECONDS)
        self._count += 1
        here = [slot for slot in self._slots() if slot.name in self._tallies]
        records = [self._record(slot, self._tallies[slot.name]) for slot in here]
        text, now = "".join(json.dumps(record) + "\n" for record in records), time.monotonic()
        folder = self._context.ledger.folder / "samples"
        with contextlib.suppress(OSError):  # a full home ends no job
            folder.mkdir(0o700, exist_ok=True)
            write_text(folder / f"{self._context.name}.latest", text)
            if now - self._kept >= (now - self._began) / _HISTORY_STEPS:
                self._kept = now
                with (folder / f"{self._context.name}.jsonl").open("a") as history:
                    history.write(text)
