"""Every setting, with its default and the reader of its value. scope.py says where each acts."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from typing import NamedTuple

from osvhpc.core.config import values

SMALLEST_RAM = 32 * values.MIB
USUAL_SHMEM = 256 * values.MIB
"""The least that the planner chooses for unclot_shmem."""
LINUX_DISTROS = ("debian", "ubuntu", "redhat", "centos")


class VmOptions(NamedTuple):
    """The keys of `--vm`. None leaves the choice to the planner."""

    ram: int | None = None
    vcpus: int | None = None
    img: str | None = None
    """A path, or the name of an image in the site's pool."""
    root: str | None = None
    """A path, a name in the site's pool, or a package. None gives the host's software."""
    distro: str | None = None
    share: tuple[str, ...] = ()
    share_by: str | None = None
    sandbox: bool = False
    metadata: str | None = None
    disk: str | None = None
    vm_prologue: str | None = None
    vm_epilogue: str | None = None
    vms_per_node: int | str = 1
    """Or "numa", for one on each NUMA node."""
    vcpu_pinning: str = "auto"
    """Or "on", "off", or the path of a mapping file."""
    fs_type: str | None = None
    huge_pages: bool = False
    iocm: bool = False
    iocm_min_cores: int = 1
    iocm_max_cores: int = 1
    vrdma: bool = False
    unclot: bool | None = None
    unclot_shmem: int | None = None
    fabric: str | None = None
    orted: str = "host"
    spare_nodes: int = 0
    checkpoint: float | None = None
    restore: str | None = None
    arch: str = "x86_64"
    hypervisor: str = "kvm"
    """Either of vTorque's names means QEMU; `accel` chooses between KVM and emulation."""
    keep_alive: bool = False
    requeue: bool = False
    """Whether a submitted job holds its guests after the script has ended."""


class ChunkOptions(NamedTuple):
    """One part of `--vm a+b`."""

    nodes: int
    vm: VmOptions


class NfsMount(NamedTuple):
    source: str
    target: str
    options: str = ""


class CloudOptions(NamedTuple):
    """What the site gives, and allows, in cloud images."""

    image_pool: str | None = None
    metadata_keys: tuple[str, ...] = ("bootcmd", "runcmd", "write_files", "timezone", "locale")
    nfs: tuple[NfsMount, ...] = ()
    dns: tuple[str, ...] = ()
    ntp: tuple[str, ...] = ()
    guest_prologue: str | None = None
    guest_epilogue: str | None = None


class SiteOptions(NamedTuple):
    """What the site keeps from jobs, and offers them."""

    host_cores: int = 0
    host_ram: int = 256 * values.MIB
    hook_folder: str = "/run/osvhpc"
    vrdma_devices: tuple[str, ...] = ()
    """For a node's guests in turn: a vhost-user socket's path, or a PCI address."""
    user_images: bool = True
    excluded_hosts: tuple[str, ...] = ()
    features_off: tuple[str, ...] = ()
    bridge: str | None = None
    """The bridge or interface that carries the VXLAN of each job."""
    vxlan_group: str = "239.192.86.1"
    vxlan_port: int = 8786
    ramdisk_size: int | None = None
    boot_in_prologue: bool = False
    hook_timeout: float = 30


class Limit(NamedTuple):
    """What the site allows for one key of `--vm`: a range, or else a list."""

    key: str
    text: str
    least: float | None = None
    most: float | None = None
    allowed: tuple[object, ...] = ()


class Settings(NamedTuple):
    guest: str = "auto"
    accel: str = "auto"
    network: str = "auto"
    kernel: str | None = None
    linux_kernel: str | None = None
    qemu: str = "qemu-system-x86_64"
    mpirun: str | None = None
    boot_timeout: float = 60
    image_timeout: float = 300
    cache_size: int = 4096 * values.MIB
    repositories: tuple[str, ...] = ()
    sample_interval: float = 10
    batch: str = "auto"
    vm: VmOptions = VmOptions()
    chunks: tuple[ChunkOptions, ...] = ()
    """If a job's nodes have guests of several shapes. VM is then this node's, or the first's."""
    site: SiteOptions = SiteOptions()
    cloud: CloudOptions = CloudOptions()
    limits: tuple[Limit, ...] = ()
    notices: tuple[str, ...] = ()
    """What was asked for and the site has turned off, for a front end to tell."""
    asked: tuple[str, ...] = ()
    """The keys that flags or the environment gave. Any other is a default."""
    users_defaults: tuple[str, ...] = ()
    """The keys that the user's own file gave."""


SPELLINGS = {
    "iocm_min": "iocm_min_cores",
    "io_min_cores": "iocm_min_cores",
    "iocm_max": "iocm_max_cores",
    "io_max_cores": "iocm_max_cores",
    "keep_vm_alive": "keep_alive",
}
FEATURES = (
    *("checkpoint", "disk", "fs_type", "iocm", "keep_alive", "metadata", "unclot"),
    *("vcpu_pinning", "vm_epilogue", "vm_prologue", "vrdma"),
)
"""The keys that a site can turn off."""


Reader = Callable[[str, str], object]
"""Takes the text, and the folder that a relative path starts from. A list has an item a line."""


def _single(read: Callable[[str], object]) -> Reader:
    def reader(text: str, _: str) -> object:
        if "\n" in text:
            raise ValueError("a single value")
        return read(text)

    return reader


def _ram(text: str) -> int:
    if values.size(text) < SMALLEST_RAM:
        raise ValueError(f"at least {SMALLEST_RAM // values.MIB}M")
    return values.size(text)


