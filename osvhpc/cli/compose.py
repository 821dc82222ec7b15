"""`osvhpc compose`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import click

from osvhpc.composer.image import image_writer
from osvhpc.core.config import settings
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.files import PARTIAL
from osvhpc.guests.osv import composing

_QCOW2_ENDINGS = (".qcow2", ".qcow", ".qemu")


def notify(text: str) -> None:
    click.echo(os.fsencode(f"osvhpc: {text}"), err=True)


def variables(given: Iterable[str]) -> dict[str, str]:
    pairs = [text.partition("=") for text in given]
    for name, equals, value in pairs:
        if not (name and equals):
            raise UsageError(f"--env {name}{equals}{value} sets nothing", "write --env NAME=VALUE")
    return {name: value for name, _, value in pairs}


def set_names(given: Iterable[str]) -> tuple[str, ...]:
    return tuple(name.strip() for text in given for name in text.split(",") if name.strip())


@click.command("compose")
@click.argument("subject", metavar="DIR|PROGRAM")
@click.option("-o", "--output", required=True, metavar="IMAGE", help="The image to write.")
@click.option("--format", "form", type=click.Choice(["raw", "qcow2"]), help="Else by the name.")
@click.option("--run", metavar="LINE", help="The boot line, in OSv's syntax.")
@click.option("--boot", multiple=True, metavar="SET", help="A set of run.yaml to boot.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="Wins over a set's value.")
@click.option("--kernel", metavar="NAME", help="One of `osvhpc kernel list`.")
@click.option("--allow-missing", is_flag=True, help="Only warn of what a program lacks.")
def command(
    subject: str,
    output: str,
    form: str | None,
    run: str | None,
    boot: tuple[str, ...],
    env: tuple[str, ...],
    kernel: str | None,
    allow_missing: bool,
) -> None:
    """Make a bootable OSv image of a package's folder, or of a program of this host."""
    options = image_writer.Options(
        run, set_names(boot), variables(env), allow_missing=allow_missing
    )
    kernel = kernel or settings.load(None, []).kernel
    plan = composing.plan(subject, Path(output), options, kernel, notify)
    form = form or ("qcow2" if output.lower().endswith(_QCOW2_ENDINGS) else "raw")
    try:
        image_writer.write(plan, Path(output), form)
    except OSError as error:
        if error.filename and PARTIAL not in str(error.filename):
            raise
        message = f"cannot write {output}: {error.strerror}"
        raise OsvhpcError(message, "check its folder's rights and free space") from None
    if not plan.record.boot and "rest" not in plan.record.features:
        notify("the image has no boot line; --boot or --run gives it one")
