"""Kernels for the built-in Linux guest: one from the settings, the host or the store."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from osvhpc.core import places
from osvhpc.core.errors import OsvhpcError

FORMAT = 1
RECORD = "linux.json"
GET_ONE = (
    "run `osvhpc linux pull`, which needs no root, "
    "or `osvhpc linux import` with a Debian or Ubuntu kernel package"
)
NEEDED = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p")
"""The drivers that a kernel must have, built in or as modules."""
NETWORK = "virtio_net"
_MODULE = re.compile(r"([^/]+)\.ko(\.\w+)?$")
# Where those drivers and all that they depend on lie, under lib/modules/VERSION/kernel.
MODULE_FOLDERS = (
    *("drivers/virtio", "drivers/char", "drivers/net", "drivers/block"),
    *("net/9p", "net/core", "fs/9p", "fs/netfs", "fs/fscache", "lib/dim"),
)


def module_name(path: str) -> str | None:
    match = _MODULE.search(path)
    return match[1].replace("-", "_") if match else None


@dataclass(frozen=True)
class LinuxKernel:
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

    def problem(self) -> str | None:
        """Why a guest cannot use it."""
        if not os.access(self.image, os.R_OK):
            return f"{self.image} cannot be read"
        missing = set(NEEDED) - self.built_in() - self.module_files().keys()
        return f"{self.image} lacks {', '.join(sorted(missing))}" if missing else None


def _describe(image: Path, origin: str) -> LinuxKernel:
    """ROOT/boot/vmlinuz-VERSION has its modules in ROOT/lib/modules/VERSION."""
    version, root = image.name.partition("-")[2], image.parent.parent
    folders = [root / each / version for each in ("lib/modules", "usr/lib/modules")]
    return LinuxKernel(version, image, next(filter(Path.is_dir, folders), folders[0]), origin)


def under(root: Path, origin: str) -> list[LinuxKernel]:
    """Those in a tree that is laid out like a system's root, newest first."""
    found = [_describe(image, origin) for image in root.glob("boot/vmlinuz-*")]
    return sorted(found, key=lambda kernel: _age(kernel.version), reverse=True)


def _age(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"[0-9]+", version)]


def store_folder() -> Path:
    return Path(places.store(), "linux")


def stored() -> list[LinuxKernel]:
    found = []
    for record in store_folder().glob(f"[!.]*/{RECORD}"):
        try:
            newer = json.loads(record.read_bytes())["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise OsvhpcError(f"{record} is damaged", "remove its folder, and pull again") from None
        if newer:
            raise OsvhpcError(f"{record.parent} was stored by a newer osvhpc", "upgrade it")
        found += under(record.parent, "store")
    return sorted(found, key=lambda kernel: _age(kernel.version), reverse=True)


def candidates(setting: str | None) -> Iterator[LinuxKernel]:
    """In the order of preference. SETTING names a tree, or a vmlinuz-VERSION file in one."""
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
