"""Suspends, checkpoints, resumes and moves a job's guests, from any node that sees its ledger."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from osvhpc.core.errors import OsvhpcError, UsageError, suggestion
from osvhpc.core.tasks import together
from osvhpc.job.protocol.common import Done, Proceed
from osvhpc.job.protocol.migration import (
    ForgetGuest,
    Moved,
    MoveLaunch,
    Relaunched,
    SendGuest,
    SendSlot,
)
from osvhpc.job.protocol.snapshot import (
    NO_RANKS,
    RESTORED,
    Checked,
    Loaded,
    NotYetError,
    Phase,
    ResumeGuests,
    SaveGuests,
    StopGuests,
    Written,
)
from osvhpc.job.snapshot import rollback
from osvhpc.job.state import restores, saves
from osvhpc.job.state.hostfiles import write_hostfile
from osvhpc.job.state.ledger import GuestLocation, Ledger
from osvhpc.job.state.saves import Save
from osvhpc.net import connections, messages
from osvhpc.net.connections import Connection
from osvhpc.net.messages import M, Message

_POLL_SECONDS, _RETRY_SECONDS, _PATIENCE_SECONDS = 0.05, 0.5, 30


class Move(NamedTuple):
    guest: str
    origin: str
    target: str
    pause: float
    tie: str = ""
    """Why its running ranks still need the origin, if they do."""


def _agents(ledger: Ledger) -> dict[str, connections.Address]:
    if not (agents := ledger.agents()):
        job = ledger.job().id
        hint = "`osvhpc ps` lists live jobs"
        if (last := saves.of(job)) and last.restartable:
            hint = f"its save goes on with: {last.restored_by}"
        raise OsvhpcError(f"job {job} has ended", hint)
    return agents


@contextlib.asynccontextmanager
async def _call_all_agents(ledger: Ledger, request: Message) -> AsyncIterator[list[Connection]]:
    """Sends REQUEST to every agent. One whose connection closes early undoes its steps."""
    with contextlib.ExitStack() as stack:

        async def call(address: connections.Address) -> Connection:
            connection = stack.enter_context(await messages.call(address, request))
            connection.break_on_silence()
            return connection

        yield await together(map(call, _agents(ledger).values()))


async def _receive_from_all(agents: list[Connection], answer: type[M]) -> list[M]:
    return await together(messages.receive(connection, answer) for connection in agents)


async def _step(agents: list[Connection], order: Message, answer: type[M]) -> list[M]:
    return await together(messages.ask(connection, order, answer) for connection in agents)


@contextlib.asynccontextmanager
async def _turn(ledger: Ledger) -> AsyncIterator[None]:
    """Two saves at once could each hold the guests of one node, and wait for the other's."""
    with (ledger.folder / "saving.lock").open("a") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            except OSError:  # the file system has no locks
                break
            saves.clear_unfinished(ledger.job().id)
            break
        yield


def _restart_command(job: str, checked: list[Checked], *, has_guests: bool) -> str:
    """It refuses a launch that some node has yet to start, or has finished."""
    size = max(each.world_size for each in checked)
    if not size and not has_guests:
        raise NotYetError(NO_RANKS)
    if sum(each.ranks for each in checked) != size:
        raise NotYetError("the ranks of one of its nodes are not running")
    return max(each.command for each in checked).replace(RESTORED, f"restore={job}", 1)


async def _save_once(ledger: Ledger, phase: Phase, *, periodic: bool) -> Save:
    job, last = ledger.job().id, restores.last_save(ledger, ledger.job().id)
    _agents(ledger)
    # A suspension of ranks serves only its own job, and must not replace a checkpoint.
    name = job + saves.SUSPENDED if phase == "suspend" and last and last.command else job
    folder = saves.begin(name)
    try:
        rollback.begin(folder)
        async with _call_all_agents(
            ledger, SaveGuests(phase, folder, last and last.folder)
        ) as all_:
            checked = await _receive_from_all(all_, Checked)
            reason = next(filter(None, (each.not_restartable for each in checked)), None)
            if reason and phase != "suspend":
                raise OsvhpcError(reason, "it can be suspended")
            command = _restart_command(job, checked, has_guests=any(c.guests for c in checked))
            await _step(all_, StopGuests(disks=not reason), Done)
            guests = [g for each in await _step(all_, Proceed(), Written) for g in each.guests]
            saves.commit(
                name,
                folder,
                guests,
                restartable=not reason,
                command=command,
                continues=restores.lineage(ledger) if command else (),
                periodic=periodic,
            )
            await _step(all_, Proceed(), Done)
    finally:
        saves.abandon(folder)
    return saves.find(name)


