"""A guest's hardware, as records that can be compared, stored and sent to another node.

They are named tuples because a pre-boot starts QEMU before the agent's other imports, and
importing dataclasses or msgspec would delay every such boot by 10 ms or more.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

MOST_PORTS = 510
UNPLACED: dict[str, Any] = {"numa_node": None, "keeps_cores": False}
"""What changes for a guest that is loaded on cores which it may have to share."""
_STORED_BOUNCE_BUFFER = "window"  # that field's key in saves


class Disk(NamedTuple):
    path: Path
    format: str = "raw"
    writes: str = "refused"
    """Or "kept", or "dropped": those go to an overlay that has no name and ends with QEMU."""
    serial: str = ""
    backing: tuple[str, str] | None = None
    """For a qcow2 overlay: the path and format of the disk under it."""


class Share(NamedTuple):
    tag: str
    folder: str
    by: str = "9p"


class UserNetwork(NamedTuple):
    """QEMU's user-mode network, which is private to each guest."""

    outbound: bool
    """The guest can connect to whatever its user can."""
    ssh: bool = False
    """A free port on the host's loopback leads to the guest's port 22."""
    gated: bool = False
    """No packet passes until Machine.open_gate."""


class Lan(NamedTuple):
    """The adapter for the job's network."""

    mac: str
    kind: str = "switch"
    """Or "tap" or "vhost-user", with NAME as the device or the socket."""
    name: str = ""
    mtu: int = 1500


class DirectBoot(NamedTuple):
    kernel: Path
    command_line: str
    initramfs: Path | None = None


class MachineSpec(NamedTuple):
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
    bounce_buffer: int = 0
    """The size of the memory that the guest shares with its rank proxies."""
    shares_ram: bool = False
    """They map all of its RAM too, so that large reads and writes need no second copy."""
    rings: bool = False
    """It has rings in memory that it shares with the switch, and a doorbell for them."""
    confiner: tuple[str, ...] = ()
    """In a sandbox, the command that confines QEMU, with what it must be able to read."""
    passed_through: str = ""
    """The PCI address of a device of the host's."""
    io_threads: int = 0
    numa_node: int | None = None
    huge_pages: bool = False
    """Its RAM comes from the host's pool of them."""
    dedicated: bool = False
    """Under KVM: it is told that its cores are its own."""
    keeps_cores: bool = False
    """Under KVM: a dedicated vCPU does not leave the guest to idle or to spin. This alone can
    change when the guest is loaded elsewhere."""
    most_address_bits: int = 0
    """Of physical addresses under KVM, for a kernel that cannot take all of the host's."""
    hidden_features: tuple[str, ...] = ()
    """CPU features, by QEMU's names, that CPUID is not to offer."""


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _plain(field) for name, field in value._asdict().items()}
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return str(value) if isinstance(value, Path) else value


def to_json(spec: MachineSpec) -> dict[str, Any]:
    data: dict[str, Any] = _plain(spec)
    data[_STORED_BOUNCE_BUFFER] = data.pop("bounce_buffer")
    return data


def _disk(data: dict[str, Any]) -> Disk:
    backing = data.get("backing")
    parts: dict[str, Any] = {"path": Path(data["path"]), "backing": backing and tuple(backing)}
    return Disk(**data | parts)


def from_json(data: dict[str, Any]) -> MachineSpec:
    data = dict(data)
    boot, shared = data["boot"], data["shared_memory"]
    parts: dict[str, Any] = {
        "bounce_buffer": data.pop(_STORED_BOUNCE_BUFFER, 0),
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
        "confiner": tuple(data.get("confiner", ())),
        "late_disks": tuple(data["late_disks"]),
        "shared_memory": shared and tuple(shared),
    }
    return MachineSpec(**data | parts)
