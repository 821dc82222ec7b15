"""A guest's hardware, as records that can be compared, stored and sent to another node."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

MOST_PORTS = 510


@dataclass(frozen=True)
class Disk:
    path: Path
    format: str = "raw"
    writes: str = "refused"
    """Or "kept", or "dropped": those go to an overlay that has no name and ends with QEMU."""
    serial: str = ""
    backing: tuple[str, str] | None = None
    """For a qcow2 overlay: the path and format of the disk under it."""


@dataclass(frozen=True)
class Share:
    tag: str
    folder: str
    by: str = "9p"


@dataclass(frozen=True)
class UserNetwork:
    """QEMU's user-mode network, which is private to each guest."""

    outbound: bool
    """The guest can connect to whatever its user can."""
    ssh: bool = False
    """A free port on the host's loopback leads to the guest's port 22."""
    gated: bool = False
    """No packet passes until Machine.open_gate."""


@dataclass(frozen=True)
class Lan:
    """The adapter for the job's network."""

    mac: str
    kind: str = "switch"
    """Or "tap" or "vhost-user", with NAME as the device or the socket."""
    name: str = ""
    mtu: int = 1500


@dataclass(frozen=True)
class DirectBoot:
    kernel: Path
    command_line: str
    initramfs: Path | None = None


@dataclass(frozen=True)
class MachineSpec:
    qemu: str
    accel: str
    vcpus: int
    ram: int
    ports: int
    """Serial ports to the host, numbered from 1."""
    boot: DirectBoot | None = None
    """Without it, the firmware boots the first disk."""
    disks: tuple[Disk, ...] = ()
    shares: tuple[Share, ...] = ()
    network: UserNetwork | None = None
    lan: Lan | None = None
    smbios_serial: str = ""
    ports_at_boot: int = MOST_PORTS
    """Later ports are plugged in when they are first used."""
    late_disks: tuple[str, ...] = ()
    """Read-only drives after DISKS. Each is a raw file, or empty until Machine.insert."""
    shared_memory: tuple[str, int] | None = None
    """A file that a node's guests all map, and its size."""
    window: int = 0
    """The size of the memory that the guest shares with its proxies."""
    passed_through: str = ""
    """The PCI address of a device of the host's."""
    io_threads: int = 0
    numa_node: int | None = None
    most_address_bits: int = 0
    """Of physical addresses under KVM, for a kernel that cannot take all of the host's."""
    hidden_features: tuple[str, ...] = ()
    """CPU features, by QEMU's names, that CPUID is not to offer."""


def to_json(spec: MachineSpec) -> dict[str, Any]:
    def plain(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: str(value) if isinstance(value, Path) else value for name, value in pairs}

    return asdict(spec, dict_factory=plain)


def _disk(data: dict[str, Any]) -> Disk:
    backing = data.get("backing")
    parts: dict[str, Any] = {"path": Path(data["path"]), "backing": backing and tuple(backing)}
    return Disk(**data | parts)


def from_json(data: dict[str, Any]) -> MachineSpec:
    boot, shared = data["boot"], data["shared_memory"]
    parts: dict[str, Any] = {
        "boot": boot
        and DirectBoot(
            Path(boot["kernel"]),
            boot["command_line"],
            boot["initramfs"] and Path(boot["initramfs"]),
        ),
        "disks": tuple(map(_disk, data["disks"])),
        "shares": tuple(Share(**share) for share in data["shares"]),
        "network": data["network"] and UserNetwork(**data["network"]),
        "lan": data["lan"] and Lan(**data["lan"]),
        "hidden_features": tuple(data.get("hidden_features", ())),
        "late_disks": tuple(data["late_disks"]),
        "shared_memory": shared and tuple(shared),
    }
    return MachineSpec(**data | parts)
