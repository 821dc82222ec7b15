"""The built-in Linux guest: a distribution's kernel, our runtime as init, and the host's root."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from osvhpc.composer.boot import linux_boot
from osvhpc.core.config.values import MIB
from osvhpc.core.errors import UsageError
from osvhpc.core.files import is_within
from osvhpc.guests import view
from osvhpc.guests.linux import host_files, linux_guest, node_shm
from osvhpc.guests.plan import Field, GuestPlan, GuestRequest
from osvhpc.net import addresses
from osvhpc.packages.kernels import linux_kernels
from osvhpc.runtime.abi import wire
from osvhpc.vm import capabilities, qemu
from osvhpc.vm.spec import MOST_PORTS, DirectBoot, Share, UserNetwork

if TYPE_CHECKING:
    from osvhpc.vm.machine import Machine
    from plm_osvrest.client import RestClient

SMALLEST_RAM = 128 * MIB
_ROOT, _SOFTWARE = "/host", "/software"  # where the runtime's init/root.c mounts the host's root
_TAGS = ("host", "software")  # of the 9p shares for those mounts
_CACHED = ("/usr", "/opt", "/etc", "/bin", "/sbin", "/lib", "/lib64")
_GUESTS_OWN = ("/dev", "/proc", "/sys")


def _command_line(accel: str) -> Iterator[str]:
    yield from ("console=ttyS0", "quiet", "panic=-1", "reboot=t", *linux_boot.QUICK_BOOT)
    yield from ("init_on_alloc=0", "selinux=0", "pci=noacpi,lastbus=0")
    # Memory that the host shares is for the runtime alone, and no device needs low copies of it.
    yield from ("acpi_no_memhotplug", "swiotlb=noforce")
    if accel != "kvm":  # KVM tells the kernel its CPU's speed; else it would measure it, slowly
        yield "lpj=4000000"
    # Last, because it keeps words that this kernel does not know from becoming init's arguments.
    yield f"rdinit={linux_guest.LOADER} -- --library-path {linux_guest.RUNTIME_FOLDER}"
    yield linux_guest.RUNTIME


def _hostname(request: GuestRequest) -> str:
    return request.place.hostname or socket.gethostname()


def _etc_files(hostname: str, *, network: bool) -> Iterator[tuple[str, str]]:
    """Lines to put at the top of the guest's files in /etc, since it cannot reach LDAP or NIS."""
    yield "/etc/hosts", f"127.0.0.1 localhost\n127.0.0.1 {hostname}"
    yield from view.own_entries()
    if network:
        yield "/etc/resolv.conf", f"nameserver {qemu.RESOLVER}"


def _binds(request: GuestRequest, *, network: bool) -> Iterator[tuple[str, str]]:
    seen, files = request.view, request.view.mounted
    cached = [p for p in seen.software or _CACHED if files.isdir(p) and files.realpath(p) == p]
    working = [files.realpath(path) for path in seen.folders if files.host_path(path)]
    working = [p for p in working if files.isdir(p) and is_within(p, cached) and p not in cached]
    # A working folder among the software still uses the mount that does not cache.
    yield from ((_ROOT + folder, _SOFTWARE + folder) for folder in working)
    yield from ((_SOFTWARE + folder, _ROOT + folder) for folder in cached)
    yield from ((folder, _ROOT + folder) for folder in _GUESTS_OWN)
    if seen.writable is not None:  # a sandbox has these files already
        return
    for path, lines in _etc_files(_hostname(request), network=network):
        real, copy = files.realpath(path), request.folder.resolve() / Path(path).name
        with contextlib.suppress(FileNotFoundError), files.open(real) as file:
            theirs = file.read()
            if not set(os.fsencode(lines).splitlines()) <= set(theirs.splitlines()):
                copy.write_bytes(os.fsencode(f"{lines}\n") + theirs)
                yield f"{_SOFTWARE}{copy}", f"{_ROOT}{real}"


def _core_pattern() -> str:
    """The host's name for a core file. A guest cannot hand one to a service of the host's."""
    with contextlib.suppress(OSError):
        settings = Path("/proc/sys/kernel")
        pattern = (settings / "core_pattern").read_text().rstrip("\n")
        adds_pid = int((settings / "core_uses_pid").read_text()) and "%p" not in pattern
        if not pattern.startswith(("|", "@")):
            return f"{pattern}.%p" if adds_pid else pattern
    return "core.%p"


