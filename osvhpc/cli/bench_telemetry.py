"""`osvhpc bench telemetry`."""

from __future__ import annotations

import json

import click

from osvhpc.bench import telemetry
from osvhpc.telemetry import text

_KINDS = ("osv", "linux")


@click.command("telemetry")
@click.option("--guest", type=click.Choice(_KINDS), help="By default, both kinds.")
@click.option(
    "--seconds",
    type=click.IntRange(1, 3600),
    default=5,
    show_default=True,
    help="How long each job is watched.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(guest: str | None, seconds: int, as_json: bool) -> None:
    """Measure what sampling costs, as a share of a one-rank job's CPU time."""
    costs = [telemetry.measure(kind, seconds) for kind in ([guest] if guest else _KINDS)]
    if as_json:
        click.echo(json.dumps([cost._asdict() | {"share": cost.share} for cost in costs], indent=2))
        return
    rows = [["GUEST", "SAMPLES", "CPU PER SAMPLE", "INTERVAL", "JOB'S CPU PER INTERVAL", "SHARE"]]
    for cost in costs:
        sample = f"{cost.sample_cpu_seconds * 1000:.1f} ms"
        times = map(text.duration, (cost.interval, cost.job_cpu_seconds))
        rows.append([cost.guest, str(cost.samples), sample, *times, f"{cost.share:.2%}"])
    click.echo(text.table(rows))
