"""What this process may use of its node, and what a root prologue prepared there."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from osvhpc.batch.sizing import Hardware
from osvhpc.core.cpus import cpu_list


class Prepared(NamedTuple):
    taps: tuple[str, ...] = ()
    ramdisk: str | None = None
    mtu: int = 1500
    error: str | None = None
    """Why the prologue failed. It cannot end the job itself."""


def _cgroup_limits() -> list[int]:
    limits = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(
                        int(Path(f"/sys/fs/cgroup/{controllers}{folder}", name).read_text())
                    )
    return limits


def survey(cpus: Iterable[int]) -> Hardware:
    """Its memory is what the node and the job's cgroup can still give."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    memory = min([int(fields["MemAvailable"].split()[0]) * 1024, *_cgroup_limits()])
    numa: dict[int, int] = {}
    for node in Path("/sys/devices/system/node").glob("node[0-9]*"):
        with contextlib.suppress(OSError, ValueError):  # a node may have memory alone
            listed = cpu_list((node / "cpulist").read_text().strip())
            numa |= dict.fromkeys(listed, int(node.name.removeprefix("node")))
    return Hardware(tuple(sorted(cpus)), memory, numa)


def is_confined(cpus: Iterable[int], allocated: int) -> bool:
    """Whether CPUS are the job's alone: it has the whole node, or a cpuset within it."""
    count = len(list(cpus))
    return count <= allocated or count < (os.cpu_count() or 0)


def prepared(hook_folder: str, job: str) -> Prepared:
    try:
        record = json.loads(Path(hook_folder, job, "prepared.json").read_bytes())
    except (OSError, ValueError):
        return Prepared()
    taps, mtu = tuple(record["taps"]), record.get("mtu", Prepared().mtu)
    return Prepared(taps, record["ramdisk"], mtu, record.get("error"))
