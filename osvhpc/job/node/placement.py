"""What a job's plan means on one node. Every node works this out for itself, in the same way."""

from __future__ import annotations

import contextlib
import os
import resource
import socket
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from osvhpc.batch import hardware, sizing
from osvhpc.core.config import mixed, settings
from osvhpc.core.config.options import Settings
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.programs import find_program
from osvhpc.core.ranks import RankRequest
from osvhpc.guests import abilities, choose
from osvhpc.guests.plan import Place
from osvhpc.job.node import provision
from osvhpc.job.node.context import Context
from osvhpc.job.state.ledger import Job, Ledger
from osvhpc.job.state.run_folders import RunFolder
from osvhpc.net import addresses, connections

_FOR_AGENTS = ("OSVHPC_", "XDG_", "PATH", "HOME", "LD_LIBRARY_PATH", "PYTHONPATH", "TZ")
_FOR_GUESTS = ("PBS_", "SLURM_")


def kept_environment(env: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in env.items() if name.startswith(_FOR_AGENTS + _FOR_GUESTS)}


def take_environment(job: Job) -> None:
    """pbsdsh and ssh give a process next to none."""
    given = job.env or {}
    os.environ.update({name: text for name, text in given.items() if name.startswith(_FOR_AGENTS)})


def _is_own_address(name: str) -> bool:
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind((name, 0))
        return True
    return False


def own_name(hosts: Sequence[str]) -> str | None:
    """Which of HOSTS this node is."""
    for known in (socket.gethostname(), os.environ.get("SLURMD_NODENAME")):
        for host in hosts if known else ():
            if connections.same_host(host, known or ""):
                return host
    return next(filter(_is_own_address, hosts), None)


def working_hosts(job: Job, chosen: Settings) -> list[tuple[str, int]]:
    """The job's hosts, less the spare ones."""
    hosts, spare = job.hosts or [], chosen.vm.spare_nodes
    mixed.of_nodes(chosen, len(hosts))  # refuses shapes that are for other nodes
    if spare >= len(hosts):
        raise UsageError(
            f"spare_nodes={spare} leaves none of the job's {len(hosts)} nodes to work on",
            "ask for more nodes",
        )
    return hosts[: len(hosts) - spare]


def names_guests(chosen: Settings, guests_to_a_node: int) -> bool:
    """Whether launchers are to see guests, and not hosts, as their nodes. It holds for the whole
    job, so GUESTS_TO_A_NODE is the most that any node has."""

    def is_as_one(node: Settings) -> bool:
        one_guest_can_serve = sizing.keeps_node_whole(node) and abilities.may_be_general(node)
        return sizing.shares_memory(node) or one_guest_can_serve

    vm = chosen.vm
    several = guests_to_a_node > 1 and not all(map(is_as_one, mixed.each(chosen)))
    return several or bool(vm.spare_nodes) or vm.orted == "guest" or choose.has_own_system(chosen)


class Placement:
    def __init__(self, name: str, job: Job, ledger: Ledger) -> None:
        self.name, self.job, self.ledger = name, job, ledger
        names = [host for host, _ in job.hosts or ()] or [name]
        chosen = settings.load(job.guest, job.vm or (), job.cwd)
        self.settings = dict(zip(names, mixed.of_nodes(chosen, len(names)), strict=True))[name]
        self.cpus = sorted(os.sched_getaffinity(0))

    def fingerprint(self) -> str:
        """Equal for two agents if one's guests would do for the other."""
        hosts = [
            (host.partition(".")[0], slots, _allocated(self.job, host, slots))
            for host, slots in self.job.hosts or ()
        ]
        return repr((self.name, hosts, self.settings, self.cpus, str(self.ledger.folder)))

    @property
    def script(self) -> RankRequest:
        """The script as a rank request, for which guests are planned before any rank exists."""
        job, program = self.job, ""
        with contextlib.suppress(OsvhpcError):
            name = job.command[0]
            program = find_program(os.path.join(job.cwd, name) if "/" in name else name)
        return RankRequest(
            pid=os.getpid(),
            local_rank=0,
            launched=False,
            program=program,
            not_found=None,
            argv=job.command,
            env=job.env or {},
            cwd=job.cwd,
            umask=0o022,
            cpus=self.cpus,
            descriptors=[],
            limits=[resource.getrlimit(number) for number in range(16)],
            blocked=0,
            ignored=0,
        )


