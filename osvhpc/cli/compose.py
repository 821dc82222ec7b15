"""`osvhpc compose`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import click

from osvhpc.composer.image import image_writer, root_contents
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
@click.argument("subject", metavar="DIR|PROGRAM|ROOT")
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
    """Make a bootable OSv image of a package's folder, a program of this host, or a root.

    A ROOT is a container image, a root folder or a conda environment, as for `--vm root=`.
    """
    options = image_writer.Options(
        run, set_names(boot), variables(env), allow_missing=allow_missing
    )
    chosen = settings.load(None, [])
    chosen = chosen._replace(kernel=kernel or chosen.kernel)
    form = form or ("qcow2" if output.lower().endswith(_QCOW2_ENDINGS) else "raw")
    if root_contents.is_root(subject):
        with composing.plan_of_root(subject, Path(output), options, chosen, notify) as plan:
            _write(plan, output, form)
    else:
        _write(composing.plan(subject, Path(output), options, chosen.kernel, notify), output, form)


def _write(plan: image_writer.Plan, output: str, form: str) -> None:
    try:
        image_writer.write(plan, Path(output), form)
    except OSError as error:
        if error.filename and PARTIAL not in str(error.filename):
            raise
        message = f"cannot write {output}: {error.strerror}"
        raise OsvhpcError(message, "check its folder's rights and free space") from None
    if not plan.record.boot and "rest" not in plan.record.features:
        notify("the image has no boot line; --boot or --run gives it one")