async def save(ledger: Ledger, phase: Phase, *, periodic: bool = False) -> Save:
    """It waits a while for a moment at which the job can be saved. With "stop", it returns once
    the job's agents are gone."""
    job, deadline = ledger.job().id, time.monotonic() + _PATIENCE_SECONDS
    async with _turn(ledger):
        while True:
            try:
                saved = await _save_once(ledger, phase, periodic=periodic)
                break
            except OsvhpcError as error:
                if error.hint != NotYetError.HINT or time.monotonic() > deadline:
                    if phase != "suspend" and ledger.agents():
                        error.message = f"job {job} cannot be checkpointed: {error.message}"
                        error.args = (error.message,)
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while phase == "stop" and ledger.agents() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    return saved


async def resume(ledger: Ledger) -> None:
    job = ledger.job().id
    async with _call_all_agents(ledger, ResumeGuests()) as agents:
        if not any(each.guests for each in await _receive_from_all(agents, Loaded)):
            raise UsageError(f"job {job} is not suspended", "`osvhpc ps` shows its state")
        await _step(agents, Proceed(), Done)
    for found in filter(None, map(saves.of, (job, job + saves.SUSPENDED))):
        if not found.restartable:
            saves.delete(found.job)


def _spare_nodes(ledger: Ledger) -> list[str]:
    """Nodes that have never had a guest."""
    hosts, working = ledger.job().hosts or [], {number >> 8 for number in ledger.roster()}
    busy, live = {guest.node for guest in ledger.guests()}, ledger.agents()
    unused = [host for index, (host, _) in enumerate(hosts) if index not in working]
    return [host for host in unused if host in live and host not in busy]


async def _announce_move(ledger: Ledger, guest: GuestLocation) -> None:
    write_hostfile(ledger, None)
    with contextlib.suppress(OsvhpcError):  # the old node passes frames on for those that miss it
        async with _call_all_agents(ledger, ForgetGuest(guest.number)) as told:
            await _receive_from_all(told, Done)


async def _move(
    ledger: Ledger, guest: GuestLocation, target: str, tie: str, *, alone: bool
) -> Move:
    request = SendGuest(guest.name, _agents(ledger)[target], alone)
    with await messages.call(guest.agent, request) as connection:
        moved = await messages.receive(connection, Moved)
    await _announce_move(ledger, guest)
    return Move(guest.name, guest.node, target, moved.pause, tie if moved.has_ranks else "")


async def move_slots(
    ledger: Ledger, guests: list[GuestLocation], target: str, *, alone: bool, trial: bool = False
) -> None:
    """Ends the GUESTS, and gives TARGET their places."""
    if not (address := _agents(ledger).get(target)):
        raise OsvhpcError(f"{target} has left the job", "choose another node")
    for guest in guests:
        with await messages.call(guest.agent, SendSlot(guest.name, address, alone, trial)) as sent:
            await messages.receive(sent, Done)
        if not trial:
            await _announce_move(ledger, guest)


async def _relaunch(
    ledger: Ledger, guests: list[GuestLocation], targets: list[str], *, alone: bool
) -> Relaunched:
    """None are moved unless that frees their node."""
    first, _ = (ledger.job().hosts or [("", 0)])[0]
    if guests[0].node == first:
        return Relaunched(None, 0, "the job's script and launcher run there")
    request = MoveLaunch([guest.name for guest in guests], targets, alone)
    with await messages.call(_agents(ledger)[first], request) as connection:
        return await messages.receive(connection, Relaunched)


def _chosen(ledger: Ledger, subject: str) -> list[GuestLocation]:
    guests = ledger.guests()
    if not (
        found := [g for g in guests if g.name == subject or connections.same_host(g.node, subject)]
    ):
        known = sorted({name for guest in guests for name in (guest.name, guest.node)})
        raise UsageError(f"the job has no guest named or on {subject}", suggestion(subject, known))
    return found


async def migrate(ledger: Ledger, subject: str, to: str | None) -> list[Move]:
    """Moves the guest named SUBJECT, or all on the node of that name. By default, to a spare."""
    agents = _agents(ledger)
    if not ledger.job().system:
        raise UsageError("a one-shot job has no nodes to move to", "use vsub or `osvhpc job run`")
    guests = _chosen(ledger, subject)
    targets = (
        [node for node in agents if connections.same_host(node, to)] if to else _spare_nodes(ledger)
    )
    if to and not targets:
        raise UsageError(f"{to} is not one of the job's nodes", suggestion(to, sorted(agents)))
    if not targets:
        raise OsvhpcError(
            "the job has no spare node", "name one with --to, or submit with spare_nodes=1"
        )
    if guests[0].node in targets:
        raise UsageError(f"{guests[0].name} is on {to} already", "name another node")
    done = await _relaunch(ledger, guests, targets, alone=not to)
    moves = [Move(g.name, g.node, done.target, done.pause) for g in guests if done.target]
    while len(moves) < len(guests):
        try:
            guest = guests[len(moves)]
            moves.append(await _move(ledger, guest, targets[0], done.obstacle, alone=not to))
        except OsvhpcError:
            if not (targets := targets[1:]):
                raise
    return moves
