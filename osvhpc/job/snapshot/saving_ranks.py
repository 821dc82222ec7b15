"""The part of a save that lets a launch's ranks go on under a later launcher."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from osvhpc.core.tasks import in_thread
from osvhpc.guests import abilities, file_proxy
from osvhpc.job.node import launches
from osvhpc.job.node.launches import Launch, Past
from osvhpc.job.node.node import Node
from osvhpc.job.node.proxies import ProxyGroup
from osvhpc.job.node.slot import GuestSlot
from osvhpc.job.node.slot_state import State
from osvhpc.job.protocol.snapshot import RESTORED, NotYetError, SavedGuest
from osvhpc.job.snapshot import boot_files, pages, state_files
from osvhpc.job.snapshot.launcher import attaching
from osvhpc.job.snapshot.proxies import inputs, outputs, private_files
from osvhpc.job.snapshot.proxies.dumping import Dumper, Served
from osvhpc.job.snapshot.proxies.frozen import FrozenTree
from osvhpc.job.state import saved_ranks, saves
from osvhpc.vm.memory import Block

HOST = "host"
"""The key of a node's saved_ranks.Host, among the files of its first guest."""
_OF_ONE_SUBMISSION = ("restore=", "requeue=", "keep_alive=")
_NO_FILES = ("/proc/", "/sys/")


def _is_one_launch(parts: Sequence[Launch]) -> bool:
    """A launcher that takes guests for nodes has a daemon for each, and so several parts."""
    ranks = [proxy.rank for part in parts for proxy in part.group.all]
    slots = [slot for part in parts for slot in part.blocks]
    worlds = {(rank.env.get("PMIX_NAMESPACE"), rank.world_size) for rank in ranks}
    has_twins = len({rank.world_rank for rank in ranks}) < len(ranks) or len({*slots}) < len(slots)
    return len(parts) <= 1 or (len(worlds) == 1 and not has_twins)


def obstacle(node: Node) -> str | None:
    """Why no later launcher could take over what runs on NODE."""
    vm = node.settings.vm
    is_split = any(s.state is State.GONE for each in launches.running() for s in each.blocks)
    obstacles = (
        (vm.img, "its ranks run in a composed image"),
        (vm.sandbox, "with sandbox=true, its proxies may keep no journal of its files"),
        (vm.orted == "guest", "with orted=guest, its guests hold the launcher's own daemons"),
        (vm.fabric == "host", "with fabric=host, its ranks' connections belong to their nodes"),
        (is_split, "one of its guests has moved, and left its ranks' proxies behind"),
        (not _is_one_launch(launches.running()), "it is running several launches at once"),
    )
    return next((reason for holds, reason in obstacles if holds), None)


def launcher_of(node: Node, group: ProxyGroup) -> int:
    """The pid whose output is the launch's, or 0 if that is not known on this node."""
    if srun := outputs.srun_of(group.all[0].rank):
        return srun
    return outputs.launcher_of(node.context.job.id) if node.script else group.front_end


def use_journals(trees: Iterable[FrozenTree], launch: Launch, printed: Iterable[str]) -> None:
    """Tells frozen proxies to keep the journals of those of the launch's saves that are left."""
    launch.journals[:] = filter(Path.exists, launch.journals)
    folders = [str(save / saves.JOURNAL) for save in launch.journals]
    past: Past = launch.past
    left_out = [*_NO_FILES, *private_files.prefixes(past.folder, past.session)]
    for tree in trees:
        for proxy in tree.proxies.values():
            with contextlib.suppress(OSError):  # it has been killed
                proxy.order("journals", len(folders), *folders, *left_out, *printed)


