"""The view and the ranks of a job with `sandbox=true`.

It sees its software, read-only; its working folder and `share=`; and scratch folders of its own.
"""

from __future__ import annotations

import contextlib
import glob
import os
import posixpath
import re
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from osvhpc.composer.check.compatibility import check
from osvhpc.composer.roots.mounted import Mounted
from osvhpc.composer.roots.root_file import USUAL_PATH, Record, RootFile
from osvhpc.core import cache, places
from osvhpc.core.errors import UsageError
from osvhpc.core.files import is_within, write_text
from osvhpc.core.filesystem import HOST
from osvhpc.core.ranks import RankRequest
from osvhpc.guests import launcher_filter, proxy_program, root_ranks, view
from osvhpc.guests.plan import GuestRequest
from osvhpc.guests.view import PASSED, View

_SOFTWARE = ("/usr", "/opt", "/bin", "/sbin", "/lib", "/lib64")
_SETTINGS = ("ld.so.*", "alternatives", "localtime", "os-release", "openmpi*", "pmix*", "python3*")
"""What programs need of the host's /etc."""
_NODE = (
    *(f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom")),
    *("/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu", "/sys/devices/system/node"),
    "/proc/sys/kernel/random/boot_id",  # by which UCX and libfabric tell nodes apart
)
_DESCRIPTORS = "/proc/self/fd"
_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm")
_SESSION = ("PMIX_SERVER_TMPDIR", "OMPI_MCA_orte_tmpdir_base")
_FOR_MPI = ("OMPI_", "OPAL_", "PMIX_", "PRTE_")
_FOR_SRUN = re.compile(
    r"SLURM_(JOB_?ID|STEP_?ID|PROCID|LOCALID|NODEID|NTASKS|NODELIST|MPI_TYPE|STEP_(NUM|TASKS)_\w+)"
)
_SERVER = re.compile(r"tcp4://([0-9.]+):([0-9]+)")


def _frame() -> RootFile:
    """A root with nothing but the host's links, such as /lib, for its software to be bound into."""
    links = {path: os.readlink(path) for path in _SOFTWARE if os.path.islink(path)}

    def make(path: Path) -> None:
        from osvhpc.composer.roots.builder import Builder

        with path.open("w+b") as file:
            frame = Builder(file, 1 << 20)
            for name, target in links.items():
                frame.link(name, target)
            frame.finish(Record("0" * 64, {}, [], []))

    return view.opened(str(cache.cached("frames", links, make)), os.getpid())


def _hosts_software(ranks: Sequence[RankRequest]) -> dict[str, str]:
    """The system's folders, and elsewhere only the files that the programs load."""
    paths = [path for path in _SOFTWARE if os.path.isdir(path) and not os.path.islink(path)]
    paths += [path for pattern in _SETTINGS for path in glob.glob(f"/etc/{pattern}")]
    for rank in {rank.program: rank for rank in ranks if rank.program}.values():
        paths.append(rank.program)
        if loaded := check(rank.program, rank.env, rank.cwd).closure:
            # A program can name any ELF file as its library, such as a core file of the user's.
            libraries = [each for each in loaded.members if each.facts.position_independent]
            paths += [each.path for each in (loaded.program, *libraries)]
    paths = [os.path.normpath(path) for path in paths if os.path.exists(path)]
    outside = [
        p for p in paths if p in _SOFTWARE or not p.startswith(tuple(f"{s}/" for s in _SOFTWARE))
    ]
    return {each: os.path.realpath(p) for p in outside for each in (p, os.path.realpath(p))}


def _require_apart(folder: str) -> None:
    """A job that could write there would have its code run on the host later."""
    guarded = {
        "your home": os.path.expanduser("~"),
        "osvhpc's cache": places.cache(),
        "osvhpc's store": places.store(),
        "osvhpc's settings": places.user_settings(),
        "osvhpc's records": os.path.dirname(places.jobs()),
        "osvhpc's sockets": places.running(),
        "osvhpc itself": os.path.dirname(os.path.dirname(__file__)),
        "osvhpc's Python": sys.prefix,
    }
    for what, path in guarded.items():
        real = os.path.realpath(path)
        is_inside = (
            what.startswith("osvhpc") and is_within(folder, [real]) and real not in _SOFTWARE
        )
        if is_inside or is_within(real, [folder]):
            raise UsageError(
                f"with sandbox=true the job may not have {folder}, which would expose {what}",
                "give the job a folder of its own to work in, and share only what it needs",
            )


def _make_below(top: Path, path: str) -> None:
    """An earlier rank may have left a link on the way, which must not be followed."""
    flags = os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open(top, flags)
    with contextlib.suppress(OSError):
        for name in filter(None, path.split("/")):
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=folder)
            folder, above = os.open(name, flags, dir_fd=folder), folder
            os.close(above)
    os.close(folder)


