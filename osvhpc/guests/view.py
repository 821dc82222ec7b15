"""What a job sees: its software, and which of the host's folders.

Without `root=` that is all of the host. With it, the software is the root's, and the job's own
folders are bound into it at their own paths. sandbox.py makes a narrower view. The proxies serve a
view to both kinds of guest.
"""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from osvhpc.core import places
from osvhpc.core.config.options import Settings
from osvhpc.core.errors import UsageError
from osvhpc.core.files import is_within, write_text
from osvhpc.core.filesystem import HOST, FileSystem

if TYPE_CHECKING:
    from osvhpc.composer.roots.root_file import RootFile
    from osvhpc.core.ranks import RankRequest

PASSED = "OMPI_SANDBOX_PASSES"
"""The variables that mpirun's -x names. Open MPI carries this one to every node."""
_ALWAYS = ("/dev", "/proc", "/sys", "/tmp", "/var/tmp")
_HOSTS_FILES = ("/etc/hosts", "/etc/resolv.conf", "/etc/localtime")
_SCRATCH = ("TMPDIR", "PMIX_SERVER_TMPDIR", "OMPI_MCA_orte_tmpdir_base")
_SOFTWARE = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc")
_MOUNT_POINTS = ("/home", "/mnt", "/media", "/run", "/var")
_POOL_ENDINGS = ("", ".root", ".sif", ".squashfs", ".sqfs", ".tar", ".tar.gz")
_known_paths: dict[str, str] = {}


class View(NamedTuple):
    root: RootFile | None = None
    folders: tuple[str, ...] = ()
    """The user's: the working folders, the home and `share=`, by their real paths."""
    binds: Mapping[str, str] = {}
    """Paths in the root, and the host's path for each. An empty one gives the root's own again."""
    files: FileSystem = HOST
    """For the planners to read the programs from."""
    writable: frozenset[str] | None = None
    """In a sandbox, the only host paths that the job may change. None without one."""
    launcher_port: int = 0
    """In a sandbox, the only port that the job may connect to."""

    @property
    def mounted(self) -> FileSystem:
        """Unlike FILES, it is exact also in a sandbox with the host's software."""
        if not self.root:
            return HOST
        from osvhpc.composer.roots.mounted import Mounted

        return Mounted(self.root, self.binds)

    @property
    def software(self) -> list[str]:
        """The root's outermost folders that hold its own files, and so never change."""
        tops = [f"/{name}" for name in self.root.names("/")] if self.root else []
        own = [path for path in tops if path not in self.binds and path not in _MOUNT_POINTS]
        own += [
            path for path in ("/usr", "/opt") if self.writable is not None and path in self.binds
        ]
        return own + [path for path, source in self.binds.items() if not source]

    def serves(self, other: View) -> bool:
        """Whether ranks that were planned with OTHER can run with this view. In a sandbox, they
        must not get the folders of earlier ranks."""
        if self.writable is None or other.writable is None:
            needed = [path for path in other.folders if is_within(path, other.binds)]
            return all(is_within(path, self.binds) for path in needed)
        software = [path for path, source in other.binds.items() if source not in other.writable]
        return self.folders == other.folders and all(path in self.binds for path in software)

    @property
    def proxy_options(self) -> tuple[str, ...]:
        found = [f"root={self.root.path}"] if self.root else []
        for path, source in self.binds.items():
            found += [f"bind={path}", f"source={source}"]
            found += [] if self.writable is None else [f"writable={int(source in self.writable)}"]
        if self.writable is not None:
            found += ["sandbox=1", f"launcher_port={self.launcher_port}"]
        return tuple(found)


def _in_pool(name: str, settings: Settings) -> str:
    if os.path.isabs(name) or name.startswith("docker://"):
        return name
    for ending in _POOL_ENDINGS if (pool := settings.cloud.image_pool) else ():
        if os.path.exists(path := f"{pool}/{name}{ending}"):
            return path
    if not settings.site.user_images and "root" in (*settings.asked, *settings.users_defaults):
        raise UsageError(
            f"root={name}: this site allows only the roots of its pool",
            "give the name of one that `vmgr show images` lists",
        )
    return name


@functools.cache
def opened(path: str, _pid: int) -> RootFile:
    """An agent is forked from a front end, and closes the descriptors that it got."""
    from osvhpc.composer.roots.root_file import RootFile

    return RootFile(path)


