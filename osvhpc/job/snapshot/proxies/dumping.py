"""Takes the state of a node's frozen proxies, once their guests have stopped."""

from __future__ import annotations

import contextlib
import fcntl
import os
import resource
import select
import socket
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from osvhpc.core.errors import OsvhpcError
from osvhpc.guests import freezer
from osvhpc.job.node.launches import Past
from osvhpc.job.node.proxies import RankProxy
from osvhpc.job.protocol.snapshot import NotYetError
from osvhpc.job.snapshot.launcher import attaching
from osvhpc.job.snapshot.proxies import describing, inputs, outputs, private_files, transcripts
from osvhpc.job.snapshot.proxies.frozen import Dump, FrozenProxy, FrozenTree
from osvhpc.job.state import saved_ranks as saved

LIMITS = range(16)
_NULL_AND_KIN = 1  # the major number of /dev/null
_ESTRANGED = 1 << 62  # as in runtime/proxy/aliases.c
Store = Callable[[Path, int], str]


class Served(NamedTuple):
    """A serial port, and the proxies behind it."""

    guest: int
    port: int
    end: socket.socket | None
    """QEMU's end of its connection."""
    tree: FrozenTree
    proxy: RankProxy | None
    """None for a file proxy."""

    @property
    def name(self) -> str:
        return f"rank {self.proxy.rank.world_rank}" if self.proxy else "a rank"


@contextlib.contextmanager
def naming(served: Served) -> Iterator[None]:
    """The block's errors speak of "it"."""
    try:
        yield
    except OsvhpcError as error:
        error.message = f"{served.name}: {error.message}"
        raise


