"""How `osvhpc package` shows packages. What their authors wrote cannot drive the terminal."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from osvhpc.packages.mpm.run_yaml import RunFile
from osvhpc.packages.store.package_store import Stored

Row = dict[str, Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def plain(value: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def notify(line: str) -> None:
    click.echo(f"osvhpc: {plain(line)}", err=True)


def announce(verb: str, label: str, sha256: str) -> None:
    click.echo(f"{verb} {plain(label)}  sha256:{sha256[:12]}")


def stored_row(stored: Stored) -> Row:
    return stored.manifest.to_json() | {
        "sha256": stored.sha256,
        "size": stored.size,
        "origin": stored.origin,
        "release": stored.release,
        "archive": str(stored.archive),
    }


def run_row(run: RunFile | None) -> Row:
    sets = {
        name: {
            "bootcmd": each.bootcmd or None,
            "base": each.base and ":".join(each.base),
            "env": each.env,
        }
        for name, each in (run.sets if run else {}).items()
    }
    return {
        "runtime": run.runtime if run else None,
        "config_set": sets,
        "config_set_default": list(run.defaults) if run else [],
    }


def table(rows: Sequence[Row], columns: Sequence[str], *, as_json: bool, if_empty: str) -> None:
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    if not rows:
        notify(if_empty)
        return
    lines = [[name.upper() for name in columns]]
    for row in rows:
        shown = row | {"sha256": (row.get("sha256") or "")[:12]}
        lines.append([plain(shown[name] or "-") for name in columns])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def _lines(values: Mapping[str, Any], indent: str) -> Iterable[str]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield f"{indent}{plain(name)}:"
            yield from _lines(value, f"{indent}  ")
        elif value not in (None, [], {}):
            text = ", ".join(value) if isinstance(value, list) else value
            yield f"{indent}{plain(name)}: {plain(text)}".rstrip()


def details(row: Row, *, as_json: bool) -> None:
    click.echo(json.dumps(row, indent=2) if as_json else "\n".join(_lines(row, "")))
