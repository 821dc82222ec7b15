"""What KVM can do for a guest whose cores and memory are the job's alone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from osvhpc.batch import hardware
from osvhpc.batch.sizing import Shape
from osvhpc.core.config.values import MIB
from osvhpc.core.errors import UsageError
from osvhpc.job.node.context import Context
from osvhpc.vm import capabilities

_POOL = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
_BATCH_JOB = ("SLURM_JOB_ID", "PBS_JOBID")


def owns_cores(context: Context, guests: Sequence[Shape], *, persistent: bool) -> bool:
    """Whether each vCPU may keep its core even while it is idle.

    That must be asked for in a persistent job, whose script runs on the same cores between its
    launches. A one-shot job owns its cores if its batch system has confined it to them."""
    cpus = [cpu for shape in guests for cpu in shape.cpus[: shape.vcpus]]
    if not all(each.pinned for each in guests) or len(set(cpus)) < sum(g.vcpus for g in guests):
        return False
    if context.settings.vm.vcpu_pinning != "auto":
        return True
    in_batch_job = any(name in os.environ for name in _BATCH_JOB)
    return (
        in_batch_job and not persistent and hardware.is_confined(os.sched_getaffinity(0), len(cpus))
    )


def may_keep_cores(qemu: str, vcpus: int) -> bool:
    """Whether a guest can boot if its vCPUs halt without KVM's knowledge.

    The firmware remaps its own code while the other vCPUs are halted in it. On AMD that wakes them,
    and if QEMU lets them run meanwhile, they find no memory there and KVM stops the guest."""
    return vcpus == 1 or capabilities.of(qemu).remaps_memory_atomically


def _pages(name: str) -> int:
    with contextlib.suppress(OSError):
        return int((_POOL / name).read_text())
    return 0


def require_huge_pages(context: Context, guests: Sequence[Shape]) -> None:
    """Pages that are reserved are not counted out, since a pre-booted guest may have them."""
    wanted = sum(each.ram for each in guests) // MIB
    spare = max(_pages("nr_overcommit_hugepages") - _pages("surplus_hugepages"), 0)
    if (free := 2 * (_pages("free_hugepages") + spare)) < wanted:
        raise UsageError(
            f"huge_pages needs {wanted} MiB of them, and {context.name} has {free} MiB free",
            "lower ram, leave huge_pages out, or have vm.nr_hugepages raised",
        )
