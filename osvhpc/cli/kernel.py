"""`osvhpc kernel`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from osvhpc.cli import progress
from osvhpc.core.config import settings
from osvhpc.packages.kernels import osv_import, osv_kernels


@click.group("kernel")
def command() -> None:
    """Get and list OSv kernels."""


@command.command()
@click.argument("version", default=osv_import.NEWEST_RELEASE)
@click.option("--from", "base", metavar="URL", help="A mirror, with a folder for each version.")
def pull(version: str, base: str | None) -> None:
    """Download one of OSv's releases."""
    with progress.downloads() as report:
        kernel = osv_import.pull(version, base, report)
    click.echo(f"stored kernel {kernel.name}")


@command.command("import")
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--name", help="Its name in the store; by default, its version.")
def import_(path: Path, name: str | None) -> None:
    """Store the kernel in PATH: a built OSv source tree, or a folder of release files."""
    click.echo(f"stored kernel {osv_import.import_folder(path, name).name}")


@command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def list_(as_json: bool) -> None:
    """List the stored kernels. A star marks the one that jobs use."""
    stored, faults = osv_kernels.survey()
    for fault in faults:
        click.echo(fault.render(), err=True, nl=False)
    default = settings.load().kernel or (stored[0].name if stored and not faults else None)
    if as_json:
        rows = [
            {"name": k.name, "version": k.version, "sha256": k.sha256, "default": k.name == default}
            for k in stored
        ]
        click.echo(json.dumps(rows, indent=2))
        return
    if not stored and not faults:
        click.echo(f"no kernels; {osv_kernels.GET_ONE}", err=True)
    width = max((len(kernel.name) for kernel in stored), default=0)
    for kernel in stored:
        star = "*" if kernel.name == default else " "
        click.echo(
            f"{star} {kernel.name:{width}}  OSv {kernel.version}  sha256:{kernel.sha256[:12]}"
        )
