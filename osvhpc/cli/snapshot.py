"""`osvhpc suspend`, `resume`, `checkpoint` and `migrate`."""

from __future__ import annotations

import asyncio

import click

from osvhpc.core.config.values import MIB
from osvhpc.job.protocol.snapshot import Phase
from osvhpc.job.snapshot import coordinator
from osvhpc.job.state import ledger
from osvhpc.job.state.saves import Save


def _save(job: str, phase: Phase) -> Save:
    return asyncio.run(coordinator.save(ledger.find(job), phase))


def _saved(save: Save) -> str:
    guests = f"{len(save.guests)} guest{'s' * (len(save.guests) != 1)}"
    return f"saved {guests} of job {save.job} ({save.size / MIB:.0f} MiB)"


@click.command()
@click.argument("job")
def suspend(job: str) -> None:
    """Save all of JOB's guests to disk, and end their QEMU processes."""
    click.echo(f"{_saved(_save(job, 'suspend'))}; it waits for `osvhpc resume`")


@click.command()
@click.argument("job")
@click.option("--stop", is_flag=True, help="End the job once it is saved.")
def checkpoint(job: str, stop: bool) -> None:
    """Save JOB for a later job to go on from."""
    save = _save(job, "stop" if stop else "checkpoint")
    click.echo(f"{_saved(save)}{', and stopped it' * stop}; it goes on with:\n{save.restored_by}")


@click.command()
@click.argument("job")
def resume(job: str) -> None:
    """Carry on with a suspended JOB."""
    asyncio.run(coordinator.resume(job_ledger := ledger.find(job)))
    click.echo(f"resumed job {job_ledger.job().id}")


@click.command()
@click.argument("job")
@click.argument("subject", metavar="GUEST|NODE")
@click.option("--to", metavar="NODE", help="One of the job's nodes; by default, a spare one.")
def migrate(job: str, subject: str, to: str | None) -> None:
    """Move one of JOB's guests, or all that are on a node, while they run."""
    for move in asyncio.run(coordinator.migrate(ledger.find(job), subject, to)):
        click.echo(
            f"moved {move.guest} from {move.origin} to {move.target}; "
            f"it paused for {move.pause * 1000:.0f} ms"
            + f", and needs {move.origin} until its present ranks end: {move.tie}"
            * bool(move.tie)
        )
