"""An OSv guest: the user's stock kernel, our runtime, and the programs' library cache."""

from __future__ import annotations

import json
import resource
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from osvhpc.composer.boot import library_cache
from osvhpc.composer.elf import elf_file, ldcache
from osvhpc.composer.elf.closure import Closure
from osvhpc.composer.formats import rofs
from osvhpc.core import cache
from osvhpc.core.errors import OsvhpcError
from osvhpc.guests import mpi, toolchain
from osvhpc.guests.osv import pvh_loader, stat_cache, sysfs, vector_support
from osvhpc.guests.plan import (
    Field,
    GuestLifecycle,
    GuestPlan,
    GuestRequest,
    ReplanError,
    process_fields,
    rank_fields,
)
from osvhpc.net import addresses
from osvhpc.packages.kernels.osv_kernels import Kernel
from osvhpc.runtime.abi import wire
from osvhpc.vm import proxy_memory
from osvhpc.vm.spec import DirectBoot, Disk, MachineSpec

if TYPE_CHECKING:
    from osvhpc.vm.machine import Machine
    from plm_osvrest.client import RestClient

RUNTIME = "/osvhpc/runtime.so"
# Hardening would add calls into glibc, and OSv's libc is not glibc.
FLAGS = (
    *("-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,now"),
    *("-U_FORTIFY_SOURCE", "-fno-stack-protector", "-fcf-protection=none"),
)
COMMAND_LINE = f"--rootfs=rofs --console=serial --power-off-on-abort --norandom {RUNTIME}"
_LARGEST_STACK = 4 << 30
_LATE_DISKS = 6
_MOST_ADDRESS_BITS = 48  # v0.57.0 halts on a CPU with 52


def build_runtime(kernel: Kernel) -> Path:
    """The runtime, checked to need nothing that KERNEL lacks."""
    runtime = toolchain.build("osv", FLAGS)

    def find_missing(path: Path) -> None:
        with elf_file.opened(str(runtime)) as ours, elf_file.opened(str(kernel.elf)) as theirs:
            needed = {s.name for s in elf_file.dynamic_symbols(ours, defined=False) if not s.weak}
            offered = {s.name for s in elf_file.dynamic_symbols(theirs) if s.defined}
        path.write_text(json.dumps(sorted(needed - offered - {""})))

    verdict = cache.cached("fit", (runtime.name, kernel.sha256), find_missing)
    if missing := json.loads(verdict.read_bytes()):
        raise OsvhpcError(
            f"OSv kernel {kernel.name} lacks {', '.join(missing)}, which the runtime needs",
            "use a release's kernel, or one built with OSv's default configuration",
        )
    return runtime


def _library_cache(kernel: Kernel, closures: Sequence[Closure], request: GuestRequest) -> Path:
    files = {RUNTIME: build_runtime(kernel), **kernel.bootstrap_files()}
    own: dict[str, rofs.Entry] = {
        name: path.read_bytes() for name, path in files.items() if name.endswith(".so")
    }
    seen = request.view.files
    planned = library_cache.plan(closures, own, filter(seen.isfile, [ldcache.PATH]), seen)
    return library_cache.compose(planned, request.settings.cache_size)


class OsvLifecycle(GuestLifecycle):
    """What every OSv guest does, whatever its disk."""

    async def set_up(self, client: RestClient, machine: Machine) -> None:
        works = await client.json("GET", "/cpu")
        faulty = [unit for unit in works if not works[unit]]
        if set(vector_support.flags_of(machine.spec, faulty)) - set(machine.spec.hidden_features):
            vector_support.remember(machine.spec, faulty)
            names = " and ".join(vector_support.TITLES[unit] for unit in faulty)
            raise ReplanError(f"the CPU offers {names}, which does not work", "run the job again")


