"""`osvhpc gc`."""

from __future__ import annotations

import contextlib
import shutil

import click

from osvhpc.job.state import run_folders
from osvhpc.telemetry import leftovers
from osvhpc.telemetry.text import plain

_DAY = 24 * 3600


@click.command("gc")
@click.option(
    "--older-than",
    type=click.FloatRange(min=0),
    metavar="DAYS",
    help="Also remove the records of jobs that ended this long ago.",
)
def command(older_than: float | None) -> None:
    """Remove what your dead jobs left on this node and in your home.

    Live jobs and saves that a later job can use are never touched."""
    found = leftovers.find(None if older_than is None else older_than * _DAY)
    for path in run_folders.sweep():
        click.echo(f"removed {plain(path)}")
    for path in found.paths:
        with contextlib.suppress(FileNotFoundError):  # a gc on another node was faster
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
            click.echo(f"removed {plain(path)}")
    for job, agent in found.silent:
        notice = f"kept job {job}, whose agent on {agent.node} may be alive; run gc on that node"
        click.echo(f"osvhpc: {plain(notice)}", err=True)
