"""The files that a launch's output goes to. The launcher writes them, so no journal has them.

A restore cuts such a file back. If the shell has emptied it, as `>log` does, the restore prints its
old contents again.
"""

from __future__ import annotations

import contextlib
import os
import re
import select
import stat
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from osvhpc.core.ranks import RankRequest
from osvhpc.job.protocol import rendezvous
from osvhpc.job.protocol.snapshot import NotYetError
from osvhpc.job.snapshot.proxies import describing
from osvhpc.job.snapshot.proxies.transcripts import Transcript
from osvhpc.job.state.saved_ranks import Output

_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "prterun", "prte", "mpiexec.hydra")
_QUIET_LOOKS, _LOOK_SECONDS, _MOST_LOOKS = 5, 0.02, 250
_TAIL = 4096
_SLURMS_PIECE = 1024
"""It passes a longer line on in pieces of this size."""
_RAW = re.compile(rb"\0--?output[=\0][^\0]*\braw\b", re.IGNORECASE)
_TCP, _LISTENS = (Path("/proc/net/tcp"), Path("/proc/net/tcp6")), "0A"


def launcher_of(job: str) -> int:
    """The pid of a persistent job's mpirun, or 0 unless there is exactly one on this node."""
    found, mark = [], os.fsencode(f"{rendezvous.JOB}={job}")
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_launcher = os.fsdecode((process / "comm").read_bytes()).strip() in _LAUNCHERS
            if is_launcher and mark in (process / "environ").read_bytes().split(b"\0"):
                found.append(int(process.name))
    return found[0] if len(found) == 1 else 0


def _srun_port(rank: RankRequest) -> int:
    """The one that its srun listens on, or 0 if another launcher has started it."""
    port = rank.env.get("SLURM_SRUN_COMM_PORT", "")
    is_mpiruns = "OMPI_COMM_WORLD_RANK" in rank.env or "MPI_LOCALNRANKS" in rank.env
    return int(port) if rank.launched and port.isdecimal() and not is_mpiruns else 0


def srun_of(rank: RankRequest) -> int:
    """The pid of the srun that has started RANK, or 0 unless that runs on this node."""
    if not (port := _srun_port(rank)):
        return 0
    rows = (
        row.split() for table in _TCP if table.exists() for row in table.read_text().splitlines()
    )
    listening = (row for row in rows if row[1].endswith(f":{port:04X}") and row[3] == _LISTENS)
    sockets = {f"socket:[{row[9]}]" for row in listening}
    for process in Path("/proc").glob("[0-9]*") if sockets else ():
        with contextlib.suppress(OSError):
            is_srun = (process / "comm").read_bytes() == b"srun\n"
            if is_srun and not sockets.isdisjoint(map(os.readlink, (process / "fd").iterdir())):
                return int(process.name)
    return 0


def held_lines(rank: RankRequest, notes: Transcript) -> tuple[bytes, bytes]:
    """What RANK's launcher holds back of its stdout and stderr, until the lines are finished."""
    if rank.launched and "PRTE_LAUNCHED" in rank.env:
        if notes.has_long_line:
            raise NotYetError("its launcher is holding back a long line of output")
        return notes.lines
    # With `srun --unbuffered`, stdout is a terminal.
    is_piped = any(fd == 1 and stat.S_ISFIFO(mode) for fd, _, mode, _, _ in rank.descriptors)
    if is_piped and _srun_port(rank):
        stdout, stderr = (line[len(line) - len(line) % _SLURMS_PIECE :] for line in notes.lines)
        return stdout, stderr
    return b"", b""


def is_raw(launcher: int) -> bool:
    """Whether the options of Open MPI 5's mpirun say to hold no line back."""
    with contextlib.suppress(OSError):
        return bool(_RAW.search(Path(f"/proc/{launcher}/cmdline").read_bytes()))
    return False


