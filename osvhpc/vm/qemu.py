"""The QEMU arguments that give a guest its hardware."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from osvhpc.core.config.values import MIB
from osvhpc.core.errors import OsvhpcError
from osvhpc.vm.rings import QUEUE_BYTES
from osvhpc.vm.spec import DirectBoot, Lan, MachineSpec, UserNetwork

CONSOLE_LOG = "console.log"
MONITOR = "qmp"
GATE = "gate"
"""The filter that holds back a gated network's packets."""
BOUNCE_BUFFER, SHARED_MEMORY = "window", "shared"
RINGS = "rings"
"""The ids of those DIMMs. Saved states hold them, so they cannot change."""
LATE_OFFSET = MIB
"""A guest reads partition tables only at boot, so a late disk starts with its file system."""
# QEMU's user-mode network, which is private to each guest.
MAC, ADDRESS, PREFIX, GATEWAY, RESOLVER = (
    "52:54:00:12:34:56",
    "10.0.2.15",
    24,
    "10.0.2.2",
    "10.0.2.3",
)
DEFAULT_NAME = "qemu-system-x86_64"
_RHEL_PATH = "/usr/libexec/qemu-kvm"
_DIMM_UNIT = 2 * MIB  # guests map shared memory with large pages
# Kernels copy with `rep movsb` where the CPU claims to be fast at it, which an emulator is not.
_EMULATED_CPU = "max,-erms,-fsrm"


class Given(NamedTuple):
    """The descriptors that QEMU inherits. No socket has a name, so nobody else can connect."""

    secret: int
    monitor: int
    ports: dict[int, int]
    lan: int
    bounce_buffer: int = -1
    ram: int = -1
    rings: int = -1
    doorbell: int = -1


def find_qemu(name: str) -> str:
    found = shutil.which(name) or (name == DEFAULT_NAME and shutil.which(_RHEL_PATH))
    if not found:
        raise OsvhpcError(
            f"QEMU was not found as {name}",
            "install qemu-system-x86 (RHEL: qemu-kvm), or name it in the `qemu` setting",
        )
    return found


def port_name(number: int) -> str:
    return f"port{number}"


def share_socket(index: int) -> str:
    return f"share{index}"


def _text(value: object) -> str:
    """In QEMU's options, two commas stand for one."""
    return str(value).replace(",", ",,")


def bare_arguments(qemu: str, accel: str) -> list[str]:
    """A machine with no devices but those asked for."""
    return [
        qemu,
        "-accel",
        accel,
        "-nodefaults",
        "-no-user-config",
        "-display",
        "none",
        "-no-reboot",
    ]


def _boot(boot: DirectBoot | None) -> Iterator[str]:
    if not boot:  # the firmware writes to the console, and ends QEMU if nothing boots
        yield from ("-machine", "graphics=off", "-boot", "strict=on,reboot-timeout=0")
        return
    yield from ("-kernel", str(boot.kernel), "-append", boot.command_line)
    if boot.initramfs:
        yield from ("-initrd", str(boot.initramfs))


def _disks(spec: MachineSpec) -> Iterator[str]:
    how = {
        "refused": "readonly=on,file.locking=off",
        "dropped": "snapshot=on,file.locking=off",
        "kept": "readonly=off",
    }
    for index in range(spec.io_threads):
        yield from ("-object", f"iothread,id=io{index}")
    threads = [f",iothread=io{index}" for index in range(spec.io_threads)] or [""]
    for index, disk in enumerate(spec.disks):
        source = f"file.driver=file,file.filename={_text(disk.path)},format={disk.format}"
        if disk.backing:
            source += f",backing.driver={disk.backing[1]},backing.file.driver=file"
            source += f",backing.file.filename={_text(disk.backing[0])},backing.file.locking=off"
        first = ",bootindex=0" if not index and not spec.boot else ""
        yield from ("-drive", f"if=none,id=disk{index},{source},{how[disk.writes]}")
        options = f"serial={disk.serial}{first}{threads[index % len(threads)]}"
        yield from ("-device", f"virtio-blk-pci,drive=disk{index},{options}")
    for index, path in enumerate(spec.late_disks):
        empty = f"file.driver=null-co,file.size={1 << 40},file.read-zeroes=on"
        source = f"file.driver=file,file.filename={_text(path)},file.locking=off" if path else empty
        node = f"node-name=late{index},read-only=on,offset={LATE_OFFSET}"
        yield from ("-blockdev", f"driver=raw,{node},{source}")
        yield from ("-device", f"virtio-blk-pci,drive=late{index}")


