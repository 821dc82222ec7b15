"""Gives a node's new, frozen proxies the state of those that were saved."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import select
import socket
import stat
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.guests import freezer
from osvhpc.job.node.launches import Past
from osvhpc.job.node.proxies import RankProxy
from osvhpc.job.snapshot.launcher import attaching, pmi, pmix
from osvhpc.job.snapshot.proxies import outputs, private_files, reopening, transcripts
from osvhpc.job.snapshot.proxies.frozen import FrozenProxy, FrozenTree
from osvhpc.job.state import saved_ranks as saved

_FILE_ALIAS, _PROCESS_ALIAS = struct.Struct("<4Q"), struct.Struct("<2I")  # as in proxy/saving.h
_INPUT_SECONDS = 20
_MARKING = re.compile("_MCA_.*(tag|timestamp|xml)_output")
_BLOCK = 1 << 20
Load = Callable[[Path, int, str], None]


class Successor(NamedTuple):
    old: saved.Tree
    tree: FrozenTree
    proxy: RankProxy | None
    """None for a file proxy."""


class Attachment(NamedTuple):
    """A rank's connection to its launcher, for the agent to carry."""

    translator: attaching.Translator
    connection: socket.socket


def _skip_input(fd: int, rank: saved.Rank, position: int) -> None:
    """The new launcher gives the rank its input from the start."""
    mode, left = os.fstat(fd).st_mode, rank.input_bytes
    if stat.S_ISREG(mode):
        left = max(position - os.fstat(fd).st_size, 0)
        os.lseek(fd, position, os.SEEK_SET)
    elif stat.S_ISCHR(mode):
        left = 0 if os.isatty(fd) or os.read(fd, 1) else left
    else:
        (waiting := select.poll()).register(fd, select.POLLIN)
        while (
            left
            and waiting.poll(_INPUT_SECONDS * 1000)
            and (data := os.read(fd, min(left, _BLOCK)))
        ):
            left -= len(data)
    if left:
        raise UsageError(
            f"rank {rank.number} had read {max(rank.input_bytes, position)} bytes of its standard "
            "input, and now gets fewer",
            "give it the same input again, from the start",
        )


