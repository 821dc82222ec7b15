"""How a Linux guest reaches the host's files: by what its QEMU and its kernel both have."""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from osvhpc.core.descriptors import exit_descriptor
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.options import Settings
from osvhpc.core.processes import die_with_parent
from osvhpc.packages import linux_kernels
from osvhpc.packages.linux_kernels import LinuxKernel
from osvhpc.vm import capabilities
from osvhpc.vm.ports import Ports

if TYPE_CHECKING:
    from osvhpc.vm.machine import Machine

DRIVERS = {"9p": linux_kernels.BY_9P, "fuse": linux_kernels.BY_FUSE}
"""What the built-in guest can use, best first, with the drivers that its kernel then needs."""
_DEVICES = {"9p": "virtio-9p-pci", "virtiofs": "vhost-user-fs-pci"}
_WITHOUT_9P = ("redhat", "centos")
_START_PROXY = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from osvhpc.job import file_proxy; file_proxy.main(int(sys.argv[2]))"
)


def _qemu_has(qemu: str, way: str) -> bool:
    return way not in _DEVICES or _DEVICES[way] in capabilities.of(qemu).devices


def for_builtin(settings: Settings, qemu: str) -> tuple[LinuxKernel, str]:
    """The kernel to boot, and a key of DRIVERS."""
    wanted = settings.vm.share_by
    if wanted and wanted not in DRIVERS:
        raise UsageError(
            f"share_by={wanted} is for cloud images", "give img= too, or share_by=9p or fuse"
        )
    ways = [way for way in ([wanted] if wanted else DRIVERS) if _qemu_has(qemu, way)]
    if not ways:
        raise UsageError(f"{qemu} has no {wanted}", "leave out share_by, or give share_by=fuse")
    first = linux_kernels.choose(settings.linux_kernel)
    for kernel in linux_kernels.candidates(settings.linux_kernel):
        for way in ways:
            if kernel.has(DRIVERS[way]) and not kernel.problem():
                return kernel, way
    why = f"share_by={wanted} needs" if wanted else f"is needed since {qemu} has no 9p"
    raise OsvhpcError(f"{first.image} has no {ways[0]} driver, which {why}", linux_kernels.GET_ONE)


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


async def start_proxy(machine: Machine) -> int:
    """Starts the guest's file proxy, and gives the port that it serves."""
    port, connection = await Ports(machine.process.ends).open(machine)
    packages = Path(__file__).parents[2]
    with connection:
        proxy = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START_PROXY, packages, str(connection.fileno())],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[connection.fileno()],
            start_new_session=True,  # a terminal's signals are for the ranks
            preexec_fn=die_with_parent(),
        )
    loop, ended = asyncio.get_running_loop(), exit_descriptor(proxy.pid)

    def reap() -> None:
        loop.remove_reader(ended)
        os.close(ended)
        proxy.wait()

    loop.add_reader(ended, reap)
    return port
