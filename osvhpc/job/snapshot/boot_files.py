"""A save has its own copies of the kernel and the read-only disks, since caches are pruned and
osvhpc is upgraded. Each is copied once, and later saves share it by a hard link."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from osvhpc.job.snapshot import state_files
from osvhpc.job.snapshot.state_files import Files
from osvhpc.vm.spec import MachineSpec

_KEPT = "kept-"


def _with_paths(spec: MachineSpec, new: Callable[[str, Path], Path]) -> MachineSpec:
    """NEW gets each file's key among a guest's files, and its path."""
    boot = spec.boot and spec.boot._replace(
        kernel=new("kernel", spec.boot.kernel),
        initramfs=spec.boot.initramfs and new("initramfs", spec.boot.initramfs),
    )
    disks = (disk._replace(path=new(f"disk{n}", disk.path)) for n, disk in enumerate(spec.disks))
    late = (path and str(new(f"late{n}", Path(path))) for n, path in enumerate(spec.late_disks))
    return spec._replace(boot=boot, disks=tuple(disks), late_disks=tuple(late))


def _keep(source: Path, stem: Path, earlier: Path | None) -> Path:
    """The copy's name has a mark of its source, and then its SHA-256."""
    real = Path(os.path.realpath(source))
    is_kept = real.name.startswith(_KEPT)
    mark = real.name.partition(".")[0] if is_kept else f"{_KEPT}{zlib.crc32(bytes(real)):08x}"
    for folder in filter(None, (stem.parent, earlier)):
        for copy in folder.glob(f"{mark}.*"):
            with contextlib.suppress(OSError):
                with contextlib.suppress(FileExistsError):
                    os.link(copy, stem.with_name(copy.name))
                return stem.with_name(copy.name)
    digest = state_files.store_copy(source, partial := stem.with_suffix(".partial"))["sha256"]
    return partial.replace(stem.with_name(f"{mark}.{digest}"))


def keep(spec: MachineSpec, stem: Path, earlier: Path | None) -> Files:
    files: Files = {}

    def one(key: str, path: Path) -> Path:
        copy = _keep(path, stem, earlier)
        files[key] = {"name": copy.name, "size": copy.stat().st_size, "sha256": copy.suffix[1:]}
        return path

    _with_paths(spec, one)
    return files


def in_use(
    spec: MachineSpec, files: Files, folder: Path, closing: contextlib.ExitStack
) -> MachineSpec:
    """SPEC with a save's copies, by paths that hold until CLOSING even if that save is pruned."""

    def one(key: str, _: Path) -> Path:
        file = closing.enter_context((folder / files[key]["name"]).open("rb"))
        return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")

    return _with_paths(spec, one)
