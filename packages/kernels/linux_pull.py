"""Downloads the distribution's current kernel with apt or dnf. Neither needs root for that."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

from osvhpc.core import tools
from osvhpc.core.config import settings
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.staging import staging
from osvhpc.packages.kernels import linux_import, linux_kernels
from osvhpc.packages.kernels.linux_kernels import LinuxKernel

_META_PACKAGES = ("linux-image-amd64", "linux-image-virtual")  # Debian's and Ubuntu's
_RPM_KERNEL = "kernel-core"
_RPM_MODULES = ("kernel-modules-core", "kernel-modules")  # the first came with RHEL 9.2
_OR_IMPORT = "or use `osvhpc linux import` with downloaded packages"


def _dependencies(package: str, pattern: str) -> list[str]:
    command = [tools.find("apt-cache", "apt"), "depends", "--important", package]
    listing = subprocess.run(command, capture_output=True, text=True, env={"LC_ALL": "C"})
    return re.findall(rf"Depends: ({pattern}-[0-9]\S+)", listing.stdout)


def _with_apt(folder: Path) -> list[Path]:
    images = [name for meta in _META_PACKAGES for name in _dependencies(meta, "linux-image")]
    if not images:
        raise OsvhpcError(
            f"apt knows neither {' nor '.join(_META_PACKAGES)}",
            f"have `apt-get update` run, {_OR_IMPORT}",
        )
    names = [images[0], *_dependencies(images[0], "linux-modules")]
    tools.run(["apt-get", "download", *names], "apt", cwd=folder)
    return sorted(folder.glob("*.deb"))


def _dnf(*words: str, cwd: Path | None = None) -> list[str]:
    """The packages that it names. Its plug-ins print notices among them."""
    try:
        output = os.fsdecode(tools.run(["dnf", "--quiet", *words], "dnf", cwd=cwd))
    except tools.ToolError as error:
        hint = f"check the repositories, and that dnf-plugins-core is installed; {_OR_IMPORT}"
        raise OsvhpcError(error.message, hint) from None
    return re.findall(r"^kernel-\S+\.x86_64$", output, re.M)


def _with_dnf(folder: Path) -> list[Path]:
    newest = _dnf("repoquery", "--latest-limit=1", f"{_RPM_KERNEL}.x86_64")
    if not newest:
        raise OsvhpcError(
            f"dnf knows no {_RPM_KERNEL}",
            f"enable BaseOS, check that dnf.conf does not exclude kernels, {_OR_IMPORT}",
        )
    version = newest[0].removeprefix(_RPM_KERNEL)
    modules = _dnf("repoquery", *(name + version for name in _RPM_MODULES))
    _dnf("download", newest[0], *modules, cwd=folder)
    if not (found := sorted(folder.glob("*.rpm"))):
        raise OsvhpcError(f"dnf did not download {newest[0]}", f"try again, {_OR_IMPORT}")
    return found


def pull() -> LinuxKernel:
    if settings.offline():
        raise OsvhpcError(
            "OSVHPC_OFFLINE is set, so no kernel package is fetched",
            "unset it, or download the package elsewhere and use `osvhpc linux import`",
        )
    if shutil.which("apt-cache"):
        download = _with_apt
    elif shutil.which("dnf"):
        download = _with_dnf
    else:
        raise OsvhpcError(
            "neither apt nor dnf was found",
            "download a kernel's .deb or .rpm packages elsewhere, and use `osvhpc linux import`",
        )
    with staging(linux_kernels.store_folder()) as scratch:
        return linux_import.add(download(scratch), scratch)