def _shares(spec: MachineSpec) -> Iterator[str]:
    for index, share in enumerate(spec.shares):
        name = share_socket(index)
        if share.by == "virtiofs":
            yield from ("-chardev", f"socket,id={name},path={name}")
            yield from ("-device", f"vhost-user-fs-pci,chardev={name},tag={share.tag}")
        else:
            options = "security_model=none,multidevs=remap"
            yield from ("-fsdev", f"local,id={name},path={_text(share.folder)},{options}")
            yield from ("-device", f"virtio-9p-pci,fsdev={name},mount_tag={share.tag}")


def _network(network: UserNetwork | None) -> Iterator[str]:
    if not network:
        return
    forward = f",hostfwd=tcp:127.0.0.1:0-{ADDRESS}:22" if network.ssh else ""
    yield from (
        "-netdev",
        f"user,id=net,ipv6=off,restrict={'off' if network.outbound else 'on'}{forward}",
    )
    yield from ("-device", f"virtio-net-pci,netdev=net,mac={MAC},romfile=")
    if network.gated:
        yield from ("-object", f"filter-buffer,id={GATE},netdev=net,interval={2**32 - 1}")


def _lan(lan: Lan | None, given: Given) -> Iterator[str]:
    if not lan:
        return
    if lan.kind == "switch":
        backend = f"socket,fd={given.lan}"
    elif lan.kind == "tap":
        vhost = "on" if os.access("/dev/vhost-net", os.R_OK | os.W_OK) else "off"
        backend = f"tap,ifname={_text(lan.name)},script=no,downscript=no,vhost={vhost}"
    else:
        yield from ("-chardev", f"socket,id=lan,path={_text(lan.name)}")
        backend = "vhost-user,chardev=lan"
    yield from ("-netdev", f"{backend},id=lan")
    yield from ("-device", f"virtio-net-pci,netdev=lan,mac={lan.mac},host_mtu={lan.mtu},romfile=")


def _shared_blocks(spec: MachineSpec, given: Given) -> dict[str, tuple[str, int]]:
    """The file and size of each block of memory that other processes map too.

    Each becomes a DIMM, which is not in the firmware's memory map, so OSv leaves it to the runtime.
    ivshmem would not do: RHEL's QEMU lacks it, and under KVM QEMU aborts when OSv v0.57.0 sizes
    its BAR."""
    size = spec.bounce_buffer
    bounce_buffer = (f"/proc/self/fd/{given.bounce_buffer}", size) if size else None
    rings = (f"/proc/self/fd/{given.rings}", spec.vcpus * QUEUE_BYTES) if spec.rings else None
    blocks = {BOUNCE_BUFFER: bounce_buffer, SHARED_MEMORY: spec.shared_memory, RINGS: rings}
    return {name: block for name, block in blocks.items() if block}


