"""How a node's cores and memory are split among its guests, their I/O and the host."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from osvhpc.core.config import limits
from osvhpc.core.config.options import SMALLEST_RAM, USUAL_SHMEM, Settings
from osvhpc.core.config.values import MIB
from osvhpc.core.cpus import cpu_list
from osvhpc.core.errors import UsageError

MOST_VCPUS = 64
"""OSv's limit. A node with more busy cores is divided among several guests."""
MOST_RANKS = 480
_LARGE_PAGE = 2 * MIB
_SHARED_FOR_A_RANK = 128 * MIB
"""MPI's transport takes 4 to 16 MiB of this. The rest is for one-sided and shared windows."""


class Hardware(NamedTuple):
    """What the job may use of a node."""

    cpus: tuple[int, ...]
    memory: int
    numa: Mapping[int, int]
    """The NUMA node of each CPU."""


class Shape(NamedTuple):
    slots: int
    vcpus: int
    ram: int
    cpus: tuple[int, ...]
    """The host CPUs that its vCPUs run on."""
    pinned: bool
    """Each vCPU keeps to one of them, in order."""
    io_cpus: tuple[int, ...]
    """Those set aside for QEMU's other threads, if any are."""
    numa_node: int | None


def _mapping(path: str, allowed: Sequence[int]) -> list[list[int]]:
    """A line for each guest, which lists the host CPU of each of its vCPUs."""
    form = "write a line of host CPUs for each guest, such as 0-3,8"
    try:
        text = Path(path).read_text("utf-8-sig", "replace")
        lines = ["".join(line.partition("#")[0].split()) for line in text.splitlines()]
        guests = [cpu_list(line) for line in lines if line]
    except OSError as error:
        hint = "give on, off, auto or a mapping file"
        raise UsageError(f"vcpu_pinning={path}: {error.strerror}", hint) from None
    except ValueError as error:
        raise UsageError(f"{path}: {str(error)!r} is not a list of CPUs", form) from None
    if not guests or not all(guests):
        raise UsageError(f"{path} lists no CPUs for a guest", form)
    if outside := sorted({cpu for guest in guests for cpu in guest} - set(allowed)):
        raise UsageError(
            f"{path} names CPU {outside[0]}, which the job does not have",
            f"use only {','.join(map(str, allowed))}",
        )
    return guests