def root_of(settings: Settings, notify: Callable[[str], None]) -> RootFile | None:
    """It is prepared if need be. A process keeps the root that it found first."""
    if not (name := settings.vm.root):
        return None
    if not os.path.exists(_known_paths.get(name, "")):
        from osvhpc.composer.roots import sources

        _known_paths[name] = sources.named(
            _in_pool(name, settings), settings.cache_size, notify
        ).path
    return opened(_known_paths[name], os.getpid())


def own_entries() -> Iterator[tuple[str, str]]:
    """The user's lines for /etc/passwd and /etc/group, which may come from LDAP or NIS."""
    import grp
    import pwd

    with contextlib.suppress(KeyError):
        yield "/etc/passwd", ":".join(map(str, pwd.getpwuid(os.getuid())))
    with contextlib.suppress(KeyError):
        yield "/etc/group", f"{grp.getgrgid(os.getgid()).gr_name}:x:{os.getgid()}:"


def accounts(bare: FileSystem, folder: Path) -> Iterator[tuple[str, str]]:
    for path, line in own_entries():
        theirs = b""
        with contextlib.suppress(OSError), bare.open(path) as file:
            theirs = file.read(1 << 20)
        copy = folder.resolve() / f"root-{posixpath.basename(path)}"
        write_text(copy, f"{line}\n{os.fsdecode(theirs)}")
        yield path, str(copy)


def _would_hide_software(path: str, bare: FileSystem) -> bool:
    return path in ("/", "/opt", "/var") or (is_within(path, _SOFTWARE) and bare.isdir(path))


def _kept(root: RootFile, binds: Mapping[str, str]) -> dict[str, str]:
    """A conda environment is often in the home, and must still be the root's."""
    path = root.record.environment.get("CONDA_PREFIX", "")
    if not root.find(path or "?") or not is_within(posixpath.dirname(path), binds):
        return {}
    while not os.path.isdir(parent := posixpath.dirname(path)):
        path = parent
    return {path: ""}


def placed(root: RootFile, sources: Mapping[str, str]) -> dict[str, str]:
    """The binds for these paths and their sources. The root's links may lead a path elsewhere."""
    from osvhpc.composer.roots.mounted import Mounted

    bare = Mounted(root)
    binds = {
        posixpath.join(bare.realpath(posixpath.dirname(path)), posixpath.basename(path)): source
        for path, source in sorted(sources.items())
    }
    return binds | _kept(root, binds)


def of(
    root: RootFile | None,
    settings: Settings,
    processes: Sequence[tuple[str, Mapping[str, str]]],
    private: Path | None = None,
) -> View:
    """PROCESSES has each one's working folder and variables. PRIVATE is their guest's folder."""
    implied = [path for cwd, env in processes for path in (cwd, env.get("HOME", ""))]
    implied = [path for path in dict.fromkeys(implied) if os.path.isabs(path)]
    folders = tuple(sorted({*map(os.path.realpath, (*implied, *settings.vm.share))}))
    if not root:
        return View(folders=folders)
    from osvhpc.composer.roots.mounted import Mounted

    if "/" in map(os.path.realpath, settings.vm.share):
        raise UsageError(
            "share=/ would hide all of the root", "name the folders that the job needs"
        )
    bare = Mounted(root)
    implied += {env.get(name, "") for _, env in processes for name in _SCRATCH}
    implied += [*_ALWAYS, places.running()]
    sources = {}
    for given in (*settings.vm.share, *implied):
        if os.path.isabs(given) and os.path.isdir(real := os.path.realpath(given)):
            for path in (real, os.path.normpath(given)):
                if given in settings.vm.share or not _would_hide_software(path, bare):
                    sources[path] = real
    # Below another bind, the host's own links lead the way.
    sources = {p: real for p, real in sources.items() if not is_within(p, {*sources} - {p})}
    files = filter(None, (*_HOSTS_FILES, settings.vm.vm_prologue, settings.vm.vm_epilogue))
    sources |= {path: os.path.realpath(path) for path in files if os.path.isfile(path)}
    sources |= dict(accounts(bare, private)) if private else {}
    binds = placed(root, sources)
    return View(root, folders, binds, Mounted(root, binds))


def of_ranks(
    settings: Settings, ranks: Sequence[RankRequest], private: Path, notify: Callable[[str], None]
) -> View:
    return of(root_of(settings, notify), settings, [(r.cwd, r.env) for r in ranks], private)