class _HostSoftwareLifecycle(OsvLifecycle):
    def __init__(self, stat_table: bytes) -> None:
        self.stat_table = stat_table

    async def pausing(self, client: RestClient) -> None:
        await client.json("DELETE", "/window")

    async def resumed(self, client: RestClient) -> None:
        await super().resumed(client)
        await client.json("PUT", "/window")

    async def admit(self, client: RestClient, machine: Machine, plan: GuestPlan) -> None:
        """Once the late disks are used up, ranks read their libraries from the host."""
        path = str(plan.machine.disks[0].path)
        if path not in (str(machine.spec.disks[0].path), *machine.spec.late_disks) and (
            number := await machine.insert(path)
        ):
            await client.json("POST", "/disks", [("number", number)])
        await client.request("POST", "/known", body=self.stat_table)


def bare_machine(request: GuestRequest, kernel: Kernel, options: str = "") -> MachineSpec:
    """A machine that boots KERNEL with OPTIONS, and has no disks yet. The adapter for the job's
    network is eth0, or eth1 if there is a user-mode network too."""
    machine, number, line = request.machine, request.place.number, COMMAND_LINE
    if number and machine.lan:
        words = f"eth{int(bool(machine.network))}", addresses.address(number), addresses.MASK
        options += f" --ip={','.join(words)}"
        line += f" {' '.join(words)} {machine.lan.mtu}"
    file = pvh_loader.boot_file(kernel, machine.qemu)
    return machine._replace(
        boot=DirectBoot(file, f"{options} {line}".lstrip()),
        most_address_bits=_MOST_ADDRESS_BITS,
        hidden_features=vector_support.flags_of(machine, vector_support.unusable(machine)),
    )


def ranks(request: GuestRequest, linked: Sequence[bool]) -> tuple[tuple[Field, ...], ...]:
    """LINKED says for each rank whether its program uses Open MPI."""
    layout, place, shared = request.layout, request.place, request.machine.shared_memory
    redirects = sysfs.write(request.folder / "hardware", layout, request.machine.ram)
    # Ranks that the launcher puts on one node must use the same folder, even in different guests.
    segments = request.folder.parent if request.split else request.folder
    redirects |= mpi.segment_redirects(str(segments))
    common: list[Field] = [("redirect", path) for pair in redirects.items() for path in pair]
    if place.number:
        common.append(("subnet", f"{addresses.BASE + place.number} {addresses.MASK_BITS}"))
    if place.hostname:
        common.append(("hostname", place.hostname))
    result = []
    for rank, binding, uses_mpi in zip(request.ranks, layout.bindings, linked, strict=True):
        env = mpi.environment(rank.env, request, linked=uses_mpi, segments=str(segments))
        stack = min(rank.limits[resource.RLIMIT_STACK][0] % 2**64, _LARGEST_STACK)
        own: list[Field] = [("program", rank.program), ("cpu", binding.home), ("stack", stack)]
        own += [("spawns", 1)] if rank.role == "daemon" else []
        if shared and request.split:
            own.append(("across", f"{shared[1]} {segments.resolve()}/"))
        result.append(
            (*rank_fields(rank, binding), *process_fields(rank, rank.argv, env), *own, *common)
        )
    return tuple(result)


def prepare(request: GuestRequest, kernel: Kernel, closures: Sequence[Closure]) -> GuestPlan:
    """CLOSURES has one for each rank, unless the request is idle."""
    if request.settings.vm.fabric == "host":
        unwired = request.machine._replace(lan=None)
        request = replace(request, machine=unwired, place=replace(request.place, number=0))
    machine = bare_machine(request, kernel)._replace(
        disks=(Disk(_library_cache(kernel, closures, request)),),
        bounce_buffer=wire.BOUNCE_BUFFER_SIZE,
        shares_ram=proxy_memory.may_share_ram(request.machine),
        late_disks=("",) * _LATE_DISKS if request.place.persistent else (),
    )
    request = replace(request, machine=machine)
    fields = () if request.idle else ranks(request, [c.uses("libopen-pal*") for c in closures])
    lifecycle = _HostSoftwareLifecycle(stat_cache.table(closures, request.view.files))
    return GuestPlan(
        f"OSv {kernel.name}",
        machine,
        fields,
        lifecycle,
        boots_alike=True,
        boots_harmlessly=True,
        proxy_options=request.view.proxy_options,
    )
