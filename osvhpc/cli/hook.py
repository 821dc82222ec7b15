"""`osvhpc hook`."""

from __future__ import annotations

import contextlib
import os
import socket
import syslog
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from osvhpc.batch.hooks import hook_calls, hook_install, node_setup, openpbs_hook, ownership
from osvhpc.core import places
from osvhpc.core.config import settings
from osvhpc.core.config.options import Settings
from osvhpc.core.errors import OsvhpcError, UsageError

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PLACES = {"torque": "/var/spool/torque/mom_priv", "slurm": "/etc/slurm/slurm.conf"}


@click.group("hook")
def command() -> None:
    """Prologues and epilogues for Torque, OpenPBS and Slurm."""


def _log(message: str) -> None:
    syslog.openlog("osvhpc")
    syslog.syslog(syslog.LOG_WARNING, ascii(message))
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"osvhpc: hook on {socket.gethostname()}: {message}\n"))


def _settle_in() -> None:
    """A hook may start with no PATH, any umask, and no stdout or stderr."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    os.umask(0o022)
    os.chdir("/")
    os.environ["PATH"] = ":".join(filter(os.path.isabs, [*os.get_exec_path(), _SYSTEM_PATH]))


def _sites_settings() -> Settings:
    if os.path.exists(places.site_settings()):
        ownership.require_trusted(places.site_settings())
    return settings.of_site()


def _run(name: str, arguments: Sequence[str]) -> None:
    call = hook_calls.read(name, arguments, os.environ)
    if name in hook_calls.PROLOGUES:
        if call.request:
            node_setup.prologue(call, _sites_settings(), _log)
        return
    try:
        site = _sites_settings().site
    except OsvhpcError as error:  # what is in the usual place can be reclaimed all the same
        _log(error.message)
        site = Settings().site
    (node_setup.stop if name == hook_calls.PRECANCEL else node_setup.epilogue)(call, site, _log)


def _add_hook(name: str, text: str) -> None:
    # The job's name is the user's text, and must not be taken for an option.
    @command.command(name, help=text, context_settings={"allow_interspersed_args": False})
    @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
    def hook(arguments: tuple[str, ...]) -> None:
        try:
            _settle_in()
            _run(name, arguments)
        except Exception as error:  # any status but 0 would requeue the job or mark the node down
            _log(node_setup.words_for(error))


for _name in hook_calls.PROLOGUES:
    _add_hook(_name, "Prepare a job's network and ram disk on this node.")
for _name in hook_calls.EPILOGUES:
    _add_hook(_name, "Reclaim what a job has on this node.")
_add_hook(hook_calls.PRECANCEL, "End a job's guests on this node, as its user.")


def _system_and_place(function: Callable[..., None]) -> Any:
    places_help = f"By default {' or '.join(_PLACES.values())}."
    at = click.option("--at", type=click.Path(path_type=Path), help=places_help)
    return click.argument("system", type=click.Choice([*_PLACES, "openpbs"]))(at(function))


def _refuse_place(at: Path | None) -> None:
    if at:
        raise UsageError("OpenPBS keeps its hooks in the server", "leave out --at")


def _report(system: str, lines: list[str]) -> None:
    click.echo("\n".join(lines) or "no hooks of osvhpc are there")
    if lines and system == "slurm":
        click.echo("do the same on every node, and run `scontrol reconfigure`")


@command.command()
@_system_and_place
def install(system: str, at: Path | None) -> None:
    """Install the hooks on this node, or in OpenPBS's server. The site's own keep running."""
    hook_install.require_trusted_installation()
    site = _sites_settings().site
    if system == "openpbs":
        _refuse_place(at)
        _report(system, openpbs_hook.install(site))
    else:
        act = hook_install.install_torque if system == "torque" else hook_install.install_slurm
        _report(system, act(at or Path(_PLACES[system])))


@command.command()
@_system_and_place
def uninstall(system: str, at: Path | None) -> None:
    """Undo `install`."""
    if system == "openpbs":
        _refuse_place(at)
        _report(system, openpbs_hook.uninstall())
    else:
        act = hook_install.uninstall_torque if system == "torque" else hook_install.uninstall_slurm
        _report(system, act(at or Path(_PLACES[system])))


@command.command()
@click.argument("job")
def release(job: str) -> None:
    """Reclaim what JOB has on this node, if its epilogue never ran."""
    found = node_setup.release(hook_calls.job_id(job), _sites_settings().site, _log)
    click.echo(f"released job {job}" if found else f"nothing here was prepared for job {job}")
