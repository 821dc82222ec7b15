"""Takes a Linux kernel into the store from a distribution's packages, without installing them."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from pathlib import Path

from osvhpc.core import settings, tools
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.staging import staging
from osvhpc.packages import linux_kernels
from osvhpc.packages.linux_kernels import LinuxKernel

_META_PACKAGES = ("linux-image-amd64", "linux-image-virtual")  # Debian's and Ubuntu's
_VERSION = r"[0-9][\w.+~-]*"
_KEPT = re.compile(
    rf"\./(?:usr/)?(boot/vmlinuz-{_VERSION}|lib/modules/{_VERSION}/(?:modules\.builtin"
    rf"|kernel/(?:{'|'.join(linux_kernels.MODULE_FOLDERS)})/[\w-]+\.ko(?:\.\w+)?))"
)


def _unpack(package: Path, root: Path) -> None:
    """Takes the kernel and the few modules that a guest can use."""
    command = [tools.find("dpkg-deb", "dpkg"), "--fsys-tarfile", os.path.abspath(package)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            with tarfile.open(fileobj=process.stdout, mode="r|", bufsize=1 << 20) as archive:
                for member in archive:
                    kept = _KEPT.fullmatch(member.name) if member.isfile() else None
                    if kept and (content := archive.extractfile(member)):
                        (root / kept[1]).parent.mkdir(parents=True, exist_ok=True)
                        (root / kept[1]).write_bytes(content.read())
            process.communicate()
        except tarfile.TarError:
            process.kill()
    if process.returncode:
        raise OsvhpcError(f"{package} is not a whole Debian package", "download it again")


def _add(packages: Sequence[Path], scratch: Path) -> LinuxKernel:
    root = scratch / "root"
    for package in packages:
        _unpack(package, root)
    found = linux_kernels.under(root, "store")
    problem = found[0].problem() if found else "there is no boot/vmlinuz-VERSION"
    if problem:
        raise OsvhpcError(
            f"{packages[0]} holds no usable kernel: {problem.replace(f'{root}/', '')}",
            "take Debian's linux-image-VERSION-amd64, not its cloud kernel, "
            "or Ubuntu's linux-image-VERSION-generic together with its linux-modules",
        )
    (root / linux_kernels.RECORD).write_text(json.dumps({"format": linux_kernels.FORMAT}) + "\n")
    target = linux_kernels.store_folder() / found[0].version
    if target.exists():
        shutil.move(target, scratch / "replaced")
    root.rename(target)
    return linux_kernels.under(target, "store")[0]


def import_packages(packages: Sequence[Path]) -> LinuxKernel:
    with staging(linux_kernels.store_folder()) as scratch:
        return _add(packages, scratch)


def _dependencies(package: str, pattern: str) -> list[str]:
    command = [tools.find("apt-cache", "apt"), "depends", "--important", package]
    listing = subprocess.run(command, capture_output=True, text=True, env={"LC_ALL": "C"})
    return re.findall(rf"Depends: ({pattern}-[0-9]\S+)", listing.stdout)


def pull() -> LinuxKernel:
    """Downloads the distribution's current kernel from the sources that apt knows."""
    if settings.offline():
        raise OsvhpcError(
            "OSVHPC_OFFLINE is set, so no kernel package is fetched",
            "unset it, or download the package elsewhere and use `osvhpc linux import`",
        )
    images = [name for meta in _META_PACKAGES for name in _dependencies(meta, "linux-image")]
    if not images:
        raise OsvhpcError(
            f"apt knows neither {' nor '.join(_META_PACKAGES)}",
            "have `apt-get update` run, or use `osvhpc linux import` with a downloaded package",
        )
    names = [images[0], *_dependencies(images[0], "linux-modules")]
    with staging(linux_kernels.store_folder()) as scratch:
        tools.run(["apt-get", "download", *names], "apt", cwd=scratch)
        return _add(sorted(scratch.glob("*.deb")), scratch)
