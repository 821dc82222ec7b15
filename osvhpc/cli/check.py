"""`osvhpc check`."""

from __future__ import annotations

import json
import os
import sys

import click
from msgspec.structs import asdict

from osvhpc.composer.check.compatibility import Report, check
from osvhpc.core.programs import find_program


def _as_json(report: Report) -> str:
    members = report.closure.members[1:] if report.closure else ()
    return json.dumps(
        {
            "program": report.program,
            "ok": not report.problems,
            "problems": [asdict(finding) for finding in report.problems],
            "notes": [asdict(finding) for finding in report.notes],
            "libraries": [member.real_path for member in members],
        },
        indent=2,
    )


def _as_text(report: Report) -> str:
    if report.problems:
        lines = [f"{report.program} cannot run on OSv:", *(f"  {each}" for each in report.problems)]
        if all(each.kind not in ("missing-library", "architecture") for each in report.problems):
            lines.append("It needs a Linux guest (--guest linux).")
    else:
        lines = [f"{report.program} runs on OSv."]
        if report.notes:
            lines.append(
                "It is not expected to need these imports. A call to one would end the job:"
            )
            lines += [f"  {each}" for each in report.notes]
    return "\n".join(lines)


@click.command("check")
@click.argument("program")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(program: str, as_json: bool) -> None:
    """Say whether PROGRAM runs correctly on OSv, and if not, why.

    Exits 0 if it does and 1 if it does not.
    """
    report = check(find_program(program, also_here=True), os.environ, os.getcwd())
    click.echo(os.fsencode(_as_json(report) if as_json else _as_text(report)))
    sys.exit(1 if report.problems else 0)
