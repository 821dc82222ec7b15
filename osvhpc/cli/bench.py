"""`osvhpc bench`."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from osvhpc import __version__
from osvhpc.bench import (
    bed,
    chart,
    checkpointing,
    figures,
    launching,
    pausing,
    proxying,
    rooted,
    telemetry,
    virtualizing,
    working,
)
from osvhpc.bench.bed import Bed
from osvhpc.bench.figures import Figure
from osvhpc.core.files import write_text

Measure = Callable[[Bed], Iterable[Figure]]
_FORMAT = 1
_OWN_OUTPUT = ("codes", "compose", "telemetry")
_MEASURES: dict[str, tuple[str, Measure]] = {
    "launch": ("Time a two-rank job, and measure its memory.", launching.launch),
    "root": ("Time a warm launch with root=, and one in a sandbox.", rooted.launch),
    "second": ("Time a job's later mpirun, with its guests up.", launching.second),
    "solver": ("Time simpleFoam's start-up and steps.", working.solver),
    "messages": ("Measure latency and bandwidth, in and between guests.", working.messages),
    "files": ("Measure large and small files in the working folder.", working.files),
    "calls": ("Time small calls on a file, and lines of output.", proxying.calls),
    "children": ("Time fork, exec and wait.", working.children),
    "checkpoint": ("Time saves, and weigh what they write.", checkpointing.checkpoint),
    "compute": ("Under KVM: arithmetic, memory bandwidth and noise.", virtualizing.compute),
    "exits": ("Under KVM: exits for a call, a message and a second.", virtualizing.exits),
    "pause": ("Time suspending, resuming and moving.", pausing.pause),
}


def _sampling(place: Bed) -> Iterable[Figure]:
    for subject in place.subjects[1:]:
        if not subject.is_image:
            share = telemetry.measure(subject.flags[1]).share
            yield Figure("telemetry's share of a job's CPU time", "%", subject.name, [share * 100])


def _options() -> list[click.Parameter]:
    file = click.Path(dir_okay=False, path_type=Path)
    return [
        click.Option(["--runs"], type=click.IntRange(1, 1000), default=5, help="For each figure."),
        click.Option(["--image"], metavar="IMAGE", help="A cloud image with Open MPI, to compare."),
        click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
        click.Option(["--chart", "chart_file"], type=file, help="Also write an SVG chart."),
    ]


def _run(
    measures: Sequence[Measure],
    runs: int,
    image: str | None,
    as_json: bool,
    chart_file: Path | None,
) -> None:
    image = os.path.abspath(image) if image and os.path.isfile(image) else image
    with bed.made(runs, image, lambda text: click.echo(f"osvhpc: {text}", err=True)) as place:
        found = [figure for measure in measures for figure in measure(place)]
    cores, kernel = len(os.sched_getaffinity(0)), place.kernel and place.kernel.version
    how = "KVM" if place.accel == "kvm" else "emulated, without KVM"
    title = f"{how}; {cores} cores; " + (f"OSv {kernel}" if kernel else "no OSv kernel")
    facts = {"format": _FORMAT, "osvhpc": __version__, "kvm": place.accel == "kvm"}
    facts |= {"cores": cores, "kernel": kernel, "figures": figures.records(found)}
    click.echo(json.dumps(facts, indent=2) if as_json else f"{title}\n{figures.table(found)}")
    if chart_file:
        write_text(chart_file.absolute(), chart.svg(found, title))


class _Benchmarks(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*self.commands, *_OWN_OUTPUT]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _OWN_OUTPUT:
            return super().get_command(ctx, cmd_name)
        found: click.Command = importlib.import_module(f"osvhpc.cli.bench_{cmd_name}").command
        return found


@click.group("bench", cls=_Benchmarks, invoke_without_command=True, params=_options())
@click.pass_context
def command(context: click.Context, /, **options: Any) -> None:
    """Measure bare metal and each kind of guest in turn.

    With no command it runs those from launch to pause, and telemetry. Ratios are to each
    measure's first subject.
    """
    if not context.invoked_subcommand:
        _run([*(measure for _, measure in _MEASURES.values()), _sampling], **options)
    elif any(
        context.get_parameter_source(name) != click.core.ParameterSource.DEFAULT for name in options
    ):
        raise click.UsageError(f"put the options after `{context.invoked_subcommand}`")


def _add(name: str, text: str, measure: Measure) -> None:
    def run(**options: Any) -> None:
        _run([measure], **options)

    command.add_command(click.Command(name, callback=run, params=_options(), help=text))


for _name, (_text, _measure) in _MEASURES.items():
    _add(_name, _text, _measure)
_add("ranks", "Measure a rank's cost on the host, and 64 ranks beside 32.", proxying.ranks)
_add("scale", "Start 1, 2, 4, 8 and 16 guests on this node.", launching.scale)


@command.command()
@click.argument("count", type=click.IntRange(1), default=200)
def soak(count: int) -> None:
    """Launch COUNT two-rank jobs in a row (200), and fail if one does."""
    _run([lambda place: launching.soak(place, count)], 1, None, False, None)
