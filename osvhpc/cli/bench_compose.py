"""`osvhpc bench compose`."""

from __future__ import annotations

import json
from dataclasses import asdict

import click

from osvhpc.bench import compose
from osvhpc.cli.compose import notify
from osvhpc.core.config import settings
from osvhpc.core.config.values import MIB


@click.command("compose")
@click.option("--runs", type=click.IntRange(1), default=5, help="Times are medians of so many.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(runs: int, as_json: bool) -> None:
    """Time composing the simpleFoam image, beside `cp` of the same files."""
    found = compose.measure(runs, settings.load().kernel, notify)
    few = compose.FEW_FILES
    lines = (
        f"image           {found.image_bytes / MIB:.0f} MiB",
        f"cp              {found.cp:.3f} s",
        f"composing       {found.compose:.3f} s, {found.compose / found.cp:.1f} times cp",
        f"whole command   {found.command:.3f} s, {found.command / found.cp:.1f} times cp",
        f"peak memory     {found.peak_memory / MIB:.0f} MiB",
        f"{few:<6}files     {found.few_files:.3f} s",
        f"{10 * few:<6}files     {found.many_files:.3f} s, "
        f"{found.many_files / found.few_files:.1f} times as long",
    )
    click.echo(json.dumps(asdict(found), indent=2) if as_json else "\n".join(lines))