def _path(text: str, base: str) -> str:
    return os.path.abspath(os.path.join(base, os.path.expanduser(values.words(text))))


def _paths(text: str, base: str) -> tuple[str, ...]:
    return tuple(_path(part, base) for part in re.split("[:\n]", text) if part)


def _name_or_path(text: str, base: str) -> str:
    return _path(text, base) if "/" in text else values.words(text)


def _guests(text: str) -> int | str:
    try:
        return "numa" if text.lower() == "numa" else values.count(text)
    except ValueError:
        raise ValueError("a whole number above 0, or numa") from None


def _pinning(text: str, base: str) -> str:
    if text.lower() == "auto":
        return "auto"
    if text.lower() in values.BOOLEANS or text.isdecimal():
        return "on" if values.boolean(text) else "off"
    return _path(text, base)


def _image(text: str, base: str) -> str:
    return _path(text, base) if os.path.isfile(_path(text, base)) else _name_or_path(text, base)


def _root(text: str, base: str) -> str | None:
    if text.startswith("docker://"):
        return values.words(text)
    path = _path(text, base)
    return None if path == "/" else path if os.path.exists(path) else _name_or_path(text, base)


def _names(text: str, _: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\s,]+", text))


def _addresses(text: str, base: str) -> tuple[str, ...]:
    import ipaddress

    try:
        return tuple(str(ipaddress.ip_address(name)) for name in _names(text, base))
    except ValueError:
        raise ValueError("IP addresses") from None


def _nfs(text: str, _: str) -> tuple[NfsMount, ...]:
    mounts = [line.split() for line in text.splitlines()]
    for words in mounts:
        if len(words) not in (2, 3) or ":/" not in words[0][1:] or not words[1].startswith("/"):
            raise ValueError("a list of SERVER:/EXPORT /FOLDER [OPTIONS]")
    return tuple(NfsMount(*words) for words in mounts)


def _features(text: str, base: str) -> tuple[str, ...]:
    return tuple(map(values.one_of(*FEATURES), _names(text, base)))


def _interface(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,14}", text, re.ASCII):
        raise ValueError("the name of a network interface")
    return text


def _multicast(text: str) -> str:
    import ipaddress

    with contextlib.suppress(ValueError):
        if ipaddress.IPv4Address(text).is_multicast:
            return text
    raise ValueError("an IPv4 multicast address")


def _port(text: str) -> int:
    if values.count(text) > 65535:
        raise ValueError("a port up to 65535")
    return int(text)


SECTIONS: dict[str, dict[str, Reader]] = {
    "": {
        "guest": _single(values.one_of("auto", "osv", "linux")),
        "accel": _single(values.one_of("auto", "kvm", "tcg")),
        "network": _single(values.one_of("auto", "outbound", "none")),
        "kernel": _single(values.words),
        "linux_kernel": _path,
        "qemu": _name_or_path,
        "mpirun": _name_or_path,
        "boot_timeout": _single(values.seconds),
        "image_timeout": _single(values.seconds),
        "cache_size": _single(values.size),
        "repositories": lambda text, _: tuple(text.split()),
        "sample_interval": _single(values.seconds),
        "batch": _single(values.one_of("auto", "torque", "openpbs", "slurm")),
    },
    "vm": {
        "ram": _single(_ram),
        "vcpus": _single(values.count),
        "img": _image,
        "root": _root,
        "sandbox": _single(values.boolean),
        "distro": _single(values.one_of(*LINUX_DISTROS, "osv")),
        "share": _paths,
        "share_by": _single(values.one_of("9p", "virtiofs", "fuse", "none")),
        "metadata": _path,
        "disk": _path,
        "vm_prologue": _path,
        "vm_epilogue": _path,
        "vms_per_node": _single(_guests),
        "vcpu_pinning": _pinning,
        "fs_type": _single(values.one_of("sharedfs", "ramdisk")),
        "huge_pages": _single(values.boolean),
        "iocm": _single(values.boolean),
        "iocm_min_cores": _single(values.count),
        "iocm_max_cores": _single(values.count),
        "vrdma": _single(values.boolean),
        "unclot": _single(values.boolean),
        "unclot_shmem": _single(_ram),
        "fabric": _single(values.one_of("switch", "tap", "host")),
        "orted": _single(values.one_of("host", "guest")),
        "spare_nodes": _single(values.count_or_zero),
        "checkpoint": _single(values.seconds),
        "restore": _single(values.words),
        "arch": _single(values.one_of("x86_64")),
        "hypervisor": _single(values.one_of("kvm", "skvm")),
        "keep_alive": _single(values.boolean),
        "requeue": _single(values.boolean),
    },
    "site": {
        "host_cores": _single(values.count_or_zero),
        "host_ram": _single(values.size),
        "hook_folder": _path,
        "vrdma_devices": lambda text, _: tuple(text.splitlines()),
        "user_images": _single(values.boolean),
        "excluded_hosts": _names,
        "features_off": _features,
        "bridge": _single(_interface),
        "vxlan_group": _single(_multicast),
        "vxlan_port": _single(_port),
        "ramdisk_size": _single(_ram),
        "boot_in_prologue": _single(values.boolean),
        "hook_timeout": _single(values.seconds),
    },
    "cloud": {
        "image_pool": _path,
        "metadata_keys": _names,
        "nfs": _nfs,
        "dns": _addresses,
        "ntp": _names,
        "guest_prologue": _path,
        "guest_epilogue": _path,
    },
}
