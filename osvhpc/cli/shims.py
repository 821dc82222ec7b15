"""`osvhpc shims`."""

import click

from mpirun_shim import shims


@click.command("shims")
def command() -> None:
    """Print the folder of our mpirun, mpiexec and qsub, to put on PATH."""
    click.echo(shims.folder())
