"""Suspends, checkpoints, resumes and moves a job's guests, from any node that sees its ledger."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from osvhpc.core.errors import OsvhpcError, UsageError, suggestion
from osvhpc.core.tasks import together
from osvhpc.job.protocol.common import Done, Proceed
from osvhpc.job.protocol.migration import ForgetGuest, Moved, SendGuest
from osvhpc.job.protocol.snapshot import (
    Checked,
    Loaded,
    Phase,
    ResumeGuests,
    SaveGuests,
    StopGuests,
    Written,
)
from osvhpc.job.state import saves
from osvhpc.job.state.hostfiles import write_hostfile
from osvhpc.job.state.ledger import GuestLocation, Ledger
from osvhpc.job.state.saves import Save
from osvhpc.net import connections, messages
from osvhpc.net.connections import Connection
from osvhpc.net.messages import M, Message


class Move(NamedTuple):
    guest: str
    origin: str
    target: str
    pause: float


def _agents(ledger: Ledger) -> dict[str, connections.Address]:
    if not (agents := ledger.agents()):
        job = ledger.job().id
        later = any(save.job == job and save.restartable for save in saves.listed())
        hint = f"submit it again with -vm restore={job}" if later else "`osvhpc ps` lists live jobs"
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


async def save(ledger: Ledger, phase: Phase) -> Save:
    job = ledger.job().id
    _agents(ledger)
    folder = saves.begin(job)
    request = SaveGuests(phase, folder, saves.committed(folder.parent))
    try:
        async with _call_all_agents(ledger, request) as agents:
            checked = await _receive_from_all(agents, Checked)
            reason = next(filter(None, (each.not_restartable for each in checked)), None)
            if reason and phase == "checkpoint":
                raise OsvhpcError(
                    f"job {job} cannot be checkpointed: {reason}", "it can be suspended"
                )
            await _step(agents, StopGuests(disks=not reason), Done)
            written = await _step(agents, Proceed(), Written)
            guests = [guest for each in written for guest in each.guests]
            saves.commit(job, folder, guests, restartable=not reason)
            await _step(agents, Proceed(), Done)
    finally:
        saves.abandon(folder)
    return saves.find(job)


async def resume(ledger: Ledger) -> None:
    job = ledger.job().id
    async with _call_all_agents(ledger, ResumeGuests()) as agents:
        if not any(each.guests for each in await _receive_from_all(agents, Loaded)):
            raise UsageError(f"job {job} is not suspended", "`osvhpc ps` shows its state")
        await _step(agents, Proceed(), Done)
    with contextlib.suppress(OsvhpcError):
        if not saves.find(job).restartable:
            saves.delete(job)


def _spare_nodes(ledger: Ledger) -> list[str]:
    """Nodes that have never had a guest."""
    hosts, working = ledger.job().hosts or [], {number >> 8 for number in ledger.roster()}
    busy, live = {guest.node for guest in ledger.guests()}, ledger.agents()
    unused = [host for index, (host, _) in enumerate(hosts) if index not in working]
    return [host for host in unused if host in live and host not in busy]


async def _move(ledger: Ledger, guest: GuestLocation, target: str, *, alone: bool) -> Move:
    agents = _agents(ledger)
    with await messages.call(
        guest.agent, SendGuest(guest.name, agents[target], alone)
    ) as connection:
        pause = (await messages.receive(connection, Moved)).pause
    write_hostfile(ledger, None)
    with contextlib.suppress(OsvhpcError):  # the old node passes frames on for those that miss it
        async with _call_all_agents(ledger, ForgetGuest(guest.number)) as told:
            await _receive_from_all(told, Done)
    return Move(guest.name, guest.node, target, pause)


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
    moves: list[Move] = []
    while len(moves) < len(guests):
        try:
            moves.append(await _move(ledger, guests[len(moves)], targets[0], alone=not to))
        except OsvhpcError:
            if not (targets := targets[1:]):
                raise
    return moves