def _umask(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_bytes()
    return int(status.partition(b"\nUmask:")[2].split()[0], 8)


def _is_closed(end: socket.socket | None) -> bool:
    if not end or end.fileno() < 0:
        return True
    (waiting := select.poll()).register(end, select.POLLHUP)
    return bool(waiting.poll(0))


class Dumper:
    """Its steps are `take`, and then, once every node has taken that step, `describe`."""

    def __init__(self, ports: Sequence[Served], past: Past, closing: contextlib.ExitStack) -> None:
        self._ports, self._past, self._closing = ports, past, closing
        self._dumps: list[dict[FrozenProxy, Dump]] = []
        self._switches: list[saved.Switch | None] = []
        self.launcher_sockets: list[tuple[saved.Conversation, socket.socket]] = []
        """Copies of the ranks' connections, for the caller to close."""

    def take(self) -> None:
        """It also brings what the ranks have written to the disk, where a later job finds it."""
        for served in self._ports:
            with naming(served):
                self._switches.append(served.tree.switch())
                proxies = served.tree.proxies.values()
                self._dumps.append({proxy: proxy.dump(self._closing) for proxy in proxies})
        for fd in (
            f for t in self._dumps for dump in t.values() for f in dump.descriptors.values()
        ):
            status, writes = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            if stat.S_ISREG(status.st_mode) and status.st_nlink and status.st_blocks and writes:
                os.fsync(fd)

    def _known(self, status: os.stat_result) -> saved.Identity:
        device, inode = identity = status.st_dev, status.st_ino
        if identity in self._past.files:
            return self._past.files[identity]
        return (device, inode ^ _ESTRANGED) if identity in self._past.files.values() else identity

    def _target(self, served: Served, dump: Dump, number: int, targets: describing.Targets) -> int:
        if number == dump.launcher_socket:
            return targets.add(saved.ToLauncher())
        status = os.fstat(fd := dump.descriptors[number])
        given = served.proxy.rank.descriptors if served.proxy else []
        fitting = [each[0] for each in given if each[3:] == (status.st_dev, status.st_ino)]
        # A file that the rank has opened by its name has an offset of its own.
        is_stream = not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode)
        if number in fitting or (
            fitting and is_stream and os.major(status.st_rdev) != _NULL_AND_KIN
        ):
            return targets.add(saved.Inherited(number if number in fitting else fitting[0]))
        return targets.index_of(fd)

    def _proxies(
        self, served: Served, dumps: dict[FrozenProxy, Dump], targets: describing.Targets
    ) -> tuple[list[saved.Proxy], list[saved.OpenFile]]:
        proxies, files = [], list[saved.OpenFile]()
        seen: dict[saved.Identity, list[tuple[int, int]]] = {}
        for proxy, dump in dumps.items():
            pid, numbers, own_locks = proxy.pid, {}, list[tuple[int, saved.Lock]]()
            for number, fd in dump.descriptors.items():
                locks, identity = describing.locks(pid, number), self._known(os.fstat(fd))
                own_locks += [(number, lock) for lock in locks if lock.kind == "POSIX"]
                alike = seen.setdefault(identity, [])
                same = (i for other, i in alike if describing.is_same_description(fd, other))
                if (index := next(same, None)) is None:
                    alike.append((fd, index := len(files)))
                    target = self._target(served, dump, number, targets)
                    position = int(dict(describing.info("self", fd))["pos"])
                    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
                    shared = [lock for lock in locks if lock.kind != "POSIX"]
                    files.append(saved.OpenFile(target, flags, position, identity, shared))
                numbers[number] = index
            proxies.append(
                saved.Proxy(
                    proxy.channel,
                    self._past.pids.get(pid, pid),
                    dump.cwd,
                    _umask(pid),
                    [resource.prlimit(pid, kind)[0] for kind in LIMITS],
                    dump.calls,
                    dump.changes,
                    numbers,
                    own_locks,
                )
            )
        return sorted(proxies, key=lambda each: each.channel), files

    def _rank(
        self, proxy: RankProxy, dumps: dict[FrozenProxy, Dump], notes: transcripts.Transcript
    ) -> saved.Rank:
        rank = proxy.rank
        env = self._past.launcher_envs.get(rank.world_rank)
        if env is None:
            env = {n: v for n, v in rank.env.items() if n.startswith(("PMIX_", "PMI_"))}
        sockets = (dump.descriptors.get(dump.launcher_socket) for dump in dumps.values())
        fd, said = next((each for each in sockets if each is not None), None), None
        if notes.has_connected or freezer.pmi_socket(env) is not None:
            unread = b"" if fd is None else describing.unread(fd)
            said = attaching.vetted(
                saved.Conversation(
                    "pmix" if notes.has_connected else "pmi", notes.sent, notes.received, unread
                )
            )
            if fd is not None and said.sent:
                self.launcher_sockets.append((said, socket.socket(fileno=os.dup(fd))))
        status = None if dumps else proxy.status
        held = outputs.held_lines(rank, notes) if dumps else (b"", b"")
        return saved.Rank(rank.world_rank, rank.argv, env, said, notes.input_bytes, status, held)

    def describe(self, store: Store, launcher: int, programs: set[str]) -> saved.Host:
        """PROGRAMS are the ranks' own files and their libraries."""
        notes = []
        for served in self._ports:
            with naming(served):
                notes.append(transcripts.read(served.tree.freezer))
        peers = {one: other for each in notes for one, other in each.peers.items()}
        targets, trees = describing.Targets(peers, store), []
        for served, dumps, switch, noted in zip(
            self._ports, self._dumps, self._switches, notes, strict=True
        ):
            with naming(served):
                if 0 not in served.tree.proxies and not _is_closed(served.end):
                    raise NotYetError("it has ended, and some of its processes have not")
                rank = self._rank(served.proxy, dumps, noted) if served.proxy else None
                proxies, files = self._proxies(served, dumps, targets)
                waiting = describing.unread(served.end.fileno()) if dumps and served.end else b""
            trees.append(
                saved.Tree(served.guest, served.port, rank, proxies, files, switch, waiting)
            )
        targets.match_sockets()
        opened = {each.path for each in targets.all if isinstance(each, saved.Named)}
        read = programs.union(opened, *(each.files for each in notes))
        ranks = [served.proxy for served in self._ports if served.proxy]
        printed = outputs.collect(launcher, [e.rank.pid for e in ranks if not e.done], store)
        cwd = ranks[0].rank.cwd if ranks else "/tmp"
        folder, session = self._past.folder, self._past.session
        private = private_files.prefixes(folder, session)
        own = (path for path in opened if path.startswith(tuple(private)))
        return saved.Host(
            trees,
            targets.all,
            folder,
            session,
            list(private_files.collect(folder, own, store)),
            {
                path: stamp
                for path, stamp in inputs.stamps(read, cwd, private).items()
                if path not in printed
            },
            printed,
        )