class RankSaver:
    """Its steps come in the order of its methods. The proxies go on when STACK is closed."""

    def __init__(
        self,
        node: Node,
        launch: Launch,
        folder: Path,
        earlier: Path | None,
        stack: contextlib.AsyncExitStack,
    ) -> None:
        self.launch = launch
        self._node, self._folder, self._earlier, self._stack = node, folder, earlier, stack
        self._first = next(iter(self.launch.blocks))
        self._ports: list[Served] = []
        self._files: dict[GuestSlot, state_files.Files] = {}
        self._programs: set[str] = set()
        self._copies = contextlib.ExitStack()
        self._outputs: list[str] = []

    @property
    def have_ended(self) -> bool:
        return all(proxy.done for proxy in self.launch.group.all)

    @property
    def command(self) -> str:
        """It is exact for the usual launch, and a model for any other."""
        rank, job = self.launch.group.all[0].rank, self._node.context.job
        given = (item for text in job.vm or () for item in text.split(","))
        kept = [item for item in given if item and not item.startswith(_OF_ONE_SUBMISSION)]
        vm, size = ["--vm", ",".join([*kept, RESTORED])], str(rank.world_size)
        if not rank.launched:
            launcher = []
        elif "OMPI_COMM_WORLD_RANK" in rank.env or "MPI_LOCALNRANKS" in rank.env:
            launcher = ["mpirun", "-np", size]
        else:
            mpi = "pmix" if "PMIX_RANK" in rank.env else "pmi2" if "PMI_FD" in rank.env else "none"
            launcher = ["srun", f"--mpi={mpi}", "-n", size]
        if job.system:  # its guests are numbered otherwise than a one-shot job's
            words = ["osvhpc", "job", "run", *vm, *(launcher or ["osvhpc", "exec"])]
        elif launcher[:1] == ["mpirun"]:
            words = ["osvhpc", "mpirun", *vm, *launcher[1:]]
        else:
            words = [*launcher, "osvhpc", "exec", *vm]
        return f"cd {shlex.quote(rank.cwd)} && {shlex.join([*words, *rank.argv])}"

    def _require_started(self) -> None:
        """A rank knows its PMIx server by its variables, so it could not find a new one."""
        for proxy in self.launch.group.all:
            if proxy.done or not proxy.freezer:
                continue
            head, rank = proxy.freezer.read_head(), proxy.rank
            has_root = abilities.uses_root(self._node.settings)
            is_to_meet = head.is_kept and head.pmix_port and not head.has_connected
            if is_to_meet and (has_root or inputs.may_use_mpi(rank)):
                raise NotYetError(
                    f"rank {rank.world_rank} has not yet called MPI_Init, "
                    "and could not do so under a new launcher"
                )

    def _prepare(self) -> None:
        self._require_started()
        ranks = {proxy.rank.program: proxy.rank for proxy in self.launch.group.all}
        for slot in self.launch.blocks:
            assert slot.guest
            if not slot.guest.request.view.files.name:  # a root is known by its digest
                self._programs.update(p for rank in ranks.values() for p in inputs.libraries(rank))
            self._programs.update(map(str, slot.guest.plan.relies_on))
            stem = self._folder / str(slot.number)
            self._files[slot] = boot_files.keep(slot.guest.machine.spec, stem, self._earlier)

    async def prepare(self) -> None:
        """Does what it can while the guests run."""
        with state_files.writing(self._folder):
            await in_thread(self._prepare)

    def _served(self) -> Iterator[Served]:
        for slot, block in self.launch.blocks.items():
            assert slot.guest
            ends, files = slot.guest.ports.ends, file_proxy.of(slot.folder)
            served = [(proxy.port, proxy.freezer, proxy) for proxy in block]
            for port, freezer, proxy in [*served, *([(*files, None)] if files else [])]:
                assert freezer
                self._stack.callback((tree := FrozenTree(freezer)).thaw)
                yield Served(slot.number, port, ends.get(port), tree, proxy)

    def _gather(self) -> None:
        for served in self._ports:
            proxy = served.proxy
            served.tree.gather(lambda proxy=proxy: bool(proxy and proxy.done))  # type: ignore[misc]

    async def freeze(self) -> None:
        """Before the guests stop, since a proxy may be in the middle of a reply."""
        self._ports = list(self._served())
        self._stack.enter_context(self._copies)
        self._dumper = Dumper(self._ports, self.launch.past, self._copies)
        await in_thread(self._gather)

    async def take(self) -> None:
        await in_thread(self._dumper.take)

    def _store(self, source: Path, size: int) -> str:
        name = f"{self._first.number}.file{source.stat().st_ino}.index"
        writer = pages.Writer(
            Block(source, 0, size), self._folder / name, self._earlier and self._earlier / name
        )
        with state_files.writing(self._folder / name):
            writer.scan()
            self._files[self._first] |= state_files.store_index(name, writer, self._folder / name)
        return name

    def _write(self) -> None:
        host = self._dumper.describe(
            self._store, launcher_of(self._node, self.launch.group), self._programs
        )
        self._copies.close()
        for _, connection in self._dumper.launcher_sockets:
            self._stack.enter_context(connection)
        self._outputs = list(host.outputs)
        path = self._folder / f"{self._first.number}.{HOST}"
        self._files[self._first][HOST] = state_files.store_bytes(saved_ranks.encode(host), path)

    async def write(self) -> None:
        await in_thread(self._write)

    def extend(self, slot: GuestSlot, entry: SavedGuest) -> None:
        """Adds to a guest's entry in save.json."""
        assert slot.guest
        entry["files"] |= self._files[slot]
        entry["ranks"] = [proxy.rank.world_rank for proxy in self.launch.blocks[slot]]
        entry["root"] = slot.guest.request.view.files.name
        entry["setting"] = abilities.GENERAL if slot.guest.plan.serves_all else "osv"

    async def start_journal(self) -> None:
        """Before the save is committed, since this agent may never hear whether it was."""
        self.launch.journals.append(self._folder)
        trees = [served.tree for served in self._ports]
        await in_thread(partial(use_journals, trees, self.launch, self._outputs))

    async def take_leave(self) -> None:
        for said, connection in self._dumper.launcher_sockets:
            await in_thread(partial(attaching.take_leave, said, connection))

    def end(self, status: int) -> None:
        """Ends the proxies where they stand, so that they make no more of their calls."""
        for served in self._ports:
            if served.proxy and not served.proxy.done:
                served.proxy.status = status
            for proxy in served.tree.proxies.values():
                with contextlib.suppress(OSError):
                    proxy.tell("end", status)
