"""What a guest gets beyond cores and memory: its adapter, and memory shared with its neighbours."""

from __future__ import annotations

import functools
import os
from dataclasses import replace
from typing import TYPE_CHECKING

from osvhpc.core.descriptors import memory_file
from osvhpc.core.errors import OsvhpcError
from osvhpc.net import addresses, switch
from osvhpc.vm.spec import Lan, MachineSpec

if TYPE_CHECKING:
    from osvhpc.job.node import Node


def wired(node: Node, machine: MachineSpec, number: int, index: int) -> MachineSpec:
    """MACHINE on the job's network, as the node's INDEXth guest."""
    vm, taps, mac = node.settings.vm, node.prepared.taps, addresses.mac(number).hex(":")
    if vm.vrdma:
        if index >= len(devices := node.settings.site.vrdma_devices):
            raise OsvhpcError(
                f"{node.name} offers {len(devices)} vrdma devices, and guest {index + 1} needs one",
                "lower vms_per_node, or leave vrdma out",
            )
        if devices[index].startswith("/"):
            return replace(machine, lan=Lan(mac, "vhost-user", devices[index]))
        machine = replace(machine, passed_through=devices[index])
    if vm.fabric == "tap" or (taps and not vm.fabric):
        if index >= len(taps):
            raise OsvhpcError(
                f"no tap device was prepared for guest {index + 1} on {node.name}",
                "the site's prologue makes them; fabric=switch needs none",
            )
        return replace(machine, lan=Lan(mac, "tap", taps[index], node.prepared.mtu))
    return replace(machine, lan=Lan(mac, mtu=switch.MTU))


@functools.cache
def _segment(size: int) -> str:
    """It has no name of its own, so it ends with the job, and only its user can open it."""
    os.ftruncate(fd := memory_file("unclot"), size)
    return f"/proc/{os.getpid()}/fd/{fd}"


def shared_memory(node: Node, guests: int) -> tuple[str, int] | None:
    vm = node.settings.vm
    if guests < 2 or not vm.unclot:
        return None
    size = (
        1 << ((vm.unclot_shmem or 256 << 20) - 1).bit_length()
    )  # a PCI device's memory is a power of two
    return _segment(size), size
