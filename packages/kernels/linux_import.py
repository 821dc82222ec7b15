"""Takes a Linux kernel into the store from a distribution's packages, without installing them."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.staging import staging
from osvhpc.packages.kernels import distro_archives, linux_kernels
from osvhpc.packages.kernels.linux_kernels import LinuxKernel
from osvhpc.packages.mpm import digests

_VERSION = r"[0-9][\w.+~-]*"
_KEPT = re.compile(
    rf"(?:usr/)?(boot/vmlinuz-{_VERSION}|lib/modules/{_VERSION}/(?:vmlinuz|modules\.builtin"
    rf"|kernel/(?:{'|'.join(linux_kernels.MODULE_FOLDERS)})/[\w-]+\.ko(?:\.\w+)?))"
)
_WHICH_PACKAGES = (
    "give all of one version: Debian's linux-image-VERSION-amd64; Ubuntu's linux-image-VERSION-"
    "generic and linux-modules; or RHEL's kernel-core, kernel-modules-core (if there is one) and "
    "kernel-modules"
)


def _unpack(package: Path, root: Path) -> None:
    """Takes the kernel and the few modules that a guest can use. Every distribution's kernel
    lands in boot/, so that the store has one layout."""
    for name, content in distro_archives.files(package, _KEPT.fullmatch):
        place = re.sub(r"lib/modules/(.*)/vmlinuz$", r"boot/vmlinuz-\1", name)
        path = root / place.removeprefix("usr/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def add(packages: Sequence[Path], scratch: Path) -> LinuxKernel:
    """SCRATCH is a staging folder of the store's."""
    root = scratch / "root"
    for package in packages:
        _unpack(package, root)
    found = linux_kernels.under(root, "store")
    problem = found[0].problem() if found else "there is no vmlinuz"
    if problem:
        raise OsvhpcError(
            f"{packages[0]} holds no usable kernel: {problem.replace(f'{root}/', '')}",
            _WHICH_PACKAGES,
        )
    (root / linux_kernels.RECORD).write_text(json.dumps({"format": linux_kernels.FORMAT}) + "\n")
    target = linux_kernels.store_folder() / found[0].version
    if target.exists():
        shutil.move(target, scratch / "replaced")
    root.rename(target)
    digests.first_seen(target / linux_kernels.RECORD)
    return linux_kernels.under(target, "store")[0]


def import_packages(packages: Sequence[Path]) -> LinuxKernel:
    with staging(linux_kernels.store_folder()) as scratch:
        return add(packages, scratch)
