"""What KVM itself costs a job. An emulator's figures would say nothing, so it gets none."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from osvhpc.bench.bed import Bed, Subject
from osvhpc.bench.figures import Figure
from osvhpc.bench.working import printed
from osvhpc.core import places
from osvhpc.core.config import settings
from osvhpc.vm import capabilities, qemu

_RAM = "ram=1G"
_HAS_COUNTERS = (7, 1)
_MEASURES = {
    "calls": "exits for each small write",
    "compute": "exits for each second of computing",
    "messages": "exits for each message between guests",
}


def compute(bed: Bed) -> Iterator[Figure]:
    if bed.accel != "kvm":
        bed.notify("computing, memory bandwidth and noise are left out, since there is no KVM")
        return
    names = {
        "compute": ("arithmetic on one core", "Mflop/s"),
        "memory": ("memory bandwidth of one core", "MB/s"),
        "noise": ("noise: time beyond the quickest piece of work", "%"),
    }
    for subject in bed.with_peers:
        command = subject.mpirun(1, [bed.program("compute"), str(bed.runs)], _RAM)
        yield from printed(bed, command, subject.name, names)


@contextlib.contextmanager
def _monitored(program: str) -> Iterator[Path]:
    """Gives a QEMU whose guests each have a second monitor, in its own private folder."""
    with tempfile.TemporaryDirectory(dir=places.running()) as folder:
        monitor = '-qmp "unix:${0%/*}/$$.qmp,server=on,wait=off"'
        (wrapper := Path(folder, "qemu")).write_text(
            f'#!/bin/sh\ncase "$*" in *-fw_cfg*) set -- "$@" {monitor};; esac\n'
            f'exec {shlex.quote(program)} "$@"\n'
        )
        wrapper.chmod(0o700)
        yield wrapper


async def _exits(folder: Path) -> int:
    """KVM's own count, over all vCPUs of the guests that run."""
    from qemu.qmp import QMPClient

    total = 0
    for path in folder.glob("*.qmp"):
        if Path("/proc", path.stem).exists():
            await (monitor := QMPClient()).connect(str(path))
            found = await monitor.execute("query-stats", {"target": "vcpu"})
            await monitor.disconnect()
            assert isinstance(found, list)
            total += sum(s["value"] for cpu in found for s in cpu["stats"] if s["name"] == "exits")
    return total


def _count(
    bed: Bed, wrapper: Path, subject: Subject, ranks: int, phases: Sequence[str]
) -> Iterator[Figure]:
    vm, turns = f"{_RAM},vms_per_node={ranks},unclot=no", [*phases] * bed.runs
    command = subject.mpirun(ranks, [bed.program("phases"), *turns], vm)
    samples: dict[str, list[float]] = {phase: [] for phase in phases}
    (pipe := bed.folder / "go").unlink(missing_ok=True)
    os.mkfifo(pipe)
    with pipe.open("r+b", 0) as go, bed.running(command, env={"OSVHPC_QEMU": str(wrapper)}) as job:
        assert job.stdout
        before = 0
        for phase, line in zip(["", *turns], job.stdout, strict=False):
            now = asyncio.run(_exits(wrapper.parent))
            if phase:
                samples[phase].append((now - before) / float(line))
            before = now
            go.write(b"\n")
    for phase, found in samples.items():
        yield Figure(_MEASURES[phase], "exits", subject.name, found)


def exits(bed: Bed) -> Iterator[Figure]:
    program = qemu.find_qemu(settings.load().qemu)
    if bed.accel != "kvm" or capabilities.of(program).version < _HAS_COUNTERS:
        bed.notify("exits from the guest are left out, since they need KVM and QEMU 7.1")
        return
    with _monitored(program) as wrapper:
        for subject in bed.subjects[1:]:
            if not subject.is_image:
                yield from _count(bed, wrapper, subject, 1, ("calls", "compute"))
                yield from _count(bed, wrapper, subject, 2, ("messages",))
