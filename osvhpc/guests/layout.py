"""Which of a guest's vCPUs each of its ranks is bound to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import msgspec


class Binding(msgspec.Struct, frozen=True):
    vcpus: tuple[int, ...]
    """Those that the rank's threads may use."""
    home: int
    """The one that its first thread starts on."""


class Layout(msgspec.Struct, frozen=True):
    vcpus: int
    bindings: tuple[Binding, ...]
    crowded: bool
    """Ranks outnumber the cores, so they must yield while they wait."""
    pinned: tuple[int, ...] = ()
    """The host CPU of each vCPU, if each keeps to one of its own."""


def plan(
    bindings: Sequence[Sequence[int]],
    vcpus: int,
    host: Sequence[int],
    *,
    crowded: bool = False,
    pinned: bool = False,
) -> Layout:
    """BINDINGS are the ranks' host CPUs. With one vCPU for each HOST CPU, the guest keeps them."""
    mirrored = vcpus == len(host) and all(set(each) <= set(host) for each in bindings)
    load: Counter[int] = Counter()
    in_guest, vcpu_of = [], {cpu: host.index(cpu) for cpu in host}
    for binding in bindings:
        allowed = tuple(sorted(vcpu_of[cpu] for cpu in binding) if mirrored else range(vcpus))
        home = min(allowed, key=load.__getitem__)
        load[home] += 1
        in_guest.append(Binding(allowed, home))
    crowded = crowded or max(load.values()) > 1 or len(bindings) > len(host)
    return Layout(
        vcpus,
        tuple(in_guest),
        crowded,
        tuple(host[:vcpus]) if pinned and vcpus <= len(host) else (),
    )
