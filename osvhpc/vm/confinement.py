"""The files that a sandboxed guest's QEMU may use. runtime/proxy/confine.c enforces the list."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from osvhpc.vm.spec import MachineSpec

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/localtime", "/proc", "/sys")
_OF_ITS_PREFIX = ("lib/qemu", "lib64/qemu", "share/qemu", "share/seabios")
_DEVICES = ("/dev/null", "/dev/urandom", "/dev/kvm")
_TAP = ("/dev/net/tun", "/dev/vhost-net")


def _to_read(spec: MachineSpec, booted: Path | None) -> Iterator[str | Path | None]:
    prefix = Path(os.path.realpath(spec.qemu)).parent.parent
    yield from (*_SYSTEM, spec.qemu, *(prefix / part for part in _OF_ITS_PREFIX), booted)
    yield from (spec.boot.kernel, spec.boot.initramfs) if spec.boot else ()
    for disk in spec.disks:
        yield from (disk.path, disk.backing and disk.backing[0])
    if spec.late_disks:  # other library caches, which are beside the first
        yield spec.disks[0].path.parent


def _to_write(spec: MachineSpec) -> Iterator[str | Path]:
    yield from (".", *_DEVICES)
    yield from (disk.path for disk in spec.disks if disk.writes == "kept")
    yield from _TAP if spec.lan and spec.lan.kind == "tap" else ()
    yield from ("/dev/vfio",) if spec.passed_through else ()


def command(spec: MachineSpec, booted: Path | None) -> list[str]:
    """The words to put before QEMU's own, which runs in the guest's private folder."""
    if not spec.confiner:
        return []
    readable = (f"read={path}" for path in _to_read(spec, booted) if path)
    needs_sockets = spec.network or (spec.lan and spec.lan.kind == "vhost-user")
    sockets = ["sockets=1"] if needs_sockets else []
    return [*spec.confiner, *readable, *(f"write={p}" for p in _to_write(spec)), *sockets, "--"]
