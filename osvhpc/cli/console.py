"""`osvhpc console`."""

from __future__ import annotations

import asyncio
import contextlib

import click

from osvhpc.core import places
from osvhpc.core.errors import OsvhpcError, UsageError, suggestion
from osvhpc.job.node import presence
from osvhpc.job.protocol.node import ConsoleEnd, ConsoleOutput, ReadConsole
from osvhpc.job.state import ledger
from osvhpc.job.state.ledger import GuestLocation, Ledger
from osvhpc.net import connections, messages
from osvhpc.telemetry import text

_MOVE_SECONDS = 30


def _choose(job_ledger: Ledger, word: str | None) -> GuestLocation:
    job = job_ledger.folder.name
    if all(agent.sign is presence.Sign.DEAD for agent in presence.survey([job_ledger])[0]):
        raise OsvhpcError(
            f"job {job} is not running, and a console ends with its guest",
            f"those of guests that failed are kept in {places.logs()}",
        )
    if not (guests := job_ledger.guests()):
        raise OsvhpcError(f"job {job} has no guest yet", "try again in a moment")
    for guest in guests:
        if word in (None, guest.name):
            return guest
    names = [guest.name for guest in guests]
    raise UsageError(f"job {job} has no guest {word!r}", suggestion(str(word), names))


async def _show(guest: GuestLocation, follow: bool) -> bool:
    """Says whether the guest has moved to another node."""
    with await messages.call(guest.agent, ReadConsole(guest.name, follow)) as connection:
        connection.break_on_silence()
        try:
            while True:
                match await messages.receive(connection, ConsoleOutput, ConsoleEnd):
                    case ConsoleOutput(output):
                        click.echo(text.console(output), nl=False)
                    case ConsoleEnd(moved):
                        return moved
        except connections.ConnectionLostError:
            if follow:  # the agent ends with the job
                return False
            raise


async def _follow(job_ledger: Ledger, guest: GuestLocation, follow: bool) -> None:
    while await _show(guest, follow):
        for _ in range(_MOVE_SECONDS):
            if (now := job_ledger.locate(guest.number)) and now.node != guest.node:
                guest = now
                break
            await asyncio.sleep(1)


@click.command("console")
@click.argument("job")
@click.argument("guest", required=False)
@click.option("--follow", "-f", is_flag=True, help="Go on until the job ends.")
def command(job: str, guest: str | None, follow: bool) -> None:
    """Print the console of a guest of JOB, by default the first."""
    job_ledger = ledger.find(job)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_follow(job_ledger, _choose(job_ledger, guest), follow))
