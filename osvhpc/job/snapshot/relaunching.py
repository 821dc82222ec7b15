"""Moves a launch's guests so that nothing of it stays on their old node.

A launcher ends its job when a daemon is lost, and daemons cannot move. So the launch is saved, its
mpirun ends, and a new one restores it. The job's first agent leads this, and sees it through even
if the one who asked has gone.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from osvhpc.core.errors import OsvhpcError
from osvhpc.job.node.node import Node
from osvhpc.job.protocol.migration import MoveLaunch, Relaunched
from osvhpc.job.snapshot import coordinator
from osvhpc.job.state import restores, saves
from osvhpc.job.state.ledger import GuestLocation, Ledger
from osvhpc.job.state.relaunch import Relaunch
from osvhpc.job.state.saves import Save
from osvhpc.net import messages
from osvhpc.net.connections import Connection

_POLL_SECONDS, _ANSWER_SECONDS = 0.05, 30
_UNSUPERVISED = (
    "their launcher cannot be started again; that needs `osvhpc mpirun`, or mpirun in a job with "
    "spare_nodes, and no pipe as its input"
)
_one_at_a_time = asyncio.Lock()


async def _until(is_so: Callable[[], bool]) -> None:
    while not is_so():
        await asyncio.sleep(_POLL_SECONDS)


async def _first_willing(ledger: Ledger, guests: list[GuestLocation], request: MoveLaunch) -> str:
    *others, last = request.targets
    for target in others:
        with contextlib.suppress(OsvhpcError):
            await coordinator.move_slots(ledger, guests, target, alone=request.alone, trial=True)
            return target
    await coordinator.move_slots(ledger, guests, last, alone=request.alone, trial=True)
    return last


async def _restores(ledger: Ledger, relaunch: Relaunch, save: Save) -> bool:
    """Has mpirun started again, and says whether the ranks went on."""
    (meeting := restores.Meeting(ledger, save)).reset()
    restores.order(ledger, save.job)
    relaunch.order()
    deadline = time.monotonic() + _ANSWER_SECONDS  # somebody may have killed its parent
    await _until(lambda: not relaunch.is_ordered() or time.monotonic() > deadline)
    await _until(lambda: meeting.may_go() or not relaunch.supervisors())
    relaunch.take_order()
    restores.withdraw(ledger)
    return meeting.may_go()


async def _move(ledger: Ledger, request: MoveLaunch) -> Relaunched:
    relaunch, job = Relaunch(ledger.folder), ledger.job().id
    if (count := relaunch.supervisors()) != 1:
        return Relaunched(
            None, 0, "the job is running several launches" if count else _UNSUPERVISED
        )

    def guests() -> list[GuestLocation]:
        return [guest for guest in ledger.guests() if guest.name in request.guests]

    origin, target = guests()[0].node, await _first_willing(ledger, guests(), request)
    by_hand = (last := restores.last_save(ledger, job)) and not last.periodic
    with relaunch.holding():
        began, before = time.monotonic(), saves.of(job)
        try:
            save = await coordinator.save(ledger, "move", periodic=not by_hand)
        except OsvhpcError as error:
            if saves.of(job) == before:
                return Relaunched(None, 0, error.message)
            raise
        await _until(lambda: not relaunch.supervisors())
        try:
            await coordinator.move_slots(ledger, guests(), target, alone=request.alone)
            if await _restores(ledger, relaunch, save):
                return Relaunched(target, time.monotonic() - began)
            failure = OsvhpcError(f"the ranks could not be restored on {target}")
        except OsvhpcError as error:
            failure = error
        with contextlib.suppress(OsvhpcError):
            away = [guest for guest in guests() if guest.node != origin]
            await coordinator.move_slots(ledger, away, origin, alone=False)
        if await _restores(ledger, relaunch, save):
            failure.hint = f"the job goes on at {origin}"
        raise failure


async def serve(node: Node, connection: Connection, request: MoveLaunch) -> None:
    async def move() -> Relaunched:
        async with _one_at_a_time:
            done = await _move(node.context.ledger, request)
        if not done.target:
            return done
        facts = {"seconds": done.pause, "pause": done.pause, "to": done.target}
        for guest in request.guests:
            node.context.log("phase", guest=guest, phase="migrate", **facts)
        return done

    await messages.send(connection, await asyncio.shield(asyncio.create_task(move())))
