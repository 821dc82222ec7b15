"""The files that a program will see: the host's, or in a subclass those of another root."""

from __future__ import annotations

import fnmatch
import os
import stat
from typing import BinaryIO

from osvhpc.core.files import Identity


class FileSystem:
    """Its methods are those of `os` and `os.path`. A subclass replaces the first six."""

    name = ""
    """Tells it from other roots, in the keys of caches."""

    def stat(self, path: str, *, follow: bool = True) -> os.stat_result:
        return os.stat(path, follow_symlinks=follow)

    def realpath(self, path: str) -> str:
        return os.path.realpath(path)

    def listdir(self, path: str) -> list[str]:
        return os.listdir(path)

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def access(self, path: str, mode: int) -> bool:
        return os.access(path, mode)

    def host_path(self, path: str) -> str | None:
        """Where the host has the file, if it has."""
        return path

    def __repr__(self) -> str:
        return f"FileSystem({self.name})"

    def _type(self, path: str, *, follow: bool = True) -> int:
        try:
            return stat.S_IFMT(self.stat(path, follow=follow).st_mode)
        except (OSError, ValueError):
            return 0

    def isfile(self, path: str) -> bool:
        return self._type(path) == stat.S_IFREG

    def isdir(self, path: str) -> bool:
        return self._type(path) == stat.S_IFDIR

    def exists(self, path: str) -> bool:
        return bool(self._type(path))

    def lexists(self, path: str) -> bool:
        return bool(self._type(path, follow=False))

    def identity(self, path: str) -> Identity:
        status = self.stat(path)
        return Identity(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def matching(self, folder: str, pattern: str) -> list[str]:
        """The paths from FOLDER on that fit PATTERN, in which only the last name has wildcards."""
        folder, last = os.path.split(os.path.join(folder, pattern))
        try:
            return [f"{folder}/{n}" for n in sorted(fnmatch.filter(self.listdir(folder), last))]
        except OSError:
            return []


HOST = FileSystem()
