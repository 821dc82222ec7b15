"""What a checkpoint costs: by the size of the guest, and by how much has changed since the last."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator

from osvhpc.bench.bed import OSV, Bed
from osvhpc.bench.figures import Figure
from osvhpc.core.config.values import MIB
from osvhpc.job.snapshot import coordinator
from osvhpc.job.state import saves
from osvhpc.job.state.saves import Save

_FILLED_MIB = 180  # with OSv's own, about 200 MiB are in use
_SIZES = {"256M": "256 MiB guest", "8G": "8 GiB guest"}


def _files(save: Save) -> dict[tuple[int, int], int]:
    found = (path.stat() for path in save.folder.iterdir() if path.is_file())
    return {(each.st_ino, each.st_mtime_ns): each.st_size for each in found}


def _measure(bed: Bed, ram: str) -> Iterator[tuple[float, float, float]]:
    """The seconds and MiB of a first save, and the MiB that the next one adds."""
    (over := bed.folder / "over").unlink(missing_ok=True)
    words = [*OSV.command(["exec"], f"ram={ram}"), str(bed.program("resident")), str(_FILLED_MIB)]
    with bed.running(words) as job:
        assert job.stdout
        job.stdout.readline()
        book = bed.ledgers()[-1]
        for run in range(-1, bed.runs):  # the agent's first save also loads its code
            began = time.perf_counter()
            first = asyncio.run(coordinator.save(book, "checkpoint"))
            seconds, before = time.perf_counter() - began, _files(first)
            (bed.folder / "change").touch()
            job.stdout.readline()
            after = _files(asyncio.run(coordinator.save(book, "checkpoint")))
            saves.delete(first.job)
            added = sum(after[file] for file in after.keys() - before.keys())
            if run >= 0:
                yield seconds, sum(before.values()) / MIB, added / MIB
        over.touch()


def checkpoint(bed: Bed) -> Iterator[Figure]:
    if OSV not in bed.subjects:
        return
    found = {name: list(zip(*_measure(bed, ram), strict=True)) for ram, name in _SIZES.items()}
    for name, (seconds, _, _) in found.items():
        yield Figure("save of 200 MiB", "s", name, seconds)
    _, first, later = found[_SIZES["8G"]]
    yield Figure("written by a save", "MiB", "the first", first)
    yield Figure("written by a save", "MiB", "a tenth changed", later)
