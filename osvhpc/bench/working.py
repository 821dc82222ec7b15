"""How fast a job works once it runs: messages, files, children and a real solver."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence

from osvhpc.bench import foam
from osvhpc.bench.bed import BARE, LINUX, OSV, Bed, Subject
from osvhpc.bench.figures import Figure
from osvhpc.core.errors import OsvhpcError

_RAM = "ram=1G"
_BY_TCP = ("--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo")
_STEPS = 6
_MOST_SOLVER_RUNS = 3


def printed(
    bed: Bed, command: Sequence[str], subject: str, names: Mapping[str, tuple[str, str]]
) -> Iterator[Figure]:
    """From a program that prints its own samples."""
    pairs = [line.split() for _, line in bed.timed_lines(command)[:-1]]
    for name, (measure, unit) in names.items():
        yield Figure(measure, unit, subject, [float(value) for key, value in pairs if key == name])


def _messages(
    bed: Bed, subject: Subject, name: str, where: str, vm: str, options: Sequence[str] = ()
) -> Iterator[Figure]:
    names = {
        "latency": (f"latency {where}, 8 bytes", "µs"),
        "bandwidth": (f"bandwidth {where}, 1 MiB", "MB/s"),
    }
    command = subject.mpirun(2, [*options, bed.program("messages"), str(bed.runs)], f"{_RAM},{vm}")
    return printed(bed, command, name, names)


def messages(bed: Bed) -> Iterator[Figure]:
    for subject in bed.subjects:
        yield from _messages(bed, subject, subject.name, "inside a guest", "")
    yield from _messages(bed, BARE, f"{BARE.name}, TCP", "between guests", "", _BY_TCP)
    for subject, (way, unclot) in itertools.product(
        (OSV, LINUX), (("TCP", "no"), ("unclot", "yes"))
    ):
        if subject in bed.subjects:
            name, vm = f"{subject.name}, {way}", f"vms_per_node=2,unclot={unclot}"
            yield from _messages(bed, subject, name, "between guests", vm)


def files(bed: Bed) -> Iterator[Figure]:
    names = {
        "write": ("writing a 64 MiB file", "MB/s"),
        "read": ("reading it", "MB/s"),
        "small": ("writing, reading and removing 1,000 small files", "files/s"),
    }
    for subject in bed.with_peers:
        command = subject.mpirun(1, [bed.program("files"), str(bed.runs)], _RAM)
        yield from printed(bed, command, subject.name, names)


def children(bed: Bed) -> Iterator[Figure]:
    names = {"child": ("fork, exec and wait", "ms")}
    for subject in bed.with_peers:
        command = subject.mpirun(1, [bed.program("children"), str(bed.runs)], _RAM)
        yield from printed(bed, command, subject.name, names)


def _solve(bed: Bed, subject: Subject, ranks: int, env: dict[str, str]) -> tuple[float, float]:
    command = subject.mpirun(ranks, ["simpleFoam", *["-parallel"] * (ranks > 1)], _RAM)
    lines = bed.timed_lines(command, bed.folder / f"case-{ranks}", env)
    steps = [at for at, line in lines if line.startswith("Time = ")]
    return steps[0], statistics.median(end - start for start, end in itertools.pairwise(steps))


def solver(bed: Bed) -> Iterator[Figure]:
    """An image has no OpenFOAM of the host's, so it is left out."""
    subjects = [subject for subject in bed.subjects if not subject.is_image]
    for ranks in (1, 2):
        try:
            env = foam.prepare("simpleFoam", bed.folder / f"case-{ranks}", ranks, _STEPS)
        except OsvhpcError as error:
            bed.notify(f"simpleFoam is left out: {error.message}")
            return
        if OSV in subjects and ranks == 1:
            _solve(bed, OSV, ranks, env)  # composes its image
        found: dict[Subject, list[tuple[float, float]]] = {subject: [] for subject in subjects}
        for _ in range(min(bed.runs, _MOST_SOLVER_RUNS)):
            for subject in subjects:
                found[subject].append(_solve(bed, subject, ranks, env))
        for index, part in enumerate(("start-up", "each step")):
            for subject, samples in found.items():
                measure = f"simpleFoam on {ranks} rank{'s' * (ranks > 1)}, {part}"
                yield Figure(measure, "s", subject.name, [sample[index] for sample in samples])