def streams_of(pids: Iterable[int]) -> Iterator[tuple[str, Path]]:
    """The plain files that the processes' output goes to, each with its link in /proc."""
    for link in (Path(f"/proc/{pid}/fd/{fd}") for pid in pids for fd in (1, 2)):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := link.stat()).st_mode) and status.st_nlink:
                yield os.readlink(link), link


def _is_asleep(pid: int) -> bool:
    with contextlib.suppress(OSError):
        threads = Path(f"/proc/{pid}/task").glob("*/stat")
        return all(each.read_bytes().rpartition(b") ")[2].startswith(b"S") for each in threads)
    return True


def _ancestors(proxies: Iterable[int], top: int) -> set[int]:
    """Those between the proxies and TOP, and TOP."""
    found = {top}
    for pid in proxies:
        line = [pid]
        with contextlib.suppress(OSError):
            while line[-1] != top:
                text = Path(f"/proc/{line[-1]}/stat").read_bytes()
                line.append(int(text.rpartition(b")")[2].split()[1]))
            found.update(line[1:])
    return found


def _tail(path: str | Path, size: int) -> int:
    with open(path, "rb", buffering=0) as file:
        return zlib.crc32(os.pread(file.fileno(), min(size, _TAIL), max(size - _TAIL, 0)))


def collect(
    launcher: int, proxies: Sequence[int], store: Callable[[Path, int], str]
) -> dict[str, Output]:
    """It waits until the LAUNCHER has passed on all that the frozen PROXIES have written."""
    links, quiet = dict(streams_of([launcher])), 0
    carriers, sizes = _ancestors(proxies, launcher) if links else (), list[int]()
    for _ in range(_MOST_LOOKS if links else 0):
        before, sizes = sizes, [link.stat().st_size for link in links.values()]
        quiet = quiet + 1 if before == sizes and all(map(_is_asleep, carriers)) else 0
        if quiet == _QUIET_LOOKS:
            break
        time.sleep(_LOOK_SECONDS)
    found = {}
    for path, link in (links | dict(streams_of(proxies))).items():
        with contextlib.suppress(PermissionError):
            size = link.stat().st_size
            found[path] = Output(size, _tail(link, size), store(link, size) if size else "")
    return found


def can_be_cut(path: str, output: Output, writers: Iterable[int]) -> bool:
    """Whether PATH still starts as it did, and none of WRITERS would leave a hole in it."""
    try:
        links = (link for name, link in streams_of(writers) if name == path)
        flags = (dict(describing.info(link.parts[2], int(link.name)))["flags"] for link in links)
        appends = all(int(each, 8) & os.O_APPEND for each in flags)
        return appends and _tail(path, output.size) == output.tail
    except OSError:
        return False


def write_all(fd: int, data: bytes) -> None:
    """FD is a rank's, and so may be one that does not block."""
    (waiting := select.poll()).register(fd, select.POLLOUT)
    while data and waiting.poll():
        with contextlib.suppress(BlockingIOError):
            data = data[os.write(fd, data) :]


def print_again(
    outputs: Mapping[str, Output],
    writers: Iterable[int],
    stdout: int,
    load: Callable[[Path, int, str], None],
) -> bool:
    """Whether the output is then as at the save. STDOUT is the first rank's, and leads to that of
    one of the WRITERS."""
    for path, link in streams_of(writers):
        output, size = outputs.get(path), link.stat().st_size
        if link.name != "1" or not output or size > output.size:
            continue
        if size == output.size:
            return _tail(link, size) == output.tail
        with tempfile.TemporaryFile(dir=os.path.dirname(path)) as copy:
            load(name := Path(f"/proc/self/fd/{copy.fileno()}"), output.size, output.index)
            was_cut_short = _tail(link, size) == _tail(name, size)  # as an earlier restore may be
            for done in range(size * was_cut_short, output.size, _TAIL):
                write_all(stdout, os.pread(copy.fileno(), _TAIL, done))
        return True
    return False