def shares(total: int, weights: Sequence[int]) -> list[int]:
    """Whole numbers that add up to TOTAL, in proportion to WEIGHTS. Earlier ones round up."""
    edges = [-(-total * sofar // sum(weights)) for sofar in itertools.accumulate([0, *weights])]
    return [end - start for start, end in itertools.pairwise(edges)]


def _is_mapped(settings: Settings) -> bool:
    return settings.vm.vcpu_pinning not in ("auto", "on", "off")


def keeps_node_whole(settings: Settings) -> bool:
    """Whether nobody asked for separate guests. If a node is then too large for one guest, its
    ranks must share memory all the same."""
    vm = settings.vm
    declined = vm.unclot is False and limits.allows(settings, "unclot", True)  # not by the site
    apart = declined or vm.spare_nodes or vm.orted == "guest"
    return vm.vms_per_node == 1 and not apart and not _is_mapped(settings)


def shares_memory(settings: Settings, *, one_shot: bool = False) -> bool:
    """Whether a node's guests, if it has several, are given a block of memory in common.

    By default they are where that costs nothing. A ONE_SHOT job's launcher takes them for one node
    in any case, and they cannot move; but a user who names a network wants it used."""
    vm = settings.vm
    costs_nothing = one_shot and vm.unclot is None and not (vm.vrdma or vm.fabric)
    by_default = costs_nothing or keeps_node_whole(settings)
    return vm.unclot or (by_default and limits.allows(settings, "unclot", True))


def shared_block(slots: int, memory: int, settings: Settings) -> int:
    """The size of that block, on a node with MEMORY bytes."""
    if size := settings.vm.unclot_shmem:
        return 1 << (size - 1).bit_length()
    # Untouched pages cost nothing until the guests are saved, which reads them all.
    wanted = max(USUAL_SHMEM, min(slots * _SHARED_FOR_A_RANK, memory // 4))
    return limits.clamp(settings, "unclot_shmem", wanted) // _LARGE_PAGE * _LARGE_PAGE


def _groups(
    cpus: list[int], slots: int, busy: int, hardware: Hardware, wanted: int | str
) -> list[list[int]]:
    if isinstance(wanted, str):
        return [list(group) for _, group in itertools.groupby(cpus, hardware.numa.get)]
    for_cpus = min(-(-min(busy, len(cpus)) // MOST_VCPUS), slots)  # a guest needs a rank
    count = max(wanted, for_cpus, -(-slots // MOST_RANKS))
    if count > len(cpus):
        return [[cpus[index * len(cpus) // count]] for index in range(count)]
    edges = itertools.accumulate([0, *shares(len(cpus), [1] * count)])
    return [cpus[start:end] for start, end in itertools.pairwise(edges)]


def plan(
    slots: int,
    hardware: Hardware,
    settings: Settings,
    *,
    ours: bool,
    undivided: int = 0,
    allocated: int = 0,
) -> tuple[Shape, ...]:
    """The guests for SLOTS ranks. OURS says that no other job has these CPUs. ALLOCATED is
    how many the job asked for, if its ranks have threads.

    With UNDIVIDED, there is one guest for the whole node, with at most that many vCPUs."""
    vm, site, busy = settings.vm, settings.site, max(slots, allocated)
    if vm.vcpus and vm.vcpus > MOST_VCPUS:
        raise UsageError(f"a guest cannot have {vm.vcpus} vCPUs", f"give {MOST_VCPUS} or fewer")
    cpus = sorted(hardware.cpus, key=lambda cpu: (hardware.numa.get(cpu, 0), cpu))
    cpus = cpus[min(site.host_cores, len(cpus) - 1) :]
    io_count = max(vm.iocm_min_cores, min(vm.iocm_max_cores, len(cpus) - busy)) if vm.iocm else 0
    if io_count >= len(cpus):
        raise UsageError(
            f"iocm wants {io_count} of the {len(cpus)} cores, which leaves the guests none",
            "ask for more cores, or lower iocm_min_cores",
        )
    cpus, io_cpus = cpus[: len(cpus) - io_count], tuple(cpus[len(cpus) - io_count :])
    mapped = _is_mapped(settings)
    groups = [cpus] if undivided else _groups(cpus, slots, busy, hardware, vm.vms_per_node)
    if (allowed := limits.clamp(settings, "vms_per_node", len(groups))) != len(groups):
        groups = _groups(cpus, slots, busy, hardware, allowed)
    if mapped and len(given := _mapping(vm.vcpu_pinning, hardware.cpus)) != len(groups):
        raise UsageError(
            f"{vm.vcpu_pinning} has {len(given)} lines for {len(groups)} guests",
            "give it a line for each of vms_per_node",
        )
    groups = given if mapped else groups
    weights = [len(group) for group in groups]
    rams = shares(max(hardware.memory - site.host_ram, 0) // (2 * MIB), weights)
    shapes = []
    for group, its_slots, ram in zip(groups, shares(slots, weights), rams, strict=True):
        vcpus = vm.vcpus or min(
            limits.clamp(settings, "vcpus", len(group)), undivided or MOST_VCPUS
        )
        automatic = vm.vcpu_pinning == "auto" and ours and vcpus == len(group)
        numa_nodes = {hardware.numa.get(cpu) for cpu in group}
        is_near = len(numa_nodes) == 1 and len(set(hardware.numa.values())) > 1
        shapes.append(
            Shape(
                slots=max(its_slots, 1),
                vcpus=vcpus,
                ram=vm.ram or limits.clamp(settings, "ram", max(ram * 2 * MIB, SMALLEST_RAM)),
                cpus=tuple(group),
                pinned=automatic or mapped or vm.vcpu_pinning == "on",
                io_cpus=io_cpus,
                numa_node=numa_nodes.pop() if is_near else None,
            )
        )
    return tuple(shapes)
