"""What an agent does when its ranks, or it, are told to end.

A rank gets a signal from its rank proxy, and may take as long as it likes to handle it. So the
agent keeps the guest running, and steps in only if the guest cannot deliver the signal.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Iterable

from osvhpc.core.errors import OsvhpcError
from osvhpc.job.node.proxies import RankProxy
from osvhpc.job.node.slot import GuestSlot
from osvhpc.job.node.slot_state import State

_SPREAD_SECONDS = 1
_ANSWER_SECONDS = 10
_POLL_SECONDS = 0.5


def pass_on(number: int, proxies: Iterable[RankProxy]) -> None:
    """For a signal that the agent got. A batch system sends it to the rank proxies too, so it goes
    only to those that have not reported it a moment later."""

    def send(proxy: RankProxy) -> None:
        if not proxy.done and not proxy.signalled.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(proxy.rank.pid, number)

    for proxy in proxies:
        asyncio.get_running_loop().call_later(_SPREAD_SECONDS, send, proxy)


async def _answers(slot: GuestSlot) -> bool:
    """False if the guest ought to be running, and is silent."""
    if not (guest := slot.guest) or not guest.awake.is_set():
        return True

    async def ask() -> None:
        with contextlib.suppress(OsvhpcError):  # a guest's failure is reported elsewhere
            await guest.client.version()

    # The request is never cancelled, or a save could miss its late answer.
    done, _ = await asyncio.wait([asyncio.create_task(ask())], timeout=_ANSWER_SECONDS)
    return bool(done) or not guest.awake.is_set()


async def end_if_undeliverable(slot: GuestSlot, proxy: RankProxy) -> None:
    """Runs beside a rank until it is cancelled."""
    number = await asyncio.shield(proxy.signalled)
    while not proxy.done:
        if slot.state is State.SUSPENDED:
            reason = "is suspended"
        elif not await _answers(slot):
            reason = f"has not answered for {_ANSWER_SECONDS} s"
        else:
            await asyncio.sleep(_POLL_SECONDS)
            continue
        name = signal.Signals(number).name
        proxy.kill(number, f"{slot.name} {reason}, so {name} ends its rank without any handler")
