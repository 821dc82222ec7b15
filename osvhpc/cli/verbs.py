"""The verbs of `osvhpc`. Each module is imported only when its verb is used."""

from __future__ import annotations

import importlib

import click

from osvhpc import __version__

_MODULES = (
    *("bench", "check", "compose", "doctor", "hook", "inspect"),
    *("job", "kernel", "linux", "package", "run", "shims"),
)
_MONITORING = ("ps", "console", "debug", "gc", "metrics", "report")
_SNAPSHOT = ("suspend", "resume", "checkpoint", "migrate")
_LAUNCH_HELP = {
    "mpirun": (
        "[OPTIONS] MPIRUN_ARGS...",
        "Run an MPI job in guests.\n\nAll that follows these options goes to your own mpirun.",
    ),
    "exec": (
        "[OPTIONS] PROGRAM [ARGS]...",
        "Run one program in a guest, alone or as a rank under any launcher.",
    ),
}


def _launch_help(name: str) -> click.Command:
    """Only describes the verb: cli.launch runs it."""
    usage, text = _LAUNCH_HELP[name]
    options: list[click.Parameter] = [
        click.Option(["--guest"], metavar="auto|osv|linux", help="The kind of guest."),
        click.Option(["--vm"], metavar="KEY=VALUE,...", help="For example ram=2G,vcpus=4."),
    ]
    return click.Command(name, params=options, help=text, options_metavar=usage)


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_LAUNCH_HELP, *_MODULES, *_MONITORING, *_SNAPSHOT]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _LAUNCH_HELP:
            return _launch_help(cmd_name)
        if cmd_name not in (*_MODULES, *_MONITORING, *_SNAPSHOT):
            return None
        module, name = ("snapshot", cmd_name) if cmd_name in _SNAPSHOT else (cmd_name, "command")
        command: click.Command = getattr(importlib.import_module(f"osvhpc.cli.{module}"), name)
        return command


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="osvhpc %(version)s")
def osvhpc() -> None:
    """Run unmodified MPI programs in OSv unikernel or Linux guests."""
