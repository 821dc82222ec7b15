"""Root folders, and conda environments."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from osvhpc.composer.elf import closure, ldcache
from osvhpc.composer.roots.builder import MOST_ENTRIES, Builder
from osvhpc.composer.roots.root_file import UnfitError
from osvhpc.core.files import Identity
from osvhpc.packages.mpm.manifest import Notify, silent

_BLOCK = 1 << 18
_KERNELS = ("/dev", "/proc", "/sys")
# What conda's packages expect of the system.
_FROM_HOST = (
    *("libc.so.6", "libm.so.6", "libmvec.so.1", "libdl.so.2", "libpthread.so.0", "librt.so.1"),
    *("libutil.so.1", "libresolv.so.2", "libanl.so.1", "libnss_files.so.2", "libgcc_s.so.1"),
)
_FOR_SCRIPTS = ("sh", "bash", "env", "cat", "grep", "sed", "dirname", "readlink", "uname")
_HOST_PROGRAMS = [f"{folder}/{name}" for folder in ("/bin", "/usr/bin") for name in _FOR_SCRIPTS]


def _walk(top: Path, *, is_scratch: bool = False) -> Iterator[tuple[str, os.stat_result]]:
    """Paths from TOP on. In a scratch copy, it first gives the user the right to read each."""
    pending, count = [""], 0
    if is_scratch:
        top.chmod(0o700)
    while pending:
        folder = pending.pop()
        try:
            names = sorted(os.listdir(f"{top}{folder}"))
        except PermissionError:
            if not folder:
                raise
            continue
        for name in names:
            status = os.lstat(f"{top}{(path := f'{folder}/{name}')}")
            needed = {stat.S_IFDIR: 0o700, stat.S_IFREG: 0o400}.get(stat.S_IFMT(status.st_mode), 0)
            if is_scratch and needed & ~status.st_mode:
                os.chmod(f"{top}{path}", status.st_mode | needed)
            if (count := count + 1) > MOST_ENTRIES:
                raise UnfitError(f"it has more than {MOST_ENTRIES:,} entries")
            yield path, status
            if stat.S_ISDIR(status.st_mode) and path not in _KERNELS:
                pending.append(path)


def _blocks(path: str) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        before = Identity.of(file.fileno())
        before.settle()
        while block := file.read(_BLOCK):
            yield block
        if Identity.of(file.fileno()) != before:
            raise UnfitError(f"{path} changed while it was being read", "try again")


def is_conda(top: Path) -> bool:
    return (top / "conda-meta").is_dir()


def _host_files() -> dict[str, str]:
    """The host's glibc and a few tools: each path that is looked for, and its real path."""
    known = ldcache.read()
    found = {known[name]: os.path.realpath(known[name]) for name in _FROM_HOST if name in known}
    programs = {path: os.path.realpath(path) for path in _HOST_PROGRAMS if os.path.exists(path)}
    for program in sorted({*programs.values()}):
        found |= {each.path: each.real_path for each in closure.resolve(program, {}, "/").members}
    return found | programs


def digest(top: Path) -> str:
    """It changes whenever a file below TOP does, and needs none of them read."""
    total = hashlib.sha256()
    for path, status in _walk(top):
        times = (status.st_mtime_ns, status.st_ctime_ns)
        total.update(ascii((path, status.st_ino, status.st_size, times)).encode())
    if is_conda(top):
        host = [(path, Identity.of(real)) for path, real in _host_files().items()]
        total.update(ascii((str(top), host)).encode())
    return total.hexdigest()


def add_file(root: Builder, path: str, source: str) -> None:
    status = os.stat(source)
    root.file(path, status.st_mode, status.st_mtime, _blocks(source))


def add(
    top: Path, root: Builder, notify: Notify = silent, *, at: str = "", is_scratch: bool = False
) -> None:
    """What the user may not read is left out, as they could not read it after a chroot either."""
    first_names: dict[tuple[int, int], str] = {}
    unreadable = []
    for name, status in _walk(top, is_scratch=is_scratch):
        path, source, mode = at + name, f"{top}{name}", status.st_mode
        if stat.S_ISLNK(mode):
            root.link(path, os.readlink(source), status.st_mtime)
        elif not os.access(source, os.R_OK):
            unreadable.append(name)
        elif stat.S_ISDIR(mode):
            root.folder(path, mode, status.st_mtime)
        elif first := first_names.get((status.st_dev, status.st_ino)):
            root.hard_link(path, first)
        elif stat.S_ISREG(mode):
            root.file(path, mode, status.st_mtime, _blocks(source))
            if status.st_nlink > 1:
                first_names[status.st_dev, status.st_ino] = path
    if unreadable:
        notify(f"{len(unreadable)} of the files in {top} are unreadable, such as {unreadable[0]}")


def add_conda(top: Path, root: Builder, notify: Notify) -> dict[str, str]:
    """It keeps its path, which conda has written into its files. Gives its variables."""
    add(top, root, notify, at=str(top))
    hosts = _host_files()
    for real in sorted({*hosts.values()}):
        add_file(root, real, real)
    for path in sorted(hosts.keys() - hosts.values()):
        root.link(path, hosts[path])
    return {"PATH": f"{top}/bin:/usr/bin:/bin", "CONDA_PREFIX": str(top)}
