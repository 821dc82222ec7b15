"""Saves a job at the interval of its `checkpoint` setting."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from osvhpc.core.errors import OsvhpcError
from osvhpc.job.protocol.snapshot import NO_RANKS
from osvhpc.job.snapshot import coordinator
from osvhpc.job.state import restores, saves
from osvhpc.job.state.ledger import Ledger

_LOOKS, _LOOK_SECONDS = 20, 0.1


async def keep_saving(ledger: Ledger, seconds: float, notify: Callable[[str], None]) -> None:
    """Runs until it is cancelled. Each reason for a failure is shown once."""
    shown = set()
    while True:
        await asyncio.sleep(seconds)
        try:
            await coordinator.save(ledger, "checkpoint", periodic=True)
        except (OsvhpcError, OSError) as error:
            if str(error) not in shown and not str(error).endswith(NO_RANKS):
                shown.add(str(error))
                notify(f"a checkpoint failed: {error}")


def prune(ledger: Ledger) -> None:
    """For a job that has succeeded, and so has no more use for a periodic save."""
    with contextlib.suppress(OsvhpcError, OSError):
        if (save := restores.last_save(ledger, ledger.job().id)) and (
            save.periodic or not save.restartable
        ):
            saves.delete(save.job)


async def prune_after_launch(ledger: Ledger) -> None:
    """For the node of a one-shot job's first rank, once its own ranks have succeeded. If the other
    nodes' are slow to end, the save stays: they may yet fail."""
    for _ in range(_LOOKS):
        ends = [each["status"] for each in ledger.events() if each["event"] == "launch-end"]
        if any(ends):
            return
        if len(ends) >= len({guest.node for guest in ledger.guests()}):
            prune(ledger)
            return
        await asyncio.sleep(_LOOK_SECONDS)
