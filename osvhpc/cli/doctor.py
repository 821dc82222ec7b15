"""`osvhpc doctor`."""

from __future__ import annotations

import json
import sys

import click

from osvhpc.bench import doctor
from osvhpc.telemetry import text


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def command(as_json: bool) -> None:
    """Say what this host lacks, and how to mend it.

    Boots a guest of each kind that it can. Exits 1 if no MPI job could run.
    """
    findings = list(doctor.examine())
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        rows = [["PART", "STATE", "DETAIL"]]
        for finding in findings:
            rows.append([finding.part, finding.state, finding.detail])
            rows += [["", "", f"-> {finding.cure}"]] if finding.cure else []
        click.echo(text.table(rows))
    sys.exit(int(any(finding.state == doctor.FAULT for finding in findings)))
