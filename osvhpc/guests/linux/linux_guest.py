"""What both kinds of Linux guest share: the runtime, ranks' fields, and the user's hooks."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from osvhpc.composer.elf import elf_file
from osvhpc.core.config import settings
from osvhpc.core.config.values import MIB
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.ranks import RankRequest
from osvhpc.guests import mpi, toolchain
from osvhpc.guests.linux import node_shm
from osvhpc.guests.plan import (
    Field,
    GuestLifecycle,
    GuestRequest,
    process_fields,
    rank_fields,
    set_date,
)
from osvhpc.vm.spec import MachineSpec

if TYPE_CHECKING:
    from osvhpc.vm.machine import Machine
    from plm_osvrest.client import RestClient

RUNTIME_FOLDER = "/osvhpc"
LOADER, RUNTIME = f"{RUNTIME_FOLDER}/ld.so", f"{RUNTIME_FOLDER}/runtime"
_FLAGS = ("-Wl,-z,now",)
_SERVER = re.compile(r"tcp4://([0-9.]+):([0-9]+)")
_FIRST_TUNNEL = ipaddress.IPv4Address("127.64.0.0")
_ROOT_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PORTS_AT_BOOT = 8
_POLL_SECONDS = 0.05


def runtime_files() -> dict[str, str]:
    """Paths in the guest, and their sources. The runtime brings its own loader and C library."""
    from osvhpc.composer.elf.closure import resolve

    runtime = str(toolchain.build("linux", _FLAGS))
    members = resolve(runtime, {}, "/").members[1:]
    loader = os.path.realpath(elf_file.facts(runtime).interpreter or "")
    libraries = {
        f"{RUNTIME_FOLDER}/{m.name}": m.real_path for m in members if m.real_path != loader
    }
    return {RUNTIME: runtime, LOADER: loader, **libraries}


def machine(request: GuestRequest) -> MachineSpec:
    """QEMU announces all ports to Linux at once, and drops what does not fit a queue of 32."""
    return request.machine._replace(ports_at_boot=_PORTS_AT_BOOT, shared_memory=None, rings=False)


def has_network(request: GuestRequest) -> bool:
    wanted = "none" if request.settings.vm.sandbox else request.settings.network
    return wanted == "outbound" or (wanted == "auto" and not settings.offline())


def _user_fields(rank: RankRequest, *, host_rights: bool) -> Iterator[Field]:
    yield from (("cwd", rank.cwd), ("umask", rank.umask), ("host_rights", int(host_rights)))
    yield from (("group", group) for group in os.getgroups())
    for resource, (soft, hard) in enumerate(rank.limits):
        yield "limit", f"{resource} {soft % 2**64} {hard % 2**64}"


def _tunnel_pmix(env: dict[str, str], pid: int) -> list[Field]:
    """Gives the rank a loopback address that the runtime forwards to the host's PMIx server."""
    here, tunnels = _FIRST_TUNNEL + pid, set()

    def redirect(server: re.Match[str]) -> str:
        tunnels.add(f"{int(here)} {int(ipaddress.IPv4Address(server[1]))} {server[2]}")
        return f"tcp4://{here}:{server[2]}"

    env |= {n: _SERVER.sub(redirect, v) for n, v in env.items() if n.startswith("PMIX_SERVER_URI")}
    return [("tunnel", tunnel) for tunnel in sorted(tunnels)]


def ranks(
    request: GuestRequest, *, host_rights: bool, shares_memory: bool = False
) -> tuple[tuple[Field, ...], ...]:
    result = []
    for rank, seat in zip(request.ranks, request.layout.bindings, strict=True):
        segments = node_shm.segment_folder(request, rank) if shares_memory else ""
        env = mpi.environment(rank.env, request, linked=False, segments=segments)
        sharing = node_shm.offer(request, segments, env)
        tunnels = _tunnel_pmix(env, rank.pid)
        process = (
            *process_fields(rank, rank.argv, env),
            *_user_fields(rank, host_rights=host_rights),
        )
        process += (("ram_mib", request.machine.ram // MIB), *sharing)
        result.append(
            (*rank_fields(rank, seat), *process, *tunnels, ("launched", int(rank.launched)))
        )
    return tuple(result)


async def run(client: RestClient, fields: Iterable[Field]) -> tuple[int, str]:
    """A command's status and output."""
    number = await client.json("POST", "/run", body=list(fields))
    while (state := await client.json("GET", f"/run/{number}"))["status"] is None:
        await asyncio.sleep(_POLL_SECONDS)
    return state["status"], state["output"].rstrip()


async def run_as_root(client: RestClient, *argv: str) -> tuple[int, str]:
    return await run(client, [*(("arg", word) for word in argv), ("env", _ROOT_PATH)])


class LinuxLifecycle(GuestLifecycle):
    """Sets the date, and runs the user's vm_prologue and vm_epilogue."""

    host_rights = False
    has_file_proxy = False
    """A process on this node holds the guest's open files and locks."""

    def __init__(self, request: GuestRequest) -> None:
        self.request = request
        vm = request.settings.vm
        self.hooks = {"vm_prologue": vm.vm_prologue, "vm_epilogue": vm.vm_epilogue}
        for key, path in self.hooks.items():
            if path and not (os.path.isfile(path) and os.access(path, os.R_OK | os.X_OK)):
                raise UsageError(f"{key}={path} is not an executable file", "check it; chmod +x")

    def hook_path(self, key: str, path: str) -> str:
        """Where the guest finds the user's script."""
        return path

    async def _run_hook(self, client: RestClient, key: str) -> None:
        if not (path := self.hooks[key]) or not self.request.place.first:
            return
        rank = self.request.ranks[0]
        fields = process_fields(rank, [self.hook_path(key, path)], mpi.without_launcher(rank.env))
        status, output = await run(
            client, [*fields, *_user_fields(rank, host_rights=self.host_rights)]
        )
        for line in output.splitlines():
            self.request.notify(f"{key}: {line}")
        if status:
            raise OsvhpcError(f"{key} {path} ended with status {status}")

    async def set_up(self, client: RestClient, machine: Machine) -> None:
        await set_date(client)

    async def hold(self, client: RestClient) -> bool:
        return bool(await client.json("POST", "/hold"))

    async def resumed(self, client: RestClient) -> None:
        await super().resumed(client)
        await client.json("POST", "/release")

    async def begin(self, client: RestClient) -> None:
        try:
            await self._run_hook(client, "vm_prologue")
        except OsvhpcError:
            await self.wind_up(client)
            raise

    async def finish(self, client: RestClient) -> None:
        try:
            await self._run_hook(client, "vm_epilogue")
        finally:
            await self.wind_up(client)

    async def wind_up(self, client: RestClient) -> None:
        """What follows the user's epilogue, or a script of theirs that failed."""
        await self.rescue(client)

    async def rescue(self, client: RestClient) -> None:
        await client.json("DELETE", "/unlinked")
