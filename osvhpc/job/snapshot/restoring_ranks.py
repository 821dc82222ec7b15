"""Runs a launch's ranks from where an earlier job's were saved, in place of starting them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from osvhpc.core.config import limits
from osvhpc.core.config.values import MIB
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.places import store
from osvhpc.core.tasks import in_thread, together
from osvhpc.guests import file_proxy, freezer, proxy_program, transfer
from osvhpc.job.node import launch, presence
from osvhpc.job.node.booting import assign
from osvhpc.job.node.launches import Launch
from osvhpc.job.node.node import Node
from osvhpc.job.node.proxies import ProxyGroup
from osvhpc.job.node.slot import GuestSlot
from osvhpc.job.node.slot_state import State
from osvhpc.job.protocol.snapshot import SavedGuest
from osvhpc.job.snapshot import boot_files, old_folders, rollback, saving_ranks, state_files
from osvhpc.job.snapshot.launcher import attaching
from osvhpc.job.snapshot.proxies import outputs, reopening
from osvhpc.job.snapshot.proxies.frozen import FrozenTree
from osvhpc.job.snapshot.proxies.loading import Loader, Successor
from osvhpc.job.state import restores, saved_ranks, saves
from osvhpc.job.state.ledger import Ledger
from osvhpc.job.state.run_folders import RunFolder
from osvhpc.job.state.saves import Save
from osvhpc.vm import spec

_POLL_SECONDS = 0.02
_ENDING_SECONDS = 5
_MOST_NAMED = 5


def _as_before(save: Save) -> str:
    return f"start it as before, with as many ranks on each node, such as: {save.command}"


def _places(node: Node, group: ProxyGroup, save: Save) -> dict[GuestSlot, SavedGuest]:
    """The saved guest for each slot. It refuses a launch that is unlike the saved one."""
    if not save.command:
        raise UsageError(
            f"the save of job {save.job} has no ranks that a new launcher could take over",
            "submit the job as before" if save.restartable else "it is for `osvhpc resume`",
        )
    here, size = {proxy.rank.world_rank for proxy in group.all}, group.all[0].rank.world_size or 1
    if (had := sum(len(entry["ranks"]) for entry in save.guests)) != size:
        raise UsageError(f"job {save.job} had {had} ranks, and not {size}", _as_before(save))
    entries = [entry for entry in save.guests if here & {*entry["ranks"]}]
    slots = {slot.number: slot for slot in node.slots}
    if (
        here != {rank for entry in entries for rank in entry["ranks"]}
        or [saving_ranks.HOST in entry["files"] for entry in entries].count(True) != 1
        or any(entry["number"] not in slots for entry in entries)
    ):
        raise UsageError(f"job {save.job} had its ranks placed otherwise", _as_before(save))
    return {slots[entry["number"]]: entry for entry in entries}


def _require_same_programs(group: ProxyGroup, host: saved_ranks.Host, save: Save) -> None:
    saved = {tree.rank.number: tree.rank.argv for tree in host.trees if tree.rank}
    if len(saved) != len(group.all):
        raise UsageError(f"job {save.job} had its ranks placed otherwise", _as_before(save))
    for rank in (proxy.rank for proxy in group.all):
        if saved[rank.world_rank] != rank.argv:
            words = " ".join(saved[rank.world_rank])
            raise UsageError(f"job {save.job} ran another command: {words}", _as_before(save))


def _require_alone(save: Save, job: str) -> None:
    """Two jobs that go on from one save would write the same files."""
    others, deadline = sorted(restores.enlist(save, job)), time.monotonic() + _ENDING_SECONDS
    while True:
        found = zip(others, presence.survey([Ledger.of(each) for each in others]), strict=True)
        live = [name for name, all_ in found if any(a.sign is presence.Sign.ALIVE for a in all_)]
        if not live:
            for name in others:  # it may have been killed in the middle of a save
                saves.clear_unfinished(name)
            return
        if time.monotonic() > deadline:
            raise OsvhpcError(
                f"job {live[0]} is still running, and writes the same files",
                f"end it first, such as with `osvhpc checkpoint {live[0]} --stop`",
            )
        time.sleep(10 * _POLL_SECONDS)


def _require_unchanged(save: Save, host: saved_ranks.Host, *, leads: bool) -> None:
    originals = rollback.read(save.folder)
    changes = list(rollback.changed_inputs(originals, host.inputs))
    changes += rollback.lacking(originals) if leads else ()
    if changes := sorted(set(changes)):
        more = len(changes) - _MOST_NAMED
        raise OsvhpcError(
            f"since job {save.job} was saved, {'; '.join(changes[:_MOST_NAMED])}"
            + f"; and so have {more} more files" * (more > 0),
            "nothing was touched; put them back with their times (cp -p), or start the job anew",
        )


def _machine(
    node: Node, slot: GuestSlot, saved: spec.MachineSpec, planned: spec.MachineSpec, save: Save
) -> spec.MachineSpec:
    """The saved guest's hardware, with this node's QEMU, network and shared memory."""
    shared = slot.provision.machine.shared_memory
    if (saved.lan and saved.lan.kind) != (planned.lan and planned.lan.kind) or (
        saved.shared_memory and not shared
    ):
        raise UsageError(f"job {save.job} had its guests joined otherwise", _as_before(save))
    for key, shown in ("ram", f"{saved.ram // MIB}M"), ("vcpus", saved.vcpus):
        is_other = key in node.settings.asked and getattr(planned, key) != getattr(saved, key)
        if is_other or not limits.allows(node.settings, key, getattr(saved, key)):
            raise UsageError(f"job {save.job} had {key}={shown}", "a restore cannot change that")
    if saved.shared_memory and shared:
        os.truncate(shared[0], max(shared[1], saved.shared_memory[1]))
        saved = saved._replace(shared_memory=(shared[0], saved.shared_memory[1]))
    saved = saved._replace(keeps_cores=saved.dedicated and planned.keeps_cores)
    return saved._replace(qemu=planned.qemu, lan=planned.lan, numa_node=planned.numa_node)


def _put_files_back(save: Save, sizes: Mapping[str, int]) -> str:
    """Gives a notice, if anything was replaced. SIZES are those that output is cut back to."""
    name = f"{save.folder.parent.name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    undoing = rollback.Rollback(Path(store(), "replaced", name))
    try:
        undoing.run(rollback.read(save.folder))
        for path, size in sizes.items():
            undoing.cut_back(Path(path), size)
    except OSError as error:
        raise OsvhpcError(
            f"cannot put the job's files back: {error}",
            f"mend that and restore again; what was replaced so far is in {undoing.aside}",
        ) from None
    files = f"{undoing.count} file{'s' * (undoing.count != 1)}"
    return f"put {files} back as at the save; the later ones are in {undoing.aside}" * bool(
        undoing.count
    )


class _Restore:
    def __init__(self, node: Node, group: ProxyGroup, save: Save) -> None:
        self.node, self.group, self.save = node, group, save
        self.meeting = restores.Meeting(node.context.ledger, save)
        self.by_rank = {proxy.rank.world_rank: proxy for proxy in group.all}
        self.leads = 0 in self.by_rank
        self.successors: list[Successor] = []
        self.lasting = contextlib.ExitStack()

    async def _until(self, is_so: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not is_so():
            if self.meeting.has_failed():
                await asyncio.sleep(_ENDING_SECONDS)  # that node says why
                raise OsvhpcError(f"job {self.save.job} could not be restored on another node")
            await asyncio.sleep(_POLL_SECONDS + (time.monotonic() - began) / 20)

    async def _load_guest(self, slot: GuestSlot, entry: SavedGuest, host: saved_ranks.Host) -> None:
        """Leaves it stopped, with new proxies that are frozen before their first call."""
        node, ranks = self.node, [self.by_rank[number].rank for number in entry["ranks"]]
        await slot.vacate(orderly=True)
        setting = entry["setting"]
        found = await assign(node, slot, slot.provision, ranks, setting, lambda _: None, idle=True)
        if entry.get("root", "") != found.request.view.files.name:
            raise UsageError(f"job {self.save.job} ran in another root", "give root= as it was")
        saved = spec.from_json(entry["machine"])
        machine = _machine(node, slot, saved, found.plan.machine, self.save)
        machine = boot_files.in_use(machine, entry["files"], self.save.folder, self.lasting)
        trees = [tree for tree in host.trees if tree.guest == slot.number]
        pairs = {tree.port: socket.socketpair() for tree in trees}
        ends = {port: pair[1] for port, pair in pairs.items()}
        process = transfer.waiting_process(entry, slot.folder, ends, **machine._asdict())
        plan = replace(found.plan, title=entry["kind"], machine=machine)
        guest, program = (
            slot.adopt(found.request, plan, process),
            await in_thread(proxy_program.build),
        )
        for tree in trees:
            with pairs[tree.port][0] as connection:
                reopening.fill(connection, tree.undelivered)
                proxy = self.by_rank[tree.rank.number] if tree.rank else None
                env = tree.rank.launcher_env if tree.rank else {}
                frozen = FrozenTree(freezer.Freezer(env, launcher_is_gone=True))
                self.lasting.callback(frozen.thaw)
                if proxy:
                    proxy.freezer = frozen.freezer
                    launch.connect(proxy, program, guest, tree.port, connection)
                else:
                    files = file_proxy.FileProxy(tree.port, frozen.freezer)
                    shared = plan.proxy_options, process.proxy_memory.bounce_buffer
                    file_proxy.start(program, slot.folder, files, connection, *shared)
            self.successors.append(Successor(tree, frozen, proxy))
        await state_files.load(guest, entry, self.save.folder)

    async def _go_back(self, host: saved_ranks.Host, loader: Loader) -> None:
        """Puts the job's files and output back, and lets all nodes go on."""
        save, group = self.save, self.group
        ours = [saving_ranks.launcher_of(self.node, group), self.by_rank[0].rank.pid]
        # After a move, all that follows the save in the output is about that move.
        is_move = save.job == self.node.context.job.id
        printed = {} if is_move else host.outputs
        sizes = {p: each.size for p, each in printed.items() if outputs.can_be_cut(p, each, ours)}
        is_printed = False
        if (stdout := loader.first_stdout()) is not None:
            load = partial(state_files.load_file, save.folder)
            printing = partial(outputs.print_again, host.outputs, ours, stdout, load)
            is_printed = await in_thread(printing)
        if notice := await in_thread(partial(_put_files_back, save, sizes)):
            group.notify(notice)
        if (notice or save.periodic) and not host.outputs and not is_move:
            group.notify("the job's output went to no file, so what followed the save comes again")
        self.meeting.go(begins_lines=(is_printed or bool(sizes)) and not outputs.is_raw(ours[0]))

    async def _agree(self, host: saved_ranks.Host, loader: Loader) -> None:
        self.meeting.ready(min(self.by_rank), len(self.by_rank))
        if self.leads:
            size = self.group.all[0].rank.world_size or 1
            await self._until(lambda: self.meeting.ready_ranks() >= size)
            await self._go_back(host, loader)
        await self._until(self.meeting.may_go)

    async def _carry(self, successor: Successor, carrying: asyncio.Task[None] | None) -> None:
        """A rank that had ended ends again, once it has taken its part in the launcher's fences."""
        if carrying:
            await carrying
        rank, proxy = successor.old.rank, successor.proxy
        if rank and proxy and rank.status is not None:
            proxy.status = rank.status
            successor.tree.proxies[0].tell("end", rank.status)

    async def load(self, places: dict[GuestSlot, SavedGuest], run_folder: RunFolder) -> Launch:
        node, save = self.node, self.save
        for entry in places.values():
            await state_files.verify(entry["files"], save.folder)
        files = next(e["files"] for e in places.values() if saving_ranks.HOST in e["files"])
        host = saved_ranks.read(save.folder / files[saving_ranks.HOST]["name"])
        _require_same_programs(self.group, host, save)
        await in_thread(partial(_require_alone, save, node.context.job.id))
        await in_thread(partial(_require_unchanged, save, host, leads=self.leads))
        made = self.lasting.enter_context(old_folders.taken_over(run_folder, host, save))
        await together(self._load_guest(slot, entry, host) for slot, entry in places.items())
        with contextlib.ExitStack() as copies:
            loader = Loader(host, self.successors, copies)
            await in_thread(loader.prepare)
            servers = {i: await each.translator.connect() for i, each in loader.attachments.items()}
            await self._agree(host, loader)
            load = partial(state_files.load_file, save.folder)
            begins = self.meeting.begins_lines()
            past = await in_thread(partial(loader.load, load, begins_lines=begins, made=made))
        blocks = {s: [self.by_rank[rank] for rank in e["ranks"]] for s, e in places.items()}
        restored = Launch(self.group, blocks, past, [save.folder])
        trees = [each.tree for each in self.successors]
        printed = dict(outputs.streams_of(each.rank.pid for each in self.group.all))
        await in_thread(partial(saving_ranks.use_journals, trees, restored, printed))
        for index, successor in enumerate(self.successors):
            carrying = None
            if attachment := loader.attachments.get(index):
                work = attaching.carry(attachment.translator, servers[index], attachment.connection)
                carrying = asyncio.create_task(work)
            self.lasting.callback(asyncio.create_task(self._carry(successor, carrying)).cancel)
        return restored

    async def wake(self, restored: Launch) -> None:
        for successor in self.successors:
            if successor.old.proxies:
                successor.tree.thaw()
        for slot, block in restored.blocks.items():
            guest = slot.guest
            assert guest
            with slot.phase("start", **launch.facts(block)):
                await transfer.wake(guest)
                resuming = guest.plan.lifecycle.resumed(guest.client)
                await guest.during("resume", resuming, guest.limit)
            slot.publish("running")


async def run(node: Node, group: ProxyGroup, run_folder: RunFolder, job: str) -> None:
    restore = _Restore(node, group, saves.latest(job))
    slots: list[GuestSlot] = []
    with restore.lasting:
        restore.lasting.callback(launch.log_end, node, group)
        try:
            async with contextlib.AsyncExitStack() as starting:
                try:
                    slots = list(places := _places(node, group, restore.save))
                    for slot in slots:
                        await slot.until_vacant()
                        await starting.enter_async_context(slot.working(State.STARTING))
                        starting.enter_context(slot.phase("resume"))
                    restored = await restore.load(places, run_folder)
                except BaseException:
                    restore.meeting.fail()
                    raise
                restore.lasting.enter_context(launch.attending(restored))
                await restore.wake(restored)
            await launch.follow(node, restored)
        except BaseException:
            await together(slot.vacate(orderly=False) for slot in slots)
            raise
        # These guests know only the first job's folders, so a later launch boots its own.
        await together(slot.vacate(orderly=True) for slot in slots)