class Loader:
    """`prepare` changes none of the job's files. `load` follows their rollback."""

    def __init__(
        self, host: saved.Host, successors: Sequence[Successor], closing: contextlib.ExitStack
    ) -> None:
        self._host, self._successors, self._closing = host, successors, closing
        self._given: list[dict[int, int]] = []
        """For each tree, what its first proxy has inherited."""
        self._launcher_sockets: list[int] = []
        self.attachments: dict[int, Attachment] = {}
        """By the indexes of their successors."""

    def _attach(self, rank: saved.Rank, proxy: RankProxy, given: dict[int, int]) -> int:
        """Gives the rank's end of its new connection."""
        said, env = rank.conversation, proxy.rank.env
        assert said
        translator: attaching.Translator
        if said.protocol == "pmix" and freezer.pmix_server(env):
            translator = pmix.Translator(said, rank.launcher_env, env)
        elif said.protocol == "pmi" and (number := freezer.pmi_socket(env)) in given:
            translator = pmi.Translator(said, socket.socket(fileno=os.dup(given[number])))
        else:
            raise UsageError(
                f"the saved ranks speak {said.protocol.upper().replace('X', 'x')}, "
                "and this launcher does not",
                "use the launcher that the job had, or srun with the same --mpi",
            )
        ours, its = socket.socketpair()
        reopening.fill(ours, said.unread)
        self.attachments[len(self._launcher_sockets)] = Attachment(translator, ours)
        return self._closing.enter_context(its).fileno()

    def prepare(self) -> None:
        for old, tree, proxy in self._successors:
            tree.gather()
            self._given.append(given := tree.proxies[0].dump(self._closing).descriptors)
            rank = old.rank if old.rank and old.rank.conversation else None
            self._launcher_sockets.append(
                self._attach(rank, proxy, given) if rank and proxy else -1
            )
            streams = {
                target.number: file
                for file in old.files
                if isinstance(target := self._host.targets[file.target], saved.Inherited)
            }
            for number in streams.keys() - given.keys():
                raise UsageError(
                    f"the saved job was given descriptor {number}, and this one is not",
                    "start it as before, with restore= added",
                )
            if old.rank and 0 in streams and old.rank.input_bytes + streams[0].position:
                _skip_input(given[0], old.rank, streams[0].position)

    def first_stdout(self) -> int | None:
        """That of rank 0, unless its launcher would mark each line."""
        for (old, _, proxy), given in zip(self._successors, self._given, strict=True):
            if proxy and old.rank and not old.rank.number:
                is_labelled = proxy.rank.env.get("SLURM_LABELIO", "0") != "0"
                is_marked = is_labelled or any(map(_MARKING.search, proxy.rank.env))
                return None if is_marked else given.get(1)
        return None

    def _begin_lines(self, index: int) -> tuple[bytes, bytes]:
        """Prints the lines that the old launcher was holding back, and gives them."""
        rank, given = self._successors[index].old.rank, self._given[index]
        lines = rank.held_lines if rank else (b"", b"")
        for number, line in enumerate(lines, start=1):
            if number in given:
                outputs.write_all(given[number], line)
        return lines

    def _multiply(self, old: saved.Tree, tree: FrozenTree) -> None:
        if old.switch:
            first = tree.proxies[0]
            first.order("switch", old.switch.calling, old.switch.answering, old.switch.unread)
            for proxy in old.proxies[1:]:
                first.order("child", proxy.channel)
            first.has_switch = True
            tree.gather()

    def _open(self, index: int, file: saved.OpenFile, reopener: reopening.Reopener) -> int:
        match self._host.targets[file.target]:
            case saved.Inherited(number):
                fd = self._given[index][number]
            case saved.ToLauncher():
                fd = self._launcher_sockets[index]
            case _:
                return reopener.open(file)
        os.set_blocking(fd, not file.flags & os.O_NONBLOCK)
        return fd

    def _fill(
        self, new: FrozenProxy, old: saved.Proxy, tree: saved.Tree, fds: list[int], past: Past
    ) -> None:
        targets = {n: self._host.targets[tree.files[i].target] for n, i in old.descriptors.items()}
        launcher = [n for n, target in targets.items() if isinstance(target, saved.ToLauncher)]
        files = b"".join(_FILE_ALIAS.pack(*now, *known) for now, known in past.files.items())
        pids = b"".join(_PROCESS_ALIAS.pack(*pair) for pair in past.pids.items())
        state = old.calls, old.changes, max(launcher, default=-1), old.umask
        try:
            new.order("load", *state, files, pids, old.cwd)
        except OSError as error:
            raise OsvhpcError(
                f"cannot enter the job's folder {old.cwd}: {error.strerror}",
                "it must be on a file system that this node has",
            ) from None
        for kind, soft in enumerate(old.limits):
            with contextlib.suppress(OSError, ValueError):  # this node's limit is lower
                resource.prlimit(new.pid, kind, (soft, resource.prlimit(new.pid, kind)[1]))
        for number, index in old.descriptors.items():
            new.order("descriptor", number, fds=[fds[index]])
        for number, lock in old.locks:
            try:
                new.order("lock", number, reopening.flock_struct(lock))
            except OSError:
                raise reopening.lock_is_taken(targets[number]) from None

    def load(self, load: Load, *, begins_lines: bool = False, made: set[str] | None = None) -> Past:
        """BEGINS_LINES prints those that the old launcher held back. MADE has the private files
        that have been put back for the node's other guests."""
        host, past = self._host, Past(self._host.folder, self._host.session, {}, {}, {})
        private_files.put_back_once(host.private_files, load, set() if made is None else made)
        for old, tree, _ in self._successors:
            self._multiply(old, tree)
            past.pids.update({tree.proxies[each.channel].pid: each.pid for each in old.proxies})
            if old.rank:
                past.launcher_envs[old.rank.number] = old.rank.launcher_env
        present = {known: pid for pid, known in past.pids.items()}
        reopener = reopening.Reopener(host.targets, load, self._closing, present)
        opened = [
            [self._open(index, file, reopener) for file in each.old.files]
            for index, each in enumerate(self._successors)
        ]
        for (old, _, _), fds in zip(self._successors, opened, strict=True):
            for file, fd in zip(old.files, fds, strict=True):
                status = os.fstat(fd)
                is_file = isinstance(host.targets[file.target], saved.Named | saved.Unnamed)
                if is_file and (status.st_dev, status.st_ino) != file.identity:
                    past.files[status.st_dev, status.st_ino] = file.identity
        read = set(host.inputs)
        for index, (old, tree, _) in enumerate(self._successors):
            for proxy in old.proxies:
                self._fill(tree.proxies[proxy.channel], proxy, old, opened[index], past)
            said = (old.rank and old.rank.conversation) or saved.Conversation("pmi", b"", b"")
            consumed = old.rank.input_bytes if old.rank else 0
            notes = said.sent, said.received, said.protocol == "pmix", consumed
            lines = self._begin_lines(index) if begins_lines else (b"", b"")
            noted = transcripts.Transcript(*notes, read, reopener.peers, lines)
            transcripts.write(tree.freezer, noted)
            read = set()
        return past
