"""`python -m tests.lab`."""

import sys
from pathlib import Path

import click

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.processes import shell_status
from tests.lab import node, parts

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def feature_options(function):
    for name, text in reversed(node.FEATURES.items()):
        function = click.option(f"--{name.replace('_', '-')}", is_flag=True, help=text)(function)
    return function


@click.command(context_settings={"allow_interspersed_args": False})
@feature_options
@click.option("--cpu", default="", metavar="FLAGS", help="For the node's CPU, as QEMU takes them.")
@click.option("--vcpus", type=click.IntRange(1, 64), default=node.Spec.vcpus, show_default=True)
@click.option("--module", multiple=True, metavar="NAME", help="Another kernel module to load.")
@click.option("--share", multiple=True, type=FOLDER, help="Writes in it reach the host.")
@click.option("--root", is_flag=True, help="Run the command as root.")
@click.argument("command", nargs=-1)
def main(cpu, vcpus, module, share, root, command, **features):
    """Run COMMAND in the lab node, an emulated machine with a real /dev/kvm.

    The node is built first if need be; with no COMMAND, that is all.
    """
    spec = node.Spec(
        frozenset(name for name, wanted in features.items() if wanted),
        cpu,
        vcpus,
        modules=module,
        own=(Path.cwd(),),
        shares=share,
    )
    try:
        parts.build()
        if command:
            with node.Lab(spec) as lab:
                streams = sys.stdout.buffer, sys.stderr.buffer
                status = lab.call(
                    command, *streams, cwd=Path.cwd(), env=node.environment(), root=root
                )
            sys.exit(shell_status(status))
    except OsvhpcError as error:
        raise click.ClickException(f"{error.message}\n{error.hint}".rstrip()) from None


main(prog_name="python -m tests.lab")
