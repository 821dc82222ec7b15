"""Takes a kernel into the store from a built OSv tree or from a release's files."""

from __future__ import annotations

import errno
import gzip
import hashlib
import io
import os
import re
import shutil
import tarfile
import zlib
from pathlib import Path

from elftools.elf.elffile import ELFFile

from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.kernels import osv_kernels
from osvhpc.packages.kernels.osv_kernels import Kernel
from osvhpc.packages.remote import download

NEWEST_RELEASE = "v0.57.0"
RELEASES = "https://github.com/cloudius-systems/osv/releases/download"
RELEASE_ELF = "osv-loader.elf.x86_64.gz"
RELEASE_DISK_HEAD = "osv-loader.qemu.x86_64"
RELEASE_BOOTSTRAP = "osv.bootstrap.mpm.x86_64"
LARGEST_FILE = 256 << 20

_BUILD_FOLDERS = ("build/release.x64", "build/release", "build/last", ".")
_BUILT_BOOTSTRAP = ("libenviron.so", "libvdso.so")
_GZIP = b"\x1f\x8b"
_BOOT_SIGNATURE = b"\x55\xaa"
_BAD_NAME = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG)


class NotAKernelError(OsvhpcError):
    def __init__(self, name: object, reason: str) -> None:
        super().__init__(
            f"{name} is not a usable OSv kernel: {reason}",
            f"use OSv {NEWEST_RELEASE} or later for x86-64, and not a `hidden` build",
        )


def _examine(path: Path, name: object) -> str:
    """The kernel's version."""
    data = path.read_bytes()
    try:
        with path.open("rb") as file:
            elf = ELFFile(file)
            native = elf["e_machine"] == "EM_X86_64"
            whole = all(s["p_offset"] + s["p_filesz"] <= len(data) for s in elf.iter_segments())
            names = b"".join(s.data() for s in elf.iter_sections() if s.name == ".dynstr")
    except Exception:  # pyelftools lets many kinds out of a damaged file
        raise NotAKernelError(name, "it is not a whole ELF file") from None
    version = re.search(rb"OSv (v?[0-9][0-9A-Za-z._+-]{0,98})\n?\0", data)
    if not native or not whole:
        raise NotAKernelError(name, "it is cut off" if native else "it is not for x86-64")
    if not version:
        raise NotAKernelError(name, "it holds no OSv version")
    if b"osv_execve\0" not in names:
        raise NotAKernelError(name, "it hides the symbols that the runtime needs")
    return version[1].decode()


def _expand(source: Path) -> bytes:
    """Reads to the end, where gzip keeps its checksum."""
    try:
        with gzip.open(source) as file:
            data = file.read(LARGEST_FILE + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise ValueError("it is not a whole gzip file") from None
    if len(data) > LARGEST_FILE:
        raise ValueError(f"it expands past {LARGEST_FILE >> 20} MiB")
    return data


def _unpack_elf(source: Path, target: Path, name: object) -> None:
    try:
        target.write_bytes(_expand(source))
    except ValueError as error:
        raise NotAKernelError(name, str(error)) from None


def _extract(data: bytes, target: Path) -> None:
    """Takes plain files alone, so no member can lead outside TARGET."""
    room = LARGEST_FILE
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for member in archive:
            parts = [part for part in member.name.split("/") if part not in ("", ".")]
            room -= member.size + 4096
            if ".." in parts or room < 0 or member.size < 0:
                raise ValueError(f"{member.name} is outside it, or too large")
            if member.isfile() and parts and (content := archive.extractfile(member)):
                path = target.joinpath(*parts)
                try:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content.read())
                except OSError as error:
                    if error.errno not in _BAD_NAME:
                        raise
                    raise ValueError(f"{member.name} cannot be a file in it") from None
        # tarfile takes a missing or damaged header for the end.
        if not data.startswith(bytes(tarfile.BLOCKSIZE), archive.offset):
            raise ValueError("it is cut off or damaged")


