"""What suspending, resuming and moving cost a two-rank job."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Iterator

from osvhpc.batch import allocation
from osvhpc.bench.bed import OSV, Bed
from osvhpc.bench.figures import Figure
from osvhpc.core.config.values import MIB
from osvhpc.job.snapshot import coordinator

_VM = "ram=256M"


def pause(bed: Bed) -> Iterator[Figure]:
    """A move needs a second node, so it is measured only inside a batch job that has one."""
    if OSV not in bed.subjects:
        return
    hosts = [host.name for host in allocation.detect(os.environ).hosts]
    if len(hosts) < 2:
        bed.notify("migration is left out: run this in a batch job with two nodes")
    (over := bed.folder / "over").unlink(missing_ok=True)
    words = ["mpirun", "-np", "2", str(bed.program("hello")), str(over)]
    rows: list[tuple[float, ...]] = []
    with bed.running(OSV.job(words, f"{_VM},spare_nodes={len(hosts) - 1}")) as job:
        assert job.stdout
        job.stdout.readline()
        book = bed.ledgers()[-1]
        for _ in range(bed.runs):
            began = time.perf_counter()
            size = asyncio.run(coordinator.save(book, "suspend")).size / MIB
            suspended = time.perf_counter()
            asyncio.run(coordinator.resume(book))
            rows.append((suspended - began, time.perf_counter() - suspended, size))
        for run in range(1, bed.runs + 1) if len(hosts) > 1 else ():
            name = book.guests()[0].name
            (move,) = asyncio.run(coordinator.migrate(book, name, hosts[run % 2]))
            rows[run - 1] += (move.pause * 1000,)
        over.touch()
    measures = (
        ("suspend", "s"),
        ("resume", "s"),
        ("saved state", "MiB"),
        ("migration pause", "ms"),
    )
    for (measure, unit), samples in zip(measures, zip(*rows, strict=True), strict=False):
        yield Figure(measure, unit, OSV.name, samples)
