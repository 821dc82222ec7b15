"""Adds up what each node has recorded of a guest, over all its QEMUs and launches."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from osvhpc.job.node.sampling import GUEST_COUNTERS, GUEST_GAUGES, RANK_COUNTERS
from osvhpc.job.state.ledger import Ledger

Record = dict[str, Any]


def total(records: Iterable[Record], names: Iterable[str]) -> Record:
    """The sum of each figure that any of the records has."""
    records = list(records)
    found = {name: [each[name] for each in records if name in each] for name in names}
    return {name: round(sum(values), 6) for name, values in found.items() if values}


class Account:
    """One guest's use of resources, as of the last record that it was given."""

    def __init__(self) -> None:
        self.time = 0.0
        self.node = ""
        self._by_node: dict[str, Record] = {}
        self._gauges: Record = {}
        self._open: dict[int, Record] = {}
        self._ended: dict[tuple[str, str], Record] = {}
        self._ended_pids: set[int] = set()

    def add(self, record: Record) -> None:
        """RECORD is a sample, or a qemu-end or ranks-end event."""
        self.time, event = record["time"], record.get("event")
        if event == "ranks-end":
            for rank in record["ranks"]:
                self._open.pop(rank["pid"], None)
                self._ended_pids.add(rank["pid"])
                key = rank["program"], rank["rank"]
                self._ended[key] = rank | total([self._ended.get(key, {}), rank], RANK_COUNTERS)
            return
        self._by_node[record["node"]] = record
        if not event or self.node in ("", record["node"]):
            self.node = record["node"]
            self._gauges = total([record], GUEST_GAUGES)
        for rank in record.get("ranks", ()):
            if rank["pid"] not in self._ended_pids:
                self._open[rank["pid"]] = rank

    def figures(self) -> Record:
        return total(self._by_node.values(), GUEST_COUNTERS) | self._gauges

    def ranks(self) -> list[Record]:
        """One for each program and rank number. Its counters cover every launch."""
        found = {key: rank | {"running": False} for key, rank in self._ended.items()}
        for rank in self._open.values():
            key = rank["program"], rank["rank"]
            found[key] = rank | total([found.get(key, {}), rank], RANK_COUNTERS)
        return [found[key] for key in sorted(found, key=lambda key: (key[0], key[1].zfill(9)))]


def _samples(paths: Iterable[Path]) -> Iterator[Record]:
    for path in paths:
        with contextlib.suppress(OSError):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # a line may be half written
                    yield json.loads(line)


def records(ledger: Ledger, events: list[Record], *, history: bool = False) -> list[Record]:
    """In order of time. Without HISTORY, only each node's latest samples are among them."""
    samples = _samples(ledger.folder.glob("samples/[!.]*" if history else "samples/[!.]*.latest"))
    once = {(each["time"], each["node"], each["guest"]): each for each in samples}
    ends = [event for event in events if event["event"] in ("qemu-end", "ranks-end")]
    return sorted([*once.values(), *ends], key=lambda record: record["time"])


def replay(given: Iterable[Record]) -> Iterator[tuple[str, Account]]:
    """A guest's name and account after each record."""
    accounts: dict[str, Account] = {}
    for record in given:
        account = accounts.setdefault(record["guest"], Account())
        account.add(record)
        yield record["guest"], account
