"""Kernels for the built-in Linux guest: one from the settings, the host or the store."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from osvhpc.core import places, records
from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm import digests

FORMAT = 1
RECORD = "linux.json"
GET_ONE = (
    "run `osvhpc linux pull`, which needs no root, "
    "or `osvhpc linux import` with a kernel's .deb or .rpm packages"
)
VIRTIO = ("virtio_pci", "virtio_console")
"""The drivers that a kernel must have, built in or as modules. It also needs one of the next two
sets, to reach the host's files."""
BY_9P = ("9pnet_virtio", "9p")
BY_FUSE = ("fuse",)
NETWORK = "virtio_net"
_MODULE_ROOTS = ("lib/modules", "usr/lib/modules")
_MODULE = re.compile(r"(?<![^/])([^/]+)\.ko(\.\w+)?$")
# Where those drivers and all that they depend on lie, under lib/modules/VERSION/kernel.
MODULE_FOLDERS = (
    *("drivers/virtio", "drivers/char", "drivers/net", "drivers/block"),
    *("net/9p", "net/core", "fs/9p", "fs/netfs", "fs/fscache", "fs/fuse", "lib/dim"),
)


def module_name(path: str) -> str | None:
    match = _MODULE.search(path)
    return match[1].replace("-", "_") if match else None


class LinuxKernel(msgspec.Struct, frozen=True):
    version: str
    image: Path
    modules: Path
    origin: str
    """"host", "store" or "settings"."""

    def built_in(self) -> set[str]:
        listing = self.modules / "modules.builtin"
        lines = listing.read_text().split() if listing.exists() else []
        return set(filter(None, map(module_name, lines)))

    def module_files(self, folders: Sequence[str] = MODULE_FOLDERS) -> dict[str, Path]:
        return {
            name: path
            for folder in folders
            for path in self.modules.glob(f"kernel/{folder}/*.ko*")
            if (name := module_name(path.name))
        }

    def _missing(self, drivers: Iterable[str]) -> list[str]:
        return sorted(set(drivers) - self.built_in() - self.module_files().keys())

    def has(self, drivers: Iterable[str]) -> bool:
        return not self._missing(drivers)

    def problem(self) -> str | None:
        """Why a guest cannot use it."""
        if not os.access(self.image, os.R_OK):
            return f"{self.image} cannot be read"
        missing = self._missing((*VIRTIO, *BY_9P, *BY_FUSE))
        lacking = [name for name in missing if name in VIRTIO]
        if (of_9p := [name for name in missing if name in BY_9P]) and {*BY_FUSE} & {*missing}:
            lacking = [*of_9p, *BY_FUSE, *lacking]
        return f"{self.image} lacks {', '.join(lacking)}" if lacking else None


def _describe(image: Path, origin: str) -> LinuxKernel:
    """ROOT/boot/vmlinuz-VERSION has its modules in ROOT/lib/modules/VERSION. RPM packages put the
    kernel in that folder too, as vmlinuz."""
    if image.name == "vmlinuz" and (image.parent / "kernel").is_dir():
        return LinuxKernel(image.parent.name, image, image.parent, origin)
    version, root = image.name.partition("-")[2], image.parent.parent
    folders = [root / each / version for each in _MODULE_ROOTS]
    return LinuxKernel(version, image, next(filter(Path.is_dir, folders), folders[0]), origin)


def under(root: Path, origin: str) -> list[LinuxKernel]:
    """Those in a tree that is laid out like a system's root, newest first."""
    found: dict[str, LinuxKernel] = {}
    for pattern in ("boot/vmlinuz-*", *(f"{each}/*/vmlinuz" for each in _MODULE_ROOTS)):
        for kernel in (_describe(image, origin) for image in root.glob(pattern)):
            known = found.get(kernel.version)
            if not known or (os.access(kernel.image, os.R_OK) > os.access(known.image, os.R_OK)):
                found[kernel.version] = kernel
    # RHEL's rescue kernel is a copy of an ordinary one, under a name that has no modules.
    usual = [kernel for version, kernel in found.items() if not version.startswith("0-rescue-")]
    return sorted(usual, key=_preference, reverse=True)


def _preference(kernel: LinuxKernel) -> tuple[list[int], bool]:
    """5.14.0-427.5.1.el9_4 is newer than 5.14.0-427.el9, and a +debug or +rt variant comes last."""
    numbers = re.findall(r"[0-9]+", re.sub(r"\.(el|fc)[0-9].*", "", kernel.version))
    return [int(part) for part in numbers], "+" not in kernel.version


def store_folder() -> Path:
    return Path(places.store(), "linux")


def stored() -> list[LinuxKernel]:
    found = []
    for record in store_folder().glob(f"[!.]*/{RECORD}"):
        cure = "remove its folder, and pull again"
        with records.reading(record, cure):
            records.versioned(record.read_bytes(), record, FORMAT)
        with records.reading(f"the Linux kernel in {record.parent}", cure):
            digests.require_unchanged(record.parent, digests.first_seen(record))
        found += under(record.parent, "store")
    return sorted(found, key=_preference, reverse=True)


def candidates(setting: str | None) -> Iterator[LinuxKernel]:
    """In the order of preference. SETTING names a tree, or a kernel's file in one."""
    if setting is None:
        yield from under(Path("/"), "host")
        yield from stored()
    elif os.path.isdir(setting):
        yield from under(Path(setting), "settings")
    else:
        yield _describe(Path(setting).resolve(), "settings")


def choose(setting: str | None) -> LinuxKernel:
    problems = []
    for kernel in candidates(setting):
        if not (problem := kernel.problem()):
            return kernel
        problems.append(problem)
    reason = f" ({problems[0]})" if problems else ""
    if setting:
        raise OsvhpcError(
            f"the linux_kernel setting, {setting}, names no usable kernel{reason}",
            "name ROOT or ROOT/boot/vmlinuz-VERSION, with modules in ROOT/lib/modules/VERSION",
        )
    raise OsvhpcError(f"there is no kernel for a Linux guest{reason}", GET_ONE)
