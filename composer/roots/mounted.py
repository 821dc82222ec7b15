"""A root with some of the host's paths bound into it, as ranks will see it.

The planners read programs through this. runtime/proxy/root/ follows the same rules for ranks.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Mapping
from typing import BinaryIO

from osvhpc.composer.roots import root_file
from osvhpc.composer.roots.root_file import Entry, RootFile
from osvhpc.core.filesystem import FileSystem

_MOST_LINKS = 40
_BLOCK, _SECTOR, _BILLION = 4096, 512, 10**9
_ON_THE_WAY = Entry(0, 0, 0, 0, 0, stat.S_IFDIR | 0o755, 0, 1)
"""A folder that is there only because something is bound below it."""


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Mounted(FileSystem):
    def __init__(self, root: RootFile, binds: Mapping[str, str] | None = None) -> None:
        """BINDS has paths in the root, and the host's path for each. Where that is empty,
        the root has its own files again."""
        self.root, self.binds, self.name = root, dict(binds or {}), root.record.digest
        self._places: dict[str, Entry | str | None] = {}

    def _place(self, path: str) -> Entry | str | None:
        """The root's entry, or the host's path. No link is on the way to PATH."""
        if path not in self._places:
            above = [each for each in self.binds if f"{path}/".startswith(f"{each}/")]
            source = self.binds.get(bound := max(above, key=len, default=""))
            found = source + path[len(bound) :] if source else self.root.find(path or "/")
            if not (isinstance(found, str) or (found and stat.S_ISDIR(found.mode))):
                leads_on = any(each.startswith(f"{path}/") for each in self.binds)
                found = _ON_THE_WAY if leads_on else found
            self._places[path] = found
        return self._places[path]

    def _target(self, path: str) -> str | None:
        if isinstance(place := self._place(path), str):
            return os.readlink(place) if os.path.islink(place) else None
        return self.root.target(place) if place and stat.S_ISLNK(place.mode) else None

    def _resolve(self, path: str, *, follow: bool = True) -> str:
        here, links, pending = "", 0, path.split("/")[::-1]
        while pending:
            name = pending.pop()
            if name == "..":
                here = here.rpartition("/")[0]
            elif name not in ("", "."):
                target = self._target(f"{here}/{name}") if pending or follow else None
                if target is None:
                    here = f"{here}/{name}"
                    continue
                if (links := links + 1) > _MOST_LINKS:
                    raise _error(errno.ELOOP, path)
                pending += target.split("/")[::-1]
                here = "" if target.startswith("/") else here
        return here

    def locate(self, path: str, *, follow: bool = True) -> Entry | str:
        """The root's entry, or the host's path."""
        if not (place := self._place(self._resolve(path, follow=follow))):
            raise _error(errno.ENOENT, path)
        return place

    def realpath(self, path: str) -> str:
        try:
            return self._resolve(path) or "/"
        except OSError:
            return path

    def stat(self, path: str, *, follow: bool = True) -> os.stat_result:
        if isinstance(found := self.locate(path, follow=follow), str):
            return os.lstat(found)
        times = (found.modified, found.modified, self.root.stamp)
        who = (found.inode, root_file.DEVICE, found.links, os.getuid(), os.getgid())
        more = {f"st_{n}time_ns": time * _BILLION for n, time in zip("amc", times, strict=True)}
        more |= {"st_blksize": _BLOCK, "st_blocks": -(-found.size // _SECTOR), "st_rdev": 0}
        return os.stat_result((found.mode, *who, found.size, *times), more)

    def listdir(self, path: str) -> list[str]:
        if isinstance(found := self.locate(path), str):
            return os.listdir(found)
        if not stat.S_ISDIR(found.mode):
            raise _error(errno.ENOTDIR, path)
        start = f"{self._resolve(path)}/"
        bound = {p[len(start) :].partition("/")[0] for p in self.binds if p.startswith(start)}
        return sorted({*self.root.names(start), *bound})

    def open(self, path: str) -> BinaryIO:
        if isinstance(found := self.locate(path), str):
            return open(found, "rb")
        if not stat.S_ISREG(found.mode):
            raise _error(errno.EISDIR, path)
        return self.root.open(found)

    def access(self, path: str, mode: int) -> bool:
        try:
            found = self.locate(path)
        except OSError:
            return False
        if isinstance(found, str):
            return os.access(found, mode)
        return not mode & os.W_OK and found.mode >> 6 & mode == mode

    def host_path(self, path: str) -> str | None:
        return place if isinstance(place := self._place(self.realpath(path)), str) else None
