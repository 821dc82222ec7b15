"""Runs tests under KVM: `python -m tests.lab.suite [OPTIONS] PYTEST_ARGUMENTS`.

Where KVM works they run directly. Elsewhere they run twice: first emulated, which fills the caches
at full speed and shows the faults that are not KVM's, and then in the lab node.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.processes import shell_status
from tests.lab import node


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--cpu", default="", metavar="FLAGS", help="Use the lab node, with this CPU.")
@click.option("--module", multiple=True, metavar="NAME", help="For the lab node's kernel.")
@click.option("--root", is_flag=True, help="Be root in the lab node, as tests on a cluster must.")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def main(cpu, module, root, arguments):
    """Run pytest with ARGUMENTS, and with guests under KVM."""
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    try:
        if not cpu and node.host_has_kvm():
            status = subprocess.call(pytest, env=os.environ | {"OSVHPC_TEST_ACCEL": "kvm"})
            sys.exit(shell_status(status))
        with tempfile.TemporaryDirectory() as keep:
            env = node.environment() | {"OSVHPC_TEST_KEEP": keep}
            click.echo("lab: first under emulation, to fill the caches", err=True)
            subprocess.call(pytest, env=env | {"OSVHPC_TEST_ACCEL": "tcg"})
            click.echo("lab: now under KVM, in the lab node", err=True)
            own = (Path(keep), Path.cwd())
            with node.Lab(node.Spec(cpu=cpu, modules=module, own=own)) as lab:
                streams = sys.stdout.buffer, sys.stderr.buffer
                status = lab.call(pytest, *streams, cwd=Path.cwd(), env=env, root=root)
            sys.exit(shell_status(status))
    except OsvhpcError as error:
        raise click.ClickException(f"{error.message}\n{error.hint}".rstrip()) from None


main(prog_name="python -m tests.lab.suite")
