"""`osvhpc metrics`."""

from __future__ import annotations

import itertools
from importlib import resources
from pathlib import Path

import click

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.files import replacing
from osvhpc.telemetry import metrics, status


def deliver(text: str, output: Path | None) -> None:
    """A file is replaced in one step, so a collector never reads half of it."""
    data = text.encode()
    if output is None or str(output) == "-":
        click.echo(data, nl=False)
        return
    if not output.parent.is_dir():
        raise UsageError(f"there is no folder {output.parent}", "make it, or name another file")
    try:
        if output.exists() and not output.is_file():  # such as /dev/stdout
            output.write_bytes(data)
            return
        with replacing(output.resolve()) as partial:
            partial.write_bytes(data)
    except OSError as error:
        raise OsvhpcError(
            f"cannot write {output}: {error.strerror}", "check its folder's rights and free space"
        ) from None


@click.command("metrics")
@click.argument("job", required=False)
@click.option(
    "--format",
    "form",
    type=click.Choice(["prometheus", "influx"]),
    default="prometheus",
    show_default=True,
)
@click.option("--all", "-a", "ended", is_flag=True, help="Include jobs that have ended.")
@click.option("--history", is_flag=True, help="With influx: every sample that was kept.")
@click.option("--dashboard", is_flag=True, help="Print a Grafana dashboard instead.")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, readable=False, path_type=Path),
    help="Replace this file in one step, as node_exporter's textfile collector needs.",
)
def command(
    job: str | None, form: str, ended: bool, history: bool, dashboard: bool, output: Path | None
) -> None:
    """Print the metrics of JOB, or of all your live jobs."""
    if dashboard:
        deliver(resources.files("osvhpc").joinpath("data/grafana.json").read_text(), output)
        return
    if history and form != "influx":
        raise UsageError("Prometheus's text holds one moment only", "add --format influx")
    found = status.listing(ended=ended) if job is None else [status.of(job)]
    sources = [metrics.history, metrics.points] if history else [metrics.points]
    points = itertools.chain.from_iterable(source(each) for each in found for source in sources)
    deliver((metrics.influx if form == "influx" else metrics.prometheus)(points), output)
