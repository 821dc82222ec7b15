"""`osvhpc report`."""

from __future__ import annotations

from pathlib import Path

import click

from osvhpc.cli.metrics import deliver
from osvhpc.telemetry import report, status


@click.command("report")
@click.argument("job")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="By default osvhpc-ID.html here. - is stdout.",
)
def command(job: str, output: Path | None) -> None:
    """Write one HTML page with JOB's timeline, plots and totals."""
    found = status.of(job)
    path = output or Path(f"osvhpc-{found.ledger.folder.name}.html")
    deliver(report.page(found), path)
    if not output:
        click.echo(path)