def _unpack_bootstrap(source: Path, target: Path, name: object) -> None:
    try:
        data = source.read_bytes()
        _extract(_expand(source) if data.startswith(_GZIP) else data, target)
        if not (target / _BUILT_BOOTSTRAP[0]).is_file():
            raise ValueError(f"it has no {_BUILT_BOOTSTRAP[0]}")
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        reason = str(error) if isinstance(error, ValueError) else "it is not a whole tar file"
        raise OsvhpcError(
            f"{name} is not OSv's bootstrap package: {reason}", "get the release's files again"
        ) from None


def _take_disk_head(source: Path, target: Path, name: object) -> None:
    with source.open("rb") as file:
        if file.read(512)[510:] != _BOOT_SIGNATURE:
            raise OsvhpcError(
                f"{name} is not OSv's boot disk: it has no boot sector",
                "get the release's files again",
            )
    shutil.copyfile(source, target)


def _take_release(source: Path, target: Path, origin: object) -> str:
    if not (source / RELEASE_BOOTSTRAP).is_file():
        raise OsvhpcError(f"{source} has no {RELEASE_BOOTSTRAP}", "put it beside the kernel")
    name = f"{origin}/{RELEASE_ELF}"
    if (source / RELEASE_ELF).is_file():
        _unpack_elf(source / RELEASE_ELF, target / osv_kernels.ELF, name)
    else:
        name = name.removesuffix(".gz")
        shutil.copyfile(source / RELEASE_ELF.removesuffix(".gz"), target / osv_kernels.ELF)
    bootstrap = f"{origin}/{RELEASE_BOOTSTRAP}"
    _unpack_bootstrap(source / RELEASE_BOOTSTRAP, target / osv_kernels.BOOTSTRAP, bootstrap)
    if (source / RELEASE_DISK_HEAD).is_file():
        head = f"{origin}/{RELEASE_DISK_HEAD}"
        _take_disk_head(source / RELEASE_DISK_HEAD, target / osv_kernels.DISK_HEAD, head)
    return name


def _take_build(source: Path, target: Path) -> str:
    for build in (source / folder for folder in _BUILD_FOLDERS):
        if (elf := build / "loader-stripped.elf").is_file():
            shutil.copyfile(elf, target / osv_kernels.ELF)
            for name in _BUILT_BOOTSTRAP:
                if (build / name).is_file():
                    shutil.copyfile(build / name, target / osv_kernels.BOOTSTRAP / name)
            if (build / "loader.img").is_file():
                shutil.copyfile(build / "loader.img", target / osv_kernels.DISK_HEAD)
            return str(elf)
    raise OsvhpcError(
        f"{source} holds no OSv kernel",
        f"name a built OSv source tree, or a folder with {RELEASE_ELF} and {RELEASE_BOOTSTRAP}",
    )


def _add(source: Path, scratch: Path, name: str | None, origin: object) -> Kernel:
    target = scratch / "kernel"
    (target / osv_kernels.BOOTSTRAP).mkdir(parents=True)
    is_release = any((source / n).is_file() for n in (RELEASE_ELF, RELEASE_ELF.removesuffix(".gz")))
    label = _take_release(source, target, origin) if is_release else _take_build(source, target)
    version = _examine(target / osv_kernels.ELF, label)
    digest = hashlib.sha256((target / osv_kernels.ELF).read_bytes()).hexdigest()
    return osv_kernels.commit(target, name or version, version, digest)


def import_folder(source: Path, name: str | None = None) -> Kernel:
    if name is not None:
        osv_kernels.check_name(name)
    if not source.is_dir():
        raise OsvhpcError(f"{source} is not a folder", "name an OSv tree, or a release's folder")
    with osv_kernels.staging() as scratch:
        return _add(source, scratch, name, source)


def pull(version: str, base: str | None, progress: download.Progress) -> Kernel:
    tag = osv_kernels.check_name(version if version.startswith("v") else f"v{version}")
    origin = f"{(base or os.environ.get('OSVHPC_RELEASES') or RELEASES).rstrip('/')}/{tag}"
    with osv_kernels.staging() as scratch:
        for asset in (RELEASE_ELF, RELEASE_BOOTSTRAP, RELEASE_DISK_HEAD):
            try:
                download.fetch(f"{origin}/{asset}", scratch / asset, LARGEST_FILE, progress)
            except download.AbsentError:
                if asset != RELEASE_DISK_HEAD:
                    raise
        return _add(scratch, scratch, None, origin)
