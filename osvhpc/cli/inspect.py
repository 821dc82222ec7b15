"""`osvhpc inspect`."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path

import click

from osvhpc.composer.image import image_reader
from osvhpc.composer.image.image_reader import ImageFile
from osvhpc.core.config.values import MIB

_DIGEST_SHOWN = 16


def _as_text(image: ImageFile) -> str:
    made = image.record
    rows = [("NAME", "VERSION", "SHA256", "FILES", "MiB")]
    for part in (made.kernel, made.runtime, *made.packages):
        sizes = (str(part.files), f"{part.size / MIB:.1f}")
        rows.append((part.name, part.version or "-", part.sha256[:_DIGEST_SHOWN], *sizes))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    facts = {
        "image": f"{image.path} ({image.format}, {image.size / MIB:.1f} MiB)",
        "boot": made.boot,
        "env": " ".join(f"{name}={value}" for name, value in made.env.items()),
        "commands": ", ".join(made.provides),
        "features": ", ".join(made.features),
    }
    lines = [f"{name + ':':9} {value}" for name, value in facts.items() if value]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", *table])


@click.command("inspect")
@click.argument("path", metavar="IMAGE")
@click.option("--json", "as_json", is_flag=True, help="Print the whole record as JSON.")
def command(path: str, as_json: bool) -> None:
    """Show what went into an image: its kernel, packages, digests and sizes."""
    with image_reader.opened(Path(path)) as image:
        fields = asdict(image.record) | {"disk": {"format": image.format, "size": image.size}}
        click.echo(os.fsencode(json.dumps(fields, indent=2) if as_json else _as_text(image)))
