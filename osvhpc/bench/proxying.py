"""What it costs that a proxy makes a rank's calls: for each call, and for each rank."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from osvhpc.bench.bed import BARE, Bed, Subject
from osvhpc.bench.figures import Figure
from osvhpc.bench.launching import children_cpu
from osvhpc.bench.working import printed
from osvhpc.core.config.values import MIB
from osvhpc.core.errors import OsvhpcError

_RAM = "ram=1G"
_LINES = 100_000
_MOST_LONG_RUNS = 3
_FEW, _MANY = 32, 64
_ROOM_FOR_MANY = "ram=2G"


def _printing(bed: Bed, subject: Subject) -> float:
    """From the first line to the last, which leaves out the launch."""
    *lines, _ = bed.timed_lines(
        subject.mpirun(1, [bed.program("calls"), "lines", str(_LINES)], _RAM)
    )
    if len(lines) != _LINES:
        raise OsvhpcError(f"{subject.name} printed {len(lines)} of {_LINES} lines")
    return lines[-1][0] - lines[0][0]


def calls(bed: Bed) -> Iterator[Figure]:
    names = {"write": ("a write of 64 bytes to a file", "µs"), "stat": ("a stat of it", "µs")}
    for subject in bed.with_peers:
        command = subject.mpirun(1, [bed.program("calls"), str(bed.runs)], _RAM)
        yield from printed(bed, command, subject.name, names)
    for subject in bed.with_peers:
        samples = [_printing(bed, subject) for _ in range(min(bed.runs, _MOST_LONG_RUNS))]
        yield Figure(f"printing {_LINES:,} lines under mpirun", "s", subject.name, samples)


def _proxies(bed: Bed) -> Iterator[tuple[float, float]]:
    """Each one's memory in MiB and CPU time in ms, from the launcher's fork on."""
    for pid in bed.processes():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"osvhpc-proxy\0"):
                threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
                nanoseconds = sum(int(each.read_text().split()[0]) for each in threads)
                yield bed.memory([pid]) / MIB, nanoseconds / 1e6


def _hello(bed: Bed, subject: Subject, count: int) -> list[str]:
    return subject.mpirun(count, [bed.program("hello"), "over"], _ROOM_FOR_MANY)


def _cpu_time(bed: Bed, subject: Subject, count: int) -> float:
    before = children_cpu()
    bed.timed_lines(_hello(bed, subject, count))
    return children_cpu() - before


def _start_of_proxy(bed: Bed, locale: str) -> float:
    """Milliseconds of CPU time, for a rank that prints a line and then waits."""
    (bed.folder / "line").write_text("\n")
    (pipe := bed.folder / "wait").unlink(missing_ok=True)
    os.mkfifo(pipe)
    command = bed.quickest.mpirun(1, ["cat", "line", "wait"], _RAM)
    with bed.running(command, env={"LC_ALL": locale}) as job:
        assert job.stdout
        job.stdout.readline()
        ((_, cpu),) = _proxies(bed)
        pipe.write_text("")
    return cpu


def ranks(bed: Bed) -> Iterator[Figure]:
    subject, over = bed.quickest, bed.folder / "over"
    _start_of_proxy(bed, "C")  # leaves a starter for the next
    for locale, when in ("C", "at its start"), ("C.UTF-8", "after loading a locale"):
        starts = [_start_of_proxy(bed, locale) for _ in range(bed.runs)]
        yield Figure(f"a rank's proxy {when}, CPU time", "ms", subject.name, starts)
    over.unlink(missing_ok=True)
    with bed.running(_hello(bed, subject, len(os.sched_getaffinity(0)))) as job:
        assert job.stdout
        job.stdout.readline()
        memory, cpu = zip(*_proxies(bed), strict=True)
        over.touch()
    yield Figure("a rank's proxy after MPI_Init, memory", "MiB", subject.name, memory)
    yield Figure("a rank's proxy after MPI_Init, CPU time", "ms", subject.name, cpu)
    for each in (BARE, subject):
        pairs = [
            (_cpu_time(bed, each, _FEW), _cpu_time(bed, each, _MANY))
            for _ in range(min(bed.runs, _MOST_LONG_RUNS))
        ]
        yield Figure(f"CPU time of {_FEW} ranks", "s", each.name, [few for few, _ in pairs])
        growth = [many / few for few, many in pairs]
        yield Figure(f"CPU time of {_MANY} ranks, over that", "times", each.name, growth)
