"""MPICH's Hydra has no agent to start ranks through, so the rank proxy goes before each program
on its command line. A wrong guess at a program's place would run it on the host, so an option that
is not known here is refused."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence

from osvhpc.core.errors import UsageError

_BY_VALUES = {
    0: "h help info version verbose v debug l prepend-rank profile genvnone genvall envnone envall "
    "enable-x disable-x report-bindings enable-auto-cleanup disable-auto-cleanup hybrid-hosts "
    "enable-hostname-propagation disable-hostname-propagation pmi-port print-all-exitcodes "
    "skip-launch-node",
    1: "n np ppn f hostfile machinefile machine machines machinelist host hosts hostlist rankmap "
    "genvlist envlist wdir configfile output-from prepend-pattern outfile errfile "
    "outfile-pattern errfile-pattern memory-alloc-kinds launcher launcher-exec bootstrap "
    "bootstrap-exec rmk topolib binding bind-to map-by membind demux gpus-per-proc "
    "gpu-subdevs-per-proc iface localhost nameserver order-nodes usize",
    2: "genv env",
}
OPTIONS = {name: count for count, names in _BY_VALUES.items() for name in names.split()}
"""How many values each takes."""
_HELP = ("-h", "-help", "--help")
_BY_HAND = "mpiexec ... osvhpc exec PROGRAM"


def _take_option(rest: list[str]) -> tuple[str, list[str]]:
    """Removes an option from REST, and gives its name and values. As in Hydra, dashes and case
    do not count, and what follows `=` is the next word."""
    word = rest.pop(0)
    name, equals, value = word.lstrip("-").partition("=")
    name = name.lower()
    if name not in OPTIONS:
        raise UsageError(
            f"{word} is not one of the options of MPICH's mpiexec that osvhpc knows",
            f"check its spelling, or place the proxy yourself: {_BY_HAND}",
        )
    count = OPTIONS[name]
    if equals and not count:
        raise UsageError(f"-{name} takes no value", f"write -{name} alone")
    rest[:0] = [value] if equals else []
    if count == 2 and rest and ("=" in rest[0] or rest[0] in _HELP):
        count = 1
    if len(rest) < count:
        raise UsageError(f"-{name} lacks a value", "see `mpiexec -help`")
    return name, [rest.pop(0) for _ in range(count)]


def _parts(arguments: Sequence[str]) -> Iterator[tuple[list[tuple[str, list[str]]], list[str]]]:
    """The options and the command between each two colons."""
    rest = list(arguments)
    while rest:
        options = []
        while rest and rest[0].startswith("-"):
            options.append(_take_option(rest))
        end = rest.index(":") if ":" in rest else len(rest)
        yield options, rest[:end]
        del rest[: end + 1]


def _letting_through(name: str, values: list[str], needed: Sequence[str]) -> list[str]:
    """The option's words. One that holds variables back must let the NEEDED ones pass."""
    if needed and name in ("genvnone", "envnone", "genvlist", "envlist"):
        return [f"-{name[:-4]}list", ",".join((*values, *needed))]
    return [f"-{name}", *values]


def place(arguments: Sequence[str], proxy: Sequence[str], needed: Sequence[str]) -> list[str]:
    """ARGUMENTS with PROXY before each program. NEEDED names the variables that it reads."""
    result: list[str] = []
    for options, command in _parts(arguments):
        result += [":"] if result else []
        for name, values in options:
            result += _letting_through(name, values, needed)
        by_hand = command[1:2] == ["exec"] and os.path.basename(command[0]) == "osvhpc"
        result += [*proxy, *command] if command and not by_hand else command
    return result


def _configuration(mpiexec: str, arguments: Sequence[str], env: Mapping[str, str]) -> str | None:
    """The one file from which Hydra will take more arguments."""
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(mpiexec)))
    paths = (
        *(v[0] for options, _ in _parts(arguments) for name, v in options if name == "configfile"),
        env.get("HYDRA_CONFIG_FILE", ""),
        f"{env.get('HOME', '')}/.mpiexec.hydra.conf",
        os.path.join("/" if prefix == "/usr" else prefix, "etc/mpiexec.hydra.conf"),
    )
    return next((path for path in paths if os.access(path, os.R_OK)), None)


def _refuse_programs_in(path: str) -> None:
    lines = []
    if regular := os.path.isfile(path):  # reading a pipe would leave Hydra nothing
        with open(path, errors="replace") as file:
            lines = [line.split() for line in file if not line.lstrip().startswith("#")]
    if not regular or any(command for line in lines for _, command in _parts(line)):
        raise UsageError(
            f"osvhpc cannot put a program that {path} names into a guest",
            "name the programs on the command line, with colons between them",
        )


def command_line(
    mpiexec: str,
    arguments: Sequence[str],
    env: Mapping[str, str],
    proxy: Sequence[str],
    needed: Sequence[str],
) -> list[str]:
    if path := _configuration(mpiexec, arguments, env):
        _refuse_programs_in(path)
    given = {name for options, _ in _parts(arguments) for name, _ in options}
    if env.get("HYDRA_ENV", "all") != "all" and not given & {"genvall", "genvnone", "genvlist"}:
        arguments = ["-genvnone", *arguments]
    # By its full path, Hydra finds its proxy beside itself, whatever PATH holds.
    return [os.path.abspath(mpiexec), *place(arguments, proxy, needed)]
