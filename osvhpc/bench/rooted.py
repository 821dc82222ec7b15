"""A warm launch with `root=`, and one with `sandbox=true`, beside a plain one. The root holds the
host's own MPI and launcher, so that only the way to the files differs."""

from __future__ import annotations

import glob
import os
import shutil
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from osvhpc.bench import launching
from osvhpc.bench.bed import Bed, Subject, real_mpirun
from osvhpc.bench.figures import Figure
from osvhpc.composer.elf import closure, elf_file, ldcache

_LAUNCHER_PARTS = ("orted", "prterun", "prted", "hydra_pmi_proxy")
_TEXTS = ("share/openmpi/help-*", "share/prte/help-*", "etc/*-mca-params.conf")


def host_files(programs: Mapping[str, str], *, with_launcher: bool = True) -> dict[str, str]:
    """The paths of a root for PROGRAMS, each with its file on the host."""
    found = {ldcache.PATH: ldcache.PATH, **programs}
    if with_launcher:
        launcher = os.path.realpath(real_mpirun())
        prefix = glob.escape(os.path.dirname(folder := os.path.dirname(launcher)))
        paths = [launcher, *filter(None, (shutil.which(n, path=folder) for n in _LAUNCHER_PARTS))]
        paths += [path for text in _TEXTS for path in glob.glob(f"{prefix}/{text}")]
        found |= {path: path for path in (*paths, *glob.glob("/etc/openmpi/*.conf"))}
    plugins: set[str] = set()
    for source in [*found.values()]:
        try:
            members = closure.resolve(os.path.realpath(source), os.environ, "/").members[1:]
        except elf_file.BadElfError:
            continue
        found |= {path: each.real_path for each in members for path in (each.path, each.real_path)}
        plugins |= {os.path.dirname(each.path) for each in members if "mca_" in each.name}
    for folder in plugins if with_launcher else ():  # a launcher has plug-ins that no rank loads
        for part in ("plm", "ras", "rmaps", "odls", "iof", "rtc", "regx", "filem"):
            found |= {path: path for path in glob.glob(f"{glob.escape(folder)}/mca_{part}_*.so")}
    return found


def write_tar(files: Mapping[str, str], target: Path) -> Path:
    """A file that has several paths is at its real one, and the others are links."""
    with tarfile.open(target, "w", dereference=True) as archive:
        for path, source in sorted(files.items()):
            if path == source or source not in files:
                archive.add(source, path)
            else:
                link = tarfile.TarInfo(path)
                link.type, link.linkname = tarfile.SYMTYPE, source
                archive.addfile(link)
    return target


def launch(bed: Bed) -> Iterator[Figure]:
    hello = str(bed.program("hello"))
    root = str(write_tar(host_files({"/usr/bin/hello": hello}), bed.folder / "root.tar"))
    flags = ("--vm", "root=" + root.replace(",", "\\,").replace("+", "\\+"))
    for plain in bed.subjects[1:]:
        if not plain.is_image:
            rooted = Subject(f"{plain.name} with root=", (*plain.flags, *flags))
            confined = Subject(f"{plain.name} in a sandbox", (*plain.flags, "--vm", "sandbox=true"))
            for subject, times in launching.in_turns(bed, [plain, rooted, confined]).items():
                yield Figure(f"warm launch on {plain.name}", "s", subject.name, times)