def _scratch(request: GuestRequest, others: Sequence[str]) -> dict[str, str]:
    """Each scratch folder is a new one in the job's private folder. It leads to the OTHERS."""
    private = request.folder.resolve()
    (top := private.with_name("scratch")).mkdir(0o700, exist_ok=True)
    named = [rank.env.get(name, "") for rank in request.ranks for name in _SESSION]
    paths = {*_SCRATCH, str(request.folder), str(private), *filter(os.path.isabs, named)}
    paths = {os.path.normpath(path) for path in paths if not is_within(path, others)} - {"/"}
    outermost = [p for p in (*paths, str(private.parent)) if not is_within(p, paths - {p})]
    for path in (*paths, *(p if os.path.isdir(p) else os.path.dirname(p) for p in others)):
        if is_within(path, outermost):
            _make_below(top, path)
    return {
        path: f"{top}{path}" for path in outermost if not is_within(path, {*outermost} - {path})
    }


def _etc(request: GuestRequest, root: RootFile) -> Iterator[tuple[str, str]]:
    yield from view.accounts(Mounted(root), request.folder)
    hosts, name = request.folder.resolve() / "root-hosts", request.place.hostname
    write_text(hosts, f"127.0.0.1 localhost\n127.0.0.1 {name or socket.gethostname()}\n")
    yield "/etc/hosts", str(hosts)


def _working_folders(request: GuestRequest) -> list[str]:
    """PBS starts a job's script in the home. That is no fault until a rank starts there."""
    found = [rank.cwd for rank in request.ranks]
    try:
        for folder in found if request.idle else ():
            _require_apart(os.path.realpath(folder))
    except UsageError:
        return []
    return found


def _view(request: GuestRequest, own_root: RootFile | None) -> View:
    root, vm = own_root or _frame(), request.settings.vm
    given = [*vm.share, *_working_folders(request)]
    folders = tuple(sorted({*map(os.path.realpath, given)}))
    for folder in folders:
        _require_apart(folder)
    writable = {
        p: os.path.realpath(p) for p in (*given, *folders) if not is_within(p, {*folders} - {p})
    }
    fixed = {} if own_root else _hosts_software(() if request.idle else request.ranks)
    fixed |= {
        p: os.path.realpath(p)
        for p in (*_NODE, vm.vm_prologue, vm.vm_epilogue)
        if p and os.path.exists(p)
    }
    fixed = {path: source for path, source in fixed.items() if not is_within(path, writable)}
    (hardware := request.folder / "hardware").mkdir(parents=True, exist_ok=True)
    fixed |= {str(hardware): str(hardware.resolve()), _DESCRIPTORS: _DESCRIPTORS}
    writable |= _scratch(request, [*writable, *fixed])
    binds = view.placed(root, fixed | dict(_etc(request, root)) | writable)
    files = Mounted(root, binds) if own_root else HOST
    return View(root, folders, binds, files, frozenset(writable.values()))


def _variables(rank: RankRequest, request: GuestRequest, seen: View) -> dict[str, str]:
    passed = rank.env.get(PASSED, "").split()
    env = {
        name: value
        for name, value in rank.env.items()
        if name in passed or _FOR_SRUN.fullmatch(name) or name.startswith(_FOR_MPI)
    }
    env.pop(PASSED, None)
    for name, usual in (("PATH", USUAL_PATH), ("LD_LIBRARY_PATH", "")):
        visible = [
            folder
            for folder in rank.env.get(name, usual).split(":")
            if folder.startswith("/")
            if is_within(folder, (*_SOFTWARE, *seen.folders))
            or any(posixpath.dirname(path) == folder.rstrip("/") for path in seen.binds)
        ]
        env = {name: ":".join(visible)} | env if visible else env
    if not request.place.number and rank.launched:  # it could not listen on the host
        env["OMPI_MCA_btl"] = "self,vader"
    return {"HOME": rank.cwd, **env}


def _behind_filter(env: Mapping[str, str]) -> tuple[dict[str, str], set[int]]:
    ports = set()

    def redirect(server: re.Match[str]) -> str:
        ports.add(port := launcher_filter.port_for((server[1], int(server[2]))))
        return f"tcp4://127.0.0.1:{port}"

    uris = {n: _SERVER.sub(redirect, v) for n, v in env.items() if n.startswith("PMIX_SERVER_URI")}
    return {**env, **uris}, ports


def confine(request: GuestRequest) -> GuestRequest:
    own_root = view.root_of(request.settings, request.notify)
    seen, ranks, ports = _view(request, own_root), [], set[int]()
    for rank in request.ranks:
        if "PMI_FD" in rank.env or "PMI_PORT" in rank.env:
            raise UsageError(
                "with sandbox=true the launcher must speak PMIx, and this one speaks PMI",
                "use Open MPI's mpirun, or srun --mpi=pmix",
            )
        env, own = _behind_filter(_variables(rank, request, seen))
        ranks.append(rank._replace(env=env, descriptors=[d for d in rank.descriptors if d[0] <= 2]))
        ports |= own
    confined = tuple(ranks)
    if own_root and not request.idle:
        cure = "a sandbox has the host's launcher: load one that suits, or use srun --mpi=pmix"
        confined = root_ranks.adapt(confined, own_root, seen.files, cure)
    seen = seen._replace(launcher_port=min(ports, default=0))
    machine = request.machine._replace(confiner=proxy_program.confiner(request.machine.qemu))
    return replace(request, ranks=confined, view=seen, machine=machine)
