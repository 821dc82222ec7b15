"""What each of a node's guests gets: cores, memory, ports, an adapter, and shared memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from osvhpc.batch import sizing
from osvhpc.batch.sizing import Shape
from osvhpc.core.config import limits
from osvhpc.core.config.options import Settings
from osvhpc.core.config.values import MIB
from osvhpc.core.descriptors import memory_file
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.guests import choose
from osvhpc.guests.plan import Place
from osvhpc.job.node import network, tuning
from osvhpc.job.node.context import Context
from osvhpc.net import addresses, switch
from osvhpc.runtime.abi.wire import REST_PORT
from osvhpc.vm import accel, capabilities, qemu
from osvhpc.vm.spec import MOST_PORTS, Lan, MachineSpec

_PERSISTENT_PORTS = 16
_RAM_TOLERANCE, _MOST_EXTRA_RAM = 0.05, 128 * MIB


class Provision(NamedTuple):
    """What a guest of any kind has in its slot."""

    number: int
    """Unique in the job. PLACE has it only if the guest is on the job's network."""
    shape: Shape
    place: Place
    machine: MachineSpec


class Sizing(NamedTuple):
    guests: tuple[Shape, ...]
    whole: Shape | None = None
    """If only the limit on vCPUs divides the node: one general guest that can replace them all."""


class NodePlan(NamedTuple):
    slots: tuple[Provision, ...] = ()
    whole: Provision | None = None
    """As in Sizing. That guest takes the first slot, and the others stay idle."""


def bare_machine(context: Context, notify: Callable[[str], None]) -> MachineSpec:
    """The node's QEMU and accelerator. It refuses a node that may run no guests."""
    settings = context.settings
    limits.require_host(settings.site, context.name)
    if error := context.prepared.error:
        raise OsvhpcError(
            f"the prologue on {context.name} failed: {error}", "tell the site's administrator"
        )
    for ignored in settings.notices:
        notify(ignored)
    program = os.path.abspath(qemu.find_qemu(settings.qemu))
    accelerator, notice = accel.choose(program, settings.accel)
    if notice:
        notify(notice)
    return MachineSpec(program, accelerator, 1, 0, 0)


def size(settings: Settings, bare: MachineSpec, plan: Callable[[int], tuple[Shape, ...]]) -> Sizing:
    """PLAN is sizing.plan for this node, and takes its UNDIVIDED."""
    guests = plan(0)
    if len(guests) == 1 or not sizing.keeps_node_whole(settings):
        return Sizing(guests)
    whole, *more = plan(capabilities.of(bare.qemu).most_vcpus)
    if more or whole.slots > sizing.MOST_RANKS:
        return Sizing(guests)
    return Sizing((whole,)) if choose.has_own_system(settings) else Sizing(guests, whole)


def wired(context: Context, machine: MachineSpec, number: int, index: int) -> MachineSpec:
    """MACHINE on the job's network, as the node's INDEXth guest."""
    vm, prepared, mac = context.settings.vm, context.prepared, addresses.mac(number).hex(":")
    switched = machine._replace(lan=Lan(mac, mtu=switch.MTU), rings=vm.fabric != "host")
    if network.verbs_adapter(context.settings):
        if vm.fabric == "tap":
            raise UsageError("with fabric=tap, no message would cross RDMA", "leave fabric out")
        network.require_verbs(context)
        return switched
    if vm.vrdma:
        if index >= len(devices := context.settings.site.vrdma_devices):
            raise UsageError(
                f"{context.name} offers {len(devices)} vrdma devices, "
                f"and guest {index + 1} needs one",
                "lower vms_per_node, or leave vrdma out",
            )
        if devices[index].startswith("/"):
            return machine._replace(lan=Lan(mac, "vhost-user", devices[index]))
        machine = machine._replace(passed_through=devices[index])
    if vm.fabric == "tap" or (prepared.taps and not vm.fabric):
        if index >= len(prepared.taps):
            raise UsageError(
                f"no tap device was prepared for guest {index + 1} on {context.name}",
                "the site's prologue makes them; fabric=switch needs none",
            )
        return machine._replace(lan=Lan(mac, "tap", prepared.taps[index], prepared.mtu))
    return switched._replace(passed_through=machine.passed_through)


def suits(booted: MachineSpec, wanted: MachineSpec, settings: Settings) -> bool:
    """Whether a machine that was BOOTED on a guess is the one that is WANTED. Memory that comes
    from what the node has free may differ a little, as that is never twice the same."""
    is_at_limit = any(
        limit.key == "ram" and wanted.ram in (limit.least, limit.most) for limit in settings.limits
    )
    margin = 0 if settings.vm.ram or is_at_limit else wanted.ram * _RAM_TOLERANCE
    is_near = -margin <= booted.ram - wanted.ram <= min(margin, _MOST_EXTRA_RAM)
    is_allowed = limits.allows(settings, "ram", booted.ram)
    return is_near and is_allowed and booted == wanted._replace(ram=booted.ram)


def _shared_memory(
    settings: Settings, guests: Sequence[Shape], *, one_shot: bool
) -> tuple[str, int] | None:
    """It has no name of its own, so it ends with the job, and only its user can open it."""
    if len(guests) < 2 or not sizing.shares_memory(settings, one_shot=one_shot):
        return None
    slots, memory = sum(each.slots for each in guests), sum(each.ram for each in guests)
    length = sizing.shared_block(slots, memory, settings)
    os.ftruncate(fd := memory_file("unclot"), length)
    return f"/proc/{os.getpid()}/fd/{fd}", length


def plan(
    context: Context,
    bare: MachineSpec,
    sizing: Sizing,
    places: Sequence[Place],
    *,
    spans_nodes: bool,
) -> NodePlan:
    """PLACES has one for each of the sizing's guests."""

    def provide(index: int, shape: Shape, base: MachineSpec, *, networked: bool) -> Provision:
        place = places[index]
        most = min(max(4 * shape.slots, _PERSISTENT_PORTS), MOST_PORTS)
        machine = base._replace(
            vcpus=shape.vcpus,
            ram=shape.ram,
            ports=most if place.persistent else REST_PORT + shape.slots,
            io_threads=len(shape.io_cpus),
            numa_node=shape.numa_node,
            huge_pages=vm.huge_pages,
            dedicated=dedicated,
            keeps_cores=dedicated and tuning.may_keep_cores(bare.qemu, shape.vcpus),
        )
        if networked:
            return Provision(
                place.number, shape, place, wired(context, machine, place.number, index)
            )
        return Provision(place.number, shape, replace(place, number=0), machine)

    block = _shared_memory(context.settings, sizing.guests, one_shot=not places[0].persistent)
    sharing = bare._replace(shared_memory=block)
    vm, asked = context.settings.vm, context.settings.asked
    owned = tuning.owns_cores(context, sizing.guests, persistent=places[0].persistent)
    dedicated = owned and bare.accel == "kvm"
    if vm.huge_pages:
        tuning.require_huge_pages(context, sizing.guests)
    # A job's only guest needs no adapter, unless the user asks for a device.
    wants_device = (vm.vrdma and "vrdma" in asked) or (vm.fabric == "tap" and "fabric" in asked)
    networked = spans_nodes or len(sizing.guests) > 1 or wants_device
    slots = tuple(
        provide(index, shape, sharing, networked=networked)
        for index, shape in enumerate(sizing.guests)
    )
    if not sizing.whole or places[0].hostname:  # then the launcher has each guest as a node
        return NodePlan(slots)
    return NodePlan(slots, provide(0, sizing.whole, bare, networked=spans_nodes or wants_device))
