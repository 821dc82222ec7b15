"""A small bootable Debian disk with cloud-init, built from packages with no root and no VM."""

from __future__ import annotations

import os
import platform
import re
import shutil
import struct
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from osvhpc.composer.boot import linux_boot
from osvhpc.composer.debian import rootfs
from osvhpc.composer.formats import cpio
from osvhpc.core import tools
from osvhpc.core.config import settings
from osvhpc.core.config.values import MIB
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.files import PARTIAL, replacing
from osvhpc.packages.kernels import linux_kernels

_SYSLINUX_CFG = f"""\
DEFAULT linux
LABEL linux
  LINUX vmlinuz
  INITRD initrd
  APPEND {" ".join(rootfs.COMMAND_LINE)}
"""
_BOOT_CODE = ("/usr/lib/syslinux/mbr/mbr.bin", "/usr/share/syslinux/mbr.bin")
_BOOT_START, _ROOT_START, _SIZE = 1 * MIB, 64 * MIB, 8192 * MIB
_TOOLS = {
    "mmdebstrap": "mmdebstrap",
    "fakeroot": "fakeroot",
    "mke2fs": "e2fsprogs",
    "mformat": "mtools",
    "syslinux": "syslinux",
    "qemu-img": "qemu-utils",
}
# Runs under one fakeroot, so that mke2fs sees the owners that tar gave.
_FILL_ROOT = f"""\
mkdir tree
tar -xf root.tar -C tree --numeric-owner -p
chmod -R u=rwX,go=rX ours
umask 022
cp -RP --remove-destination ours/. tree
rm -f root.tar {" ".join(f"tree/{name}" for name in rootfs.REMOVED)}
"$1" -q -t ext4 -E "offset=$2,nodiscard" -d tree disk "$3"
"""


def _host_suite() -> str:
    release = platform.freedesktop_os_release()
    return release.get("VERSION_CODENAME", "stable") if release["ID"] == "debian" else "stable"


def _bootstrap(scratch: Path, packages: Sequence[str], suite: str, mirror: str | None) -> None:
    command = [
        *("mmdebstrap", "--variant=essential", "--architectures=amd64", "--format=tar"),
        f"--include={','.join([*rootfs.PACKAGES, *packages])}",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in rootfs.LEFT_OUT),
        *(f"--dpkgopt=path-include={pattern}" for pattern in rootfs.KEPT),
        *("--", suite, "root.tar", *([mirror] if mirror else [])),
    ]
    tools.run(command, "mmdebstrap", cwd=scratch)


def _write_ours(root: Path) -> None:
    for name in (*rootfs.FILES, *rootfs.LINKS):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    for name, text in rootfs.FILES.items():
        (root / name).write_text(text)
        (root / name).chmod(0o755 if text.startswith("#!") else 0o644)
    for name, target in rootfs.LINKS.items():
        (root / name).symlink_to(target)


def _write_boot_files(tree: Path, folder: Path) -> None:
    kernel = linux_kernels.under(tree, "image")[0]
    shutil.copyfile(kernel.image, folder / "vmlinuz")
    files = {"/init": rootfs.INIT, "/busybox": (tree / "bin/busybox").read_bytes()}
    with (folder / "initrd").open("wb") as out:
        cpio.write(files | linux_boot.modules(kernel, rootfs.DRIVERS, ["**"]), out)
    (folder / "syslinux.cfg").write_text(_SYSLINUX_CFG)


def _partition_table() -> bytes:
    def entry(flags: int, kind: int, start: int, end: int) -> bytes:
        no_chs = b"\xfe\xff\xff"
        return struct.pack(
            "<B3sB3sII", flags, no_chs, kind, no_chs, start // 512, (end - start) // 512
        )

    code = next((Path(path).read_bytes() for path in _BOOT_CODE if os.path.exists(path)), None)
    if code is None:
        raise OsvhpcError(
            "syslinux's mbr.bin was not found", "install it (Debian: syslinux-common)"
        )
    entries = entry(0x80, 0x0E, _BOOT_START, _ROOT_START) + entry(0, 0x83, _ROOT_START, _SIZE)
    return (code.ljust(446, b"\0") + entries).ljust(510, b"\0") + b"\x55\xaa"


def _make_bootable(scratch: Path) -> None:
    _write_boot_files(scratch / "tree", scratch)
    partition, sectors = f"disk@@{_BOOT_START}", str((_ROOT_START - _BOOT_START) // 512)
    geometry = ("-T", sectors, "-h", "64", "-s", "32", "-H", str(_BOOT_START // 512))
    tools.run(["mformat", "-i", partition, *geometry, "::"], "mtools", cwd=scratch)
    files = ("vmlinuz", "initrd", "syslinux.cfg")
    tools.run(["mcopy", "-i", partition, *files, "::"], "mtools", cwd=scratch)
    tools.run(["syslinux", "--offset", str(_BOOT_START), "-i", "disk"], "syslinux", cwd=scratch)


def _check_request(packages: Sequence[str], suite: str, mirror: str | None) -> None:
    for name in (suite, *packages):
        if not re.fullmatch(r"[a-z0-9][a-z0-9.+-]+", name):
            raise UsageError(
                f"{name!r} cannot name a Debian package or release", "check its spelling"
            )
    source = urlsplit(mirror or "")
    is_local = source.scheme in ("file", "copy") or source.hostname in ("localhost", "127.0.0.1")
    if settings.offline() and not is_local:
        raise OsvhpcError(
            "OSVHPC_OFFLINE is set, so no packages are fetched",
            "unset it, or give a local mirror with --mirror copy:///PATH",
        )
    for name, package in _TOOLS.items():
        tools.find(name, package)


def build(
    output: Path,
    packages: Sequence[str],
    suite: str | None,
    mirror: str | None,
    report: Callable[[str], None],
) -> None:
    suite = suite or _host_suite()
    _check_request(packages, suite, mirror)
    table = _partition_table()
    with (
        replacing(output.absolute()) as partial,
        tempfile.TemporaryDirectory(prefix=PARTIAL, dir=partial.parent) as folder,
    ):
        scratch = Path(folder)
        report(f"installing Debian {suite}, which takes a few minutes")
        _bootstrap(scratch, packages, suite, mirror)
        report("writing the disk")
        _write_ours(scratch / "ours")
        with (scratch / "disk").open("wb") as disk:
            disk.write(table)
            disk.truncate(_SIZE)
        where = (
            tools.find("mke2fs", "e2fsprogs"),
            str(_ROOT_START),
            f"{(_SIZE - _ROOT_START) >> 10}k",
        )
        tools.run(["fakeroot", "sh", "-ec", _FILL_ROOT, "sh", *where], "fakeroot", cwd=scratch)
        _make_bootable(scratch)
        form = "qcow2" if output.suffix == ".qcow2" else "raw"
        convert = ("qemu-img", "convert", "-f", "raw", "-O", form, scratch / "disk", partial)
        tools.run(convert, "qemu-utils")
