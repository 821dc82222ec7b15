"""The stat results that ranks' dynamic loaders will ask for, for runtime/osv/fs/stat_cache.c."""

from __future__ import annotations

import contextlib
import os
import re
import struct
from collections.abc import Iterable

from osvhpc.composer.elf import ldcache
from osvhpc.composer.elf.closure import Closure
from osvhpc.core.filesystem import HOST, FileSystem

_STAT = struct.Struct("<3Q3I4x4q6q24x")
_PLUGIN = re.compile(r"(pmix_)?mca_")  # Open MPI looks at every file beside these
# glibc's loader tries these under each folder that it searches.
_CPU_FOLDERS = ("glibc-hwcaps", "tls", "x86_64", "haswell", "avx512_1")


def _pack(status: os.stat_result) -> bytes:
    times = (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns)
    return _STAT.pack(
        *(status.st_dev, status.st_ino, status.st_nlink, status.st_mode),
        *(status.st_uid, status.st_gid, status.st_rdev),
        *(status.st_size, status.st_blksize, status.st_blocks),
        *(part for time in times for part in divmod(time, 10**9)),
    )


def table(closures: Iterable[Closure], files: FileSystem = HOST) -> bytes:
    present: set[str] = set()
    absent: set[str] = set()
    plugin_folders: set[str] = set()
    for closure in closures:
        present |= {member.path for member in closure.members[1:]} | {ldcache.PATH}
        absent |= closure.not_found
        plugin_folders |= {
            os.path.dirname(m.path) for m in closure.members if _PLUGIN.match(m.name)
        }
    for folder in plugin_folders:
        with contextlib.suppress(OSError):
            present |= {f"{folder}/{name}" for name in files.listdir(folder)}
    for folder in {os.path.dirname(path) for path in absent}:
        absent |= {path for name in _CPU_FOLDERS if not files.lexists(path := f"{folder}/{name}")}
    records = [bytes(_STAT.size) + os.fsencode(path) + b"\0" for path in sorted(absent)]
    for path in sorted(present):
        with contextlib.suppress(OSError):
            records.append(_pack(files.stat(path)) + os.fsencode(path) + b"\0")
    return b"".join(records)