def _memory(spec: MachineSpec, given: Given) -> Iterator[str]:
    blocks = _shared_blocks(spec, given)
    most = spec.ram + sum(size + _DIMM_UNIT for _, size in blocks.values())
    slots = f",slots={len(blocks)},maxmem={most // MIB}M" if blocks else ""
    yield from ("-m", f"{spec.ram // MIB}M{slots}")
    by_others = any(share.by == "virtiofs" for share in spec.shares) or (
        spec.lan and spec.lan.kind == "vhost-user"
    )
    kind = "memfd,share=on" if by_others else "ram"
    if spec.shares_ram:
        kind = f"file,mem-path=/proc/self/fd/{given.ram},share=on"
    if spec.huge_pages:
        kind = f"memfd,hugetlb=on,hugetlbsize=2M,share={'on' if by_others else 'off'}"
    near = "" if spec.numa_node is None else f",host-nodes={spec.numa_node},policy=preferred"
    yield from ("-object", f"memory-backend-{kind},id=ram,size={spec.ram // MIB}M{near}")
    yield from ("-machine", "memory-backend=ram")
    for name, (path, size) in blocks.items():
        backend = f"id={name}-memory,mem-path={_text(path)},size={size},share=on"
        yield from ("-object", f"memory-backend-file,{backend}")
        yield from ("-device", f"pc-dimm,id={name},memdev={name}-memory")


def _cpu(spec: MachineSpec) -> str:
    words = ["host" if spec.accel == "kvm" else _EMULATED_CPU]
    if spec.accel == "kvm":
        words.append("host-cache-info=on")  # libraries size their blocks by what CPUID says
    if spec.dedicated:  # MWAIT would come and go with keeps_cores, and guests idle without it
        words += ["kvm-hint-dedicated=on", "-monitor"]
    if spec.most_address_bits:
        words.append(f"host-phys-bits-limit={spec.most_address_bits}")
    return ",".join((*words, *(f"-{feature}" for feature in spec.hidden_features)))


def _ports(spec: MachineSpec, given: Given) -> Iterator[str]:
    yield from ("-device", f"virtio-serial-pci,max_ports={spec.ports + 1},vectors=0,ioeventfd=off")
    for number in range(1, spec.ports + 1):
        name = port_name(number)
        backend = f"socket,fd={given.ports[number]}" if number in given.ports else "null"
        yield from ("-chardev", f"{backend},id={name}")
        if number <= spec.ports_at_boot:
            yield from ("-device", f"virtserialport,nr={number},chardev={name}")


def arguments(spec: MachineSpec, given: Given) -> list[str]:
    # An emulator that can have only one CPU does not make locked instructions atomic.
    cores = max(spec.vcpus, 2) if spec.shared_memory else spec.vcpus
    result = [
        *bare_arguments(spec.qemu, spec.accel),
        *("-machine", "pc,smm=off,usb=off,vmport=off"),
        *("-cpu", _cpu(spec)),
        *("-smp", f"{spec.vcpus},sockets=1,cores={cores},maxcpus={cores}"),
        *_memory(spec, given),
        *_boot(spec.boot),
        # OSv reads the secret as a firmware file, and Linux as an SMBIOS string.
        *("-fw_cfg", f"name=opt/osvhpc/secret,file=/proc/self/fd/{given.secret}"),
        *("-smbios", f"type=11,path=/proc/self/fd/{given.secret}"),
        *(
            "-chardev",
            f"file,id=console,path={CONSOLE_LOG},append=on",
            "-serial",
            "chardev:console",
        ),
        *("-chardev", f"socket,id={MONITOR},fd={given.monitor}"),
        *("-mon", f"chardev={MONITOR},mode=control"),
        *_ports(spec, given),
        *_disks(spec),
        *_shares(spec),
        *_network(spec.network),
        *_lan(spec.lan, given),
    ]
    if spec.keeps_cores:
        result += ["-overcommit", "cpu-pm=on"]
    if spec.rings:  # every QEMU has this device, which rings both ways with one port access
        result += ["-chardev", f"socket,id=doorbell,fd={given.doorbell}"]
        result += ["-device", "isa-serial,chardev=doorbell,index=1"]
    if spec.smbios_serial:
        result += ["-smbios", f"type=1,serial={_text(spec.smbios_serial)}"]
    if spec.passed_through:
        result += ["-device", f"vfio-pci,host={_text(spec.passed_through)}"]
    return result
