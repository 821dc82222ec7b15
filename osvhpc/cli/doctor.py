"""`osvhpc doctor`."""

from __future__ import annotations

import json
import os
import re
import sys

import click

from osvhpc.bench import doctor
from osvhpc.telemetry import text


def _without_home(words: str) -> str:
    """The home's path holds the user's name, which a bug report can do without."""
    home = os.path.expanduser("~").rstrip("/")
    return re.sub(rf"(?<!\S){re.escape(home)}(?=/)", "~", words) if home else words


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def command(as_json: bool) -> None:
    """Say what this host lacks, and how to mend it.

    Ends with a small job in each kind of guest. The output is meant for bug reports too.
    Exits 1 if no MPI job could run.
    """
    findings = list(doctor.examine())
    if as_json:
        click.echo(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        rows = [["PART", "STATE", "DETAIL"]]
        for finding in findings:
            rows.append([finding.part, finding.state, _without_home(finding.detail)])
            rows += [["", "", f"-> {_without_home(finding.cure)}"]] if finding.cure else []
        click.echo(text.table(rows))
    sys.exit(int(any(finding.state == doctor.FAULT for finding in findings)))
