"""`osvhpc linux`."""

from __future__ import annotations

import json
from pathlib import Path

import click

from osvhpc.composer.debian import cloud_disk
from osvhpc.core.config import settings
from osvhpc.packages.kernels import linux_import, linux_kernels, linux_pull


@click.group("linux")
def command() -> None:
    """Get kernels and build cloud disks for Linux guests."""


@command.command()
def pull() -> None:
    """Download the distribution's kernel through apt or dnf, and store its kernel."""
    click.echo(f"stored Linux {linux_pull.pull().version}")


@command.command("import")
@click.argument(
    "packages",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
)
def import_(packages: tuple[Path, ...]) -> None:
    """Store the kernel in PACKAGES, the .deb or .rpm files of one kernel and its modules."""
    click.echo(f"stored Linux {linux_import.import_packages(packages).version}")


@command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def list_(as_json: bool) -> None:
    """List kernels for the built-in guest. Jobs use the first that has no problem."""
    rows = [
        {"version": k.version, "origin": k.origin, "path": str(k.image), "problem": k.problem()}
        for k in linux_kernels.candidates(settings.load().linux_kernel)
    ]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    for row in rows:
        click.echo(f"{row['version']}  {row['origin']}  {row['problem'] or 'usable'}")
    if not rows:
        click.echo(f"no kernels; {linux_kernels.GET_ONE}", err=True)


@command.command("build-image")
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--include", multiple=True, metavar="PACKAGE,...", help="More Debian packages.")
@click.option("--suite", help="Debian's release; by default the host's, or else stable.")
@click.option("--mirror", metavar="URL", help="Where the packages come from.")
def build_image(
    output: Path, include: tuple[str, ...], suite: str | None, mirror: str | None
) -> None:
    """Build a small Debian image with cloud-init. OUTPUT is qcow2 if its name ends so, else raw."""
    extra = [name for names in include for name in names.split(",") if name]
    cloud_disk.build(output, extra, suite, mirror, lambda step: click.echo(step, err=True))
    click.echo(f"wrote {output}")
