"""Which vCPUs of a guest its ranks sit on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Binding(NamedTuple):
    vcpus: tuple[int, ...]
    """Those that the rank's threads may use."""
    home: int


class Layout(NamedTuple):
    vcpus: int
    seats: tuple[Binding, ...]
    crowded: bool
    """Ranks outnumber the cores, so they must yield while they wait."""


def plan(
    bindings: Sequence[Sequence[int]], vcpus: int, host: Sequence[int], *, crowded: bool = False
) -> Layout:
    """Where a vCPU stands for each of the HOST CPUs, ranks see the binding that they were given."""
    mirrored = vcpus == len(host) and all(set(each) <= set(host) for each in bindings)
    load: Counter[int] = Counter()
    seats, vcpu_of = [], {cpu: host.index(cpu) for cpu in host}
    for binding in bindings:
        allowed = tuple(sorted(vcpu_of[cpu] for cpu in binding) if mirrored else range(vcpus))
        home = min(allowed, key=load.__getitem__)
        load[home] += 1
        seats.append(Binding(allowed, home))
    crowded = crowded or max(load.values()) > 1 or len(bindings) > len(host)
    return Layout(vcpus, tuple(seats), crowded)
