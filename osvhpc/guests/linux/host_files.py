"""How a Linux guest reaches the host's files: by what its QEMU and its kernel both have."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from osvhpc.core.config.options import Settings
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.tasks import in_thread
from osvhpc.guests import file_proxy, proxy_program
from osvhpc.guests.freezer import Freezer
from osvhpc.guests.plan import GuestRequest
from osvhpc.packages.kernels import linux_kernels
from osvhpc.packages.kernels.linux_kernels import LinuxKernel
from osvhpc.vm import capabilities
from osvhpc.vm.ports import Ports

if TYPE_CHECKING:
    from osvhpc.vm.machine import Machine

DRIVERS = {"9p": linux_kernels.BY_9P, "fuse": linux_kernels.BY_FUSE}
_DEVICES = {"9p": "virtio-9p-pci", "virtiofs": "vhost-user-fs-pci"}
_WITHOUT_9P = ("redhat", "centos")


def _qemu_has(qemu: str, way: str) -> bool:
    return way not in _DEVICES or _DEVICES[way] in capabilities.of(qemu).devices


def _unlistable(paths: Iterable[str]) -> str | None:
    """A folder on the way to PATHS that can be entered and not listed, as /home often is.
    QEMU's 9p server cannot get past one."""
    parents = {folder for path in set(paths) for folder in Path(path).resolve().parents}
    closed = (p for p in sorted(parents) if os.access(p, os.X_OK) and not os.access(p, os.R_OK))
    return next(map(str, closed), None)


def _ways(request: GuestRequest) -> tuple[list[str], str]:
    """The kinds of sharing that can work here, best first, and why there are no others."""
    vm, qemu, ranks = request.settings.vm, request.machine.qemu, request.ranks
    needed = [*vm.share, *(path for rank in ranks for path in (rank.cwd, rank.program) if path)]
    if request.view.root:
        against_9p = "only FUSE can serve a root or a sandbox"
    elif not _qemu_has(qemu, "9p"):
        against_9p = f"{qemu} has no 9p"
    elif folder := _unlistable(needed):
        against_9p = f"9p cannot pass through {folder}, which you may not list"
    else:
        against_9p = ""
    if vm.share_by == "9p" and against_9p:
        raise UsageError(against_9p, "leave out share_by, or give share_by=fuse")
    if vm.share_by:
        return [vm.share_by], f"share_by={vm.share_by} was given"
    if against_9p:
        return ["fuse"], against_9p
    return ["fuse", "9p"], ""  # only FUSE has the host's locks and FIFOs, and can be saved


def for_builtin(request: GuestRequest) -> tuple[LinuxKernel, str]:
    """The kernel to boot, and how it will reach the host's files: by "fuse" or by "9p"."""
    settings = request.settings
    wanted = settings.vm.share_by
    if wanted and wanted not in DRIVERS:
        raise UsageError(
            f"share_by={wanted} is for cloud images", "give img= too, or share_by=9p or fuse"
        )
    ways, why = _ways(request)
    first = linux_kernels.choose(settings.linux_kernel)
    usable = (
        each for each in linux_kernels.candidates(settings.linux_kernel) if not each.problem()
    )
    fallback = None
    for kernel in usable:
        way = next((way for way in ways if kernel.has(DRIVERS[way])), None)
        if way and (wanted or way != "9p"):
            return kernel, way
        fallback = fallback or (kernel if way else None)
    if not fallback:
        lacking = f"{first.image} has no {ways[0]} driver"
        raise OsvhpcError(f"{lacking}, and {why}", linux_kernels.GET_ONE)
    request.notify(
        f"Linux {fallback.version} has no FUSE driver, so locks hold only within a guest, FIFOs "
        "fail, and mapped files are written back in whole pages; `osvhpc linux pull` or "
        "`osvhpc linux import` stores one that has it, and share_by=9p accepts these limits"
    )
    return fallback, "9p"


def for_image(settings: Settings, qemu: str) -> str:
    """One of "9p", "virtiofs" and "none"."""
    vm = settings.vm
    if vm.share_by == "fuse":
        raise UsageError(
            "share_by=fuse is for the built-in guest", "give share_by=virtiofs, or leave out img="
        )
    usual = ["virtiofs"] if vm.distro in _WITHOUT_9P else ["9p", "virtiofs"]
    ways = [vm.share_by] if vm.share_by else usual
    for way in ways:
        if _qemu_has(qemu, way):
            return way
    others = [way for way in (*_DEVICES, "none") if _qemu_has(qemu, way)]
    raise UsageError(
        f"{qemu} has no {' or '.join(ways)} to share folders with the image",
        f"give share_by={' or '.join(others)}, or name another QEMU in the `qemu` setting",
    )


async def start_proxy(machine: Machine, options: Sequence[str]) -> int:
    """Starts the guest's file proxy, and gives the port that it serves."""
    port, connection = await Ports(machine.process.ends).open(machine)
    program = await in_thread(proxy_program.build)
    with connection:
        proxy = file_proxy.FileProxy(port, Freezer({}))
        shared = machine.process.proxy_memory.bounce_buffer
        file_proxy.start(program, machine.folder, proxy, connection, options, bounce_buffer=shared)
    return port
