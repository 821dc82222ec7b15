"""How long a job takes to start and end, and how much of the host it takes."""

from __future__ import annotations

import itertools
import resource
import time
from collections.abc import Iterator

from osvhpc.bench.bed import Bed, Subject
from osvhpc.bench.figures import Figure
from osvhpc.core.config.values import MIB
from osvhpc.core.errors import OsvhpcError

_SMALL = "ram=256M"
_TWO_RANKS = "2 ranks"
_WARM_UPS = 2  # the first composes a guest, and the second saves it
_GUEST_COUNTS = (1, 2, 4, 8, 16)


def _hello(bed: Bed, subject: Subject, vm: str = "") -> list[str]:
    """It ends once the file "over" is there."""
    return subject.mpirun(2, [bed.program("hello"), "over"], vm)


def _launch(bed: Bed, subject: Subject, vm: str = "") -> float:
    (bed.folder / "over").touch()
    *output, (seconds, _) = bed.timed_lines(_hello(bed, subject, vm))
    if [line for _, line in output] != [_TWO_RANKS]:
        raise OsvhpcError(f"the job on {subject.name} printed {output}", "see `osvhpc doctor`")
    return seconds


def _memory(bed: Bed, subject: Subject) -> float:
    for _ in range(0 if subject.is_image else _WARM_UPS):
        _launch(bed, subject, _SMALL)
    (over := bed.folder / "over").unlink(missing_ok=True)
    with bed.running(_hello(bed, subject, _SMALL)) as job:
        assert job.stdout
        job.stdout.readline()
        held = bed.memory()
        over.touch()
    return held / MIB


def in_turns(bed: Bed, subjects: list[Subject]) -> dict[Subject, list[float]]:
    """Warm launches. Subjects take turns, so that a change in the host's load falls on all."""
    quick = [subject for subject in subjects if not subject.is_image]
    for subject in quick * _WARM_UPS:
        _launch(bed, subject)
    times: dict[Subject, list[float]] = {subject: [] for subject in subjects}
    for subject in subjects + quick * (bed.runs - 1):
        times[subject].append(_launch(bed, subject))
    return times


def launch(bed: Bed) -> Iterator[Figure]:
    subjects = [each for each in bed.with_peers if not each.peer or each.peer.runs_mpi]
    times = in_turns(bed, subjects)
    for subject in subjects:
        yield Figure("two-rank job, whole process", "s", subject.name, times[subject])
    for subject in bed.subjects:
        yield Figure("two-rank job, peak host memory", "MiB", subject.name, [_memory(bed, subject)])


def second(bed: Bed) -> Iterator[Figure]:
    again = 'for turn in $(seq "$1"); do "$2" -np 2 "$3" >/dev/null || exit; echo; done'
    words = ["sh", "-c", again, "sh", str(bed.runs + 1), "mpirun", str(bed.program("hello"))]
    for subject in bed.subjects:
        if not subject.is_image:
            ends = [at for at, _ in bed.timed_lines(subject.job(words, _SMALL))[:-1]]
            times = [later - earlier for earlier, later in itertools.pairwise(ends)]
            yield Figure("a job's later mpirun", "s", subject.name, times)


def soak(bed: Bed, count: int) -> Iterator[Figure]:
    """Ends at the first launch that fails."""
    times = []
    for turn in range(1, count + 1):
        try:
            times.append(_launch(bed, bed.quickest))
        except OsvhpcError as error:
            raise OsvhpcError(f"launch {turn} of {count}: {error.message}", error.hint) from None
    yield Figure("two-rank launches in a row, none failed", "s", bed.quickest.name, times)


def children_cpu() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def scale(bed: Bed) -> Iterator[Figure]:
    """From the command's start until its script runs, with every guest up and on the network."""
    over = bed.folder / "over"
    found: list[tuple[str, list[tuple[float, ...]]]] = []
    script = ["sh", "-c", 'echo; until [ -e "$1" ]; do sleep 0.1; done', "sh", str(over)]
    for count in (1, *_GUEST_COUNTS):  # the first only warms up
        samples: list[tuple[float, ...]] = []
        for _ in range(bed.runs if found else 1):
            over.unlink(missing_ok=True)
            cpu, began = children_cpu(), time.perf_counter()
            vm = f"vms_per_node={count},vcpus=1,ram=128M"
            with bed.running(bed.quickest.job(script, vm)) as job:
                assert job.stdout
                job.stdout.readline()
                seconds, held = time.perf_counter() - began, bed.memory() / MIB
                over.touch()
            samples.append((seconds, seconds / count, (children_cpu() - cpu) / count, held / count))
        found.append((f"{count} {bed.quickest.name}", samples))
    measures = (
        *(("start-up of a node's guests", "s"), ("start-up for each guest", "s")),
        *(("CPU time for each guest", "s"), ("host memory for each guest", "MiB")),
    )
    for index, (measure, unit) in enumerate(measures):
        for subject, samples in found[1:]:
            yield Figure(measure, unit, subject, [sample[index] for sample in samples])
