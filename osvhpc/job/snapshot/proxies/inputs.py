"""The files that a saved job relies on, and those that its launcher's output goes to."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.ranks import RankRequest
from osvhpc.job.snapshot import rollback
from osvhpc.job.snapshot.proxies import describing

_OF_THE_NODE = ("/proc/", "/sys/", "/etc/", "/run/", "/var/lib/sss/", "/var/cache/", "/var/db/")
"""Programs read these as they start, and they differ from node to node."""
_QUIET_LOOKS, _LOOK_SECONDS, _MOST_LOOKS = 5, 0.02, 250


def libraries(rank: RankRequest) -> list[str]:
    """An OSv guest reads them from its own disk, so its proxies have not seen them."""
    from osvhpc.composer.elf import closure

    try:
        members = closure.resolve(rank.program, rank.env, rank.cwd).members
    except (OsvhpcError, OSError):  # it is a script, or only its root has it
        return [rank.program] if rank.program else []
    return [member.real_path for member in members]


def stamps(paths: Iterable[str], cwd: str, left_out: Sequence[str]) -> dict[str, rollback.Stamp]:
    """A node's own scratch disk is left out, unless the job works there."""
    scratch = {"/tmp", "/dev/shm", os.environ.get("TMPDIR", "/tmp")}
    with contextlib.suppress(OSError):
        scratch = {each for each in scratch if os.stat(each).st_dev != os.stat(cwd).st_dev}
    skipped = (*_OF_THE_NODE, *left_out, *(os.path.join(each, "") for each in scratch))
    real = {os.path.realpath(path) for path in paths if not path.startswith(skipped)}
    found = ((path, rollback.stamp(path)) for path in real if not path.startswith(skipped))
    return {path: stamp for path, stamp in found if stamp}


def streams_of(pid: int) -> Iterator[tuple[str, Path]]:
    """The plain files that a process's output goes to, each with its link in /proc."""
    for link in (Path(f"/proc/{pid}/fd/{fd}") for fd in (1, 2)):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := link.stat()).st_mode) and status.st_nlink:
                yield os.readlink(link), link


def can_be_cut(path: str, inode: int, writers: Iterable[int]) -> bool:
    """Whether PATH is still the file that it was, and none of WRITERS would leave a hole in it."""
    try:
        links = (link for pid in writers for name, link in streams_of(pid) if name == path)
        flags = (dict(describing.info(link.parts[2], int(link.name)))["flags"] for link in links)
        return os.stat(path).st_ino == inode and all(int(each, 8) & os.O_APPEND for each in flags)
    except OSError:
        return False


def _is_asleep(pid: int) -> bool:
    with contextlib.suppress(OSError):
        threads = Path(f"/proc/{pid}/task").glob("*/stat")
        return all(each.read_bytes().rpartition(b") ")[2].startswith(b"S") for each in threads)
    return True


def _launchers(proxies: Iterable[int], top: int) -> set[int]:
    found = set()
    for pid in proxies:
        with contextlib.suppress(OSError):
            while pid not in (top, 0):
                pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
                found.add(pid)
    return found


def outputs(front_end: int, proxies: Sequence[int]) -> dict[str, tuple[int, int]]:
    """The inode and size of each, once the launcher has passed on all that the frozen PROXIES
    wrote. FRONT_END is the pid of `osvhpc mpirun`, or 0 if that is not on this node."""

    def look(pids: Iterable[int]) -> dict[str, tuple[int, int]]:
        links = dict(each for pid in pids for each in streams_of(pid))
        return {path: (link.stat().st_ino, link.stat().st_size) for path, link in links.items()}

    found, quiet = look([front_end]), 0
    launchers = _launchers(proxies, front_end) if found else ()
    for _ in range(_MOST_LOOKS if found else 0):
        time.sleep(_LOOK_SECONDS)
        before, found = found, look([front_end])
        quiet = quiet + 1 if before == found and all(map(_is_asleep, launchers)) else 0
        if quiet == _QUIET_LOOKS:
            break
    return found | look(proxies)