def _has_shm_files() -> bool:
    for path in Path("/dev/shm").glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.lstat().st_uid == os.getuid():
                return True
    return False


class _BuiltinLifecycle(linux_guest.LinuxLifecycle):
    def __init__(self, request: GuestRequest, sharing: str) -> None:
        super().__init__(request)
        # Only 9p makes the guest's kernel check access too, which host_rights turns off.
        self.host_rights = sharing == "9p"
        self.has_file_proxy = sharing == "fuse"

    async def set_up(self, client: RestClient, machine: Machine) -> None:
        await super().set_up(client, machine)
        network = linux_guest.has_network(self.request)
        pairs = _binds(self.request, network=network)
        fields: list[Field] = [("bind", path) for pair in pairs for path in pair]
        if self.has_file_proxy:
            fields.append(
                (
                    "file_port",
                    await host_files.start_proxy(machine, self.request.view.proxy_options),
                )
            )
            fields.append(("window_at", (await machine.shared_addresses())[qemu.BOUNCE_BUFFER]))
            if machine.spec.shared_memory:
                fields.append(("has_node_shm", 1))
        else:
            fields.append(("folder", str(self.request.folder.resolve())))
        if self.request.settings.network != "none" and self.request.view.writable is None:
            fields.append(("host_sockets", 1))
        # The runtime then sees every unlink, which costs time, so it is asked only if need be.
        if self.request.place.persistent or _has_shm_files():
            fields.append(("host_shm_in_use", 1))
        if network:
            own = ipaddress.IPv4Interface((qemu.ADDRESS, qemu.PREFIX))
            numbers = (own.ip, own.netmask, ipaddress.IPv4Address(qemu.GATEWAY))
            fields.append(("network", " ".join(str(int(number)) for number in numbers)))
        if number := self.request.place.number:
            fields.append(("network", f"{addresses.BASE + number} {addresses.MASK_BITS} 0"))
        fields.append(("core_pattern", _core_pattern()))
        await client.json("POST", "/os/hostname", [("name", _hostname(self.request))])
        await client.json("POST", "/setup", body=fields)

    async def pausing(self, client: RestClient) -> None:
        await client.json("DELETE", "/window")

    async def resumed(self, client: RestClient) -> None:
        await super().resumed(client)
        await client.json("PUT", "/window")


def prepare(request: GuestRequest) -> GuestPlan:
    if request.machine.ram < SMALLEST_RAM:
        raise UsageError(
            "a Linux guest needs more memory", f"give ram={SMALLEST_RAM // MIB}M or more"
        )
    kernel, sharing = host_files.for_builtin(request)
    lifecycle = _BuiltinLifecycle(request, sharing)
    network = linux_guest.has_network(request)
    adapters = [linux_kernels.NETWORK] if network or request.machine.lan else []
    drivers = (*linux_kernels.VIRTIO, *host_files.DRIVERS[sharing], *adapters)
    block = node_shm.block(request, by_fuse=lifecycle.has_file_proxy)
    files = linux_guest.runtime_files() | (node_shm.library() if block else {})
    machine = linux_guest.machine(request)._replace(
        shared_memory=block,
        boot=DirectBoot(
            linux_boot.kernel_file(kernel, pvh=capabilities.of(request.machine.qemu).pvh),
            " ".join(_command_line(request.machine.accel)),
            linux_boot.initramfs(kernel, drivers, files),
        ),
        shares=tuple(Share(tag, "/") for tag in _TAGS if sharing == "9p"),
        ports=min(request.machine.ports + lifecycle.has_file_proxy, MOST_PORTS),
        bounce_buffer=wire.BOUNCE_BUFFER_SIZE if lifecycle.has_file_proxy else 0,
        network=UserNetwork(outbound=True) if network else None,
    )
    ranks = linux_guest.ranks(request, host_rights=lifecycle.host_rights, shares_memory=bool(block))
    return GuestPlan(
        f"Linux {kernel.version}",
        machine,
        ranks,
        lifecycle,
        serves_all=True,
        proxy_options=request.view.proxy_options,
        view_at_boot=request.view,
        boots_harmlessly=not request.settings.vm.vm_prologue,
    )
