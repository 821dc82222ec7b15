"""An OSv guest that boots a composed image: its machine, and what it does before any program."""

from __future__ import annotations

import hashlib
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from osvhpc.composer.image import boot_script, image_reader, record, runtime_overlay
from osvhpc.composer.image.boot_script import Step
from osvhpc.composer.image.image_reader import ImageFile
from osvhpc.core import cache
from osvhpc.core.config import settings
from osvhpc.core.config.options import NfsMount, Settings
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.files import Identity
from osvhpc.guests import boot_disks
from osvhpc.guests.osv import nocloud, osv_guest
from osvhpc.guests.plan import GuestPlan, GuestRequest
from osvhpc.packages.kernels.osv_kernels import Kernel
from osvhpc.packages.mpm.cmdline import Command
from osvhpc.vm import qemu
from osvhpc.vm.spec import Disk, UserNetwork

if TYPE_CHECKING:
    from plm_osvrest.client import RestClient

_KERNELS_KEPT = 64 << 20
_USER_NETWORK = (
    f"--ip=eth0,{qemu.ADDRESS},255.255.255.0 --defaultgw={qemu.GATEWAY} "
    f"--nameserver={qemu.RESOLVER}"
)


def named(chosen: Settings) -> Path | None:
    """The file that img= names, if it is an image of ours."""
    try:
        path = boot_disks.find(chosen.vm.img, chosen.cloud.image_pool) if chosen.vm.img else None
    except OsvhpcError:
        return None
    return path if path and image_reader.is_image(path) else None


class _ExtractedKernel(Kernel, frozen=True):
    """A kernel that is one file in the cache, and not a folder in the store."""

    @property
    def elf(self) -> Path:
        return self.folder


def _kernel(image: ImageFile) -> Kernel:
    """The image's own kernel. QEMU boots it sooner than a BIOS does, and with our options."""
    version = image.record.kernel.version
    wanted = image.record.kernel.sha256

    def extract(path: Path) -> None:
        if hashlib.sha256(content := image.read(record.KERNEL) or b"").hexdigest() != wanted:
            raise ValueError("its kernel is not the one on its record")
        path.write_bytes(content)

    path = cache.cached("kernels", wanted, extract, _KERNELS_KEPT)
    return _ExtractedKernel(version, version, wanted, path)


def _site_mount(mount: NfsMount) -> Iterator[Step]:
    """The host resolves the server's name: it may be in /etc/hosts, which the guest lacks."""
    server, _, export = mount.source.partition(":")
    try:
        address = socket.gethostbyname(server)
    except (OSError, UnicodeError):
        raise OsvhpcError(
            f"the NFS server {server} is unreachable: its name is unknown",
            "check the site's cloud.nfs setting",
        ) from None
    yield from (("word", f"{address}:{export}"), ("word", mount.options), ("mount", mount.target))


def boot_commands(image: ImageFile, line: str, env: Mapping[str, str]) -> list[Command]:
    listed = boot_script.init_commands(image.tree, env, image.read)
    return listed + boot_script.commands(line, env, image.read)


def mounting(listed: Sequence[Command]) -> list[Command]:
    return [command for command in listed if boot_script.mount_words(command) is not None]


def opening(made: record.Record, chosen: Settings) -> list[Step]:
    """The user, the site's exports, the environment and cloud-init."""
    mounts = chosen.cloud.nfs if "nfs" in made.features else ()
    first, *rest = boot_script.opening(made)
    user = ("user", f"{os.getuid()} {os.getgid()}")
    return [first, user, *(step for mount in mounts for step in _site_mount(mount)), *rest]


class SetUp(osv_guest.OsvLifecycle):
    def __init__(self, steps: tuple[Step, ...]) -> None:
        self.steps = steps

    async def begin(self, client: RestClient) -> None:
        if problem := (await client.json("POST", "/image/setup", body=self.steps))["problem"]:
            raise OsvhpcError(problem)


def _network(made: record.Record, chosen: Settings) -> UserNetwork:
    """An image with NFS or cloud-init metadata needs the network, even with OSVHPC_OFFLINE."""
    wanted = "nfs" in made.features or chosen.vm.metadata or not settings.offline()
    return UserNetwork(chosen.network == "outbound" or (chosen.network == "auto" and bool(wanted)))


def plan(request: GuestRequest, image: ImageFile, *, networked: bool) -> GuestPlan:
    """With no ranks yet. Only a NETWORKED guest gets an adapter that leads out of the job."""
    made, vm = image.record, request.settings.vm
    kernel = _kernel(image)
    present = runtime_overlay.with_runtime(image, osv_guest.build_runtime(kernel))
    disks = [Disk(present, "qcow2", backing=(str(image.path.absolute()), image.format))]
    if vm.metadata:
        if "cloud-init" not in made.features:
            raise UsageError(
                f"{image.path} cannot read metadata", "add cloud-init to `require`, and compose it"
            )
        disks.append(Disk(nocloud.disk(request.settings, request.place.name, request.folder)))
    network = _network(made, request.settings) if networked else None
    request = replace(request, machine=request.machine._replace(network=network))
    options = f"--noinit {_USER_NETWORK if network else ''}"
    machine = osv_guest.bare_machine(request, kernel, options)
    assert machine.boot
    # An image's programs read OSv's /dev/random, not the host's.
    line = machine.boot.command_line.replace(" --norandom", "")
    boot = machine.boot._replace(command_line=line)
    # A job reuses a guest whose title matches, so the title must tell images apart.
    mark = hashlib.sha256(repr((Identity.of(image.path)[:2], made)).encode()).hexdigest()[:8]
    title = f"OSv {made.kernel.version} (image {mark})"
    return GuestPlan(
        title, machine._replace(boot=boot, disks=tuple(disks)), (), osv_guest.OsvLifecycle()
    )