def _allocated(job: Job, host: str, slots: int) -> int:
    """How many of HOST's CPUs the job has."""
    return max((job.cpus or {}).get(host, 0), slots)


def _shapes(
    context: Context, chosen: Settings, slots: int, allocated: int, undivided: int
) -> tuple[sizing.Shape, ...]:
    cpus = os.sched_getaffinity(0)
    if chosen != context.settings:  # a node of another chunk, whose CPUs are not like these
        theirs = hardware.survey(range(max(len(cpus), allocated)))
        return sizing.plan(
            slots,
            theirs,
            chosen._replace(vm=chosen.vm._replace(vcpu_pinning="off", iocm=False)),
            ours=False,
            undivided=undivided,
            allocated=allocated,
        )
    ours = context.job.system != "local" and hardware.is_confined(cpus, allocated)
    planned = sizing.plan(
        slots, hardware.survey(cpus), chosen, ours=ours, undivided=undivided, allocated=allocated
    )
    if ours or chosen.vm.vcpus:
        return planned
    # Other jobs share these CPUs, so the job gets as many vCPUs as it was given CPUs.
    counts = sizing.shares(allocated, [each.slots for each in planned])
    return tuple(
        each._replace(vcpus=min(each.vcpus, max(count, each.slots)))
        for each, count in zip(planned, counts, strict=True)
    )


def _disks(context: Context, run_folder: RunFolder) -> Path:
    """A guest that may be saved or moved needs disks with names."""
    if context.settings.vm.fs_type == "ramdisk":
        folder = Path(context.prepared.ramdisk or "/dev/shm", f"osvhpc-{os.getuid()}-{os.getpid()}")
        run_folder.reclaim_later(folder)
        folder.mkdir(0o700)
        return folder
    return context.ledger.folder / "disks"


def plan(
    context: Context, run_folder: RunFolder, notify: Callable[[str], None]
) -> provision.NodePlan:
    """This node's guests. A spare node has none."""
    chosen = context.settings
    hosts = working_hosts(context.job, chosen)
    bare = provision.bare_machine(context, notify)
    if context.name not in (names := [host for host, _ in hosts]):
        return provision.NodePlan()
    sizes = [
        (kind, slots, _allocated(context.job, host, slots))
        for (host, slots), kind in zip(
            hosts, mixed.of_nodes(chosen, len(context.job.hosts or ())), strict=False
        )
    ]
    sizings = {
        size: provision.size(size[0], bare, partial(_shapes, context, *size)) for size in {*sizes}
    }
    index = names.index(context.name)
    own = sizings[sizes[index]]
    if len(own.guests) > addresses.GUESTS_TO_A_NODE:
        raise UsageError(f"a node cannot have {len(own.guests)} guests", "lower vms_per_node")
    everyone = tuple(
        (addresses.guest_name(host, guest), addresses.number(place, guest), shape.slots)
        for place, host in enumerate(names)
        for guest, shape in enumerate(sizings[sizes[place]].guests, 1)
    )
    named = names_guests(chosen, max(len(each.guests) for each in sizings.values()))
    disks = _disks(context, run_folder) if choose.has_own_system(chosen) else None
    places = [
        Place(
            name,
            number,
            hostname=name if named else "",
            first=number == 1,
            persistent=True,
            guests=everyone,
            common=context.ledger.folder,
            disks=disks,
        )
        for name, number, _ in everyone
        if number >> 8 == index
    ]
    return provision.plan(context, bare, own, places, spans_nodes=len(hosts) > 1)
