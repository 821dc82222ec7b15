"""`osvhpc bench codes`."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict
from pathlib import Path

import click

from osvhpc.bench.codes import suite

_GUEST_WIDTH = 14


@click.command("codes")
@click.argument("names", nargs=-1)
@click.option(
    "--mpi",
    "prefixes",
    multiple=True,
    metavar="PREFIX",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Also try the MPI that is installed there.",
)
@click.option(
    "--timeout",
    type=click.IntRange(1),
    default=600,
    metavar="SECONDS",
    help="A run that takes longer has failed.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the rows as JSON.")
def command(
    names: tuple[str, ...], prefixes: tuple[Path, ...], timeout: int, as_json: bool
) -> None:
    """Run real programs on bare metal and in guests, and compare their results.

    NAMES choose some of them. Exits 1 if any fails or differs.
    """
    cases = suite.choose(names, prefixes)
    width = max(len(name) for name in ("program", *(case.name for case in cases)))

    def show(program: str, guest: str, verdict: str, fallback: str) -> None:
        if not as_json:
            line = f"{program:<{width}}  {guest:<{_GUEST_WIDTH}}  {verdict:<{len(suite.ABSENT)}}"
            click.echo(f"{line}  {fallback}".rstrip())

    show("program", "guest", "verdict", "reason for a fallback")
    rows = []
    for case in cases:
        rows.append(row := suite.run(case, timeout))
        show(row.program, row.guest or "-", row.verdict, row.fallback)
        if row.detail and not as_json:
            click.echo(f"  {row.detail}")
    if as_json:
        click.echo(json.dumps([asdict(row) for row in rows], indent=2))
    sys.exit(1 if any(row.verdict in (suite.DIFFERS, suite.FAILED) for row in rows) else 0)
