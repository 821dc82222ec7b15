"""Finds the commands on an srun line, which is read as srun's own getopt_long reads it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

# Those of Slurm 20.11 to 26.05. An option whose value is optional has it only after a `=`.
_WITH_VALUE = (
    "accel-bind account acctg-freq autocomplete bb bbf bcast-exclude begin chdir cluster "
    "cluster-constraint clusters comment constraint container container-id context core-spec "
    "cores-per-socket cpu-bind cpu-freq cpu_bind cpus-per-gpu cpus-per-task deadline delay-boot "
    "dependency distribution epilog error exclude export extra extra-node-info gid gpu-bind "
    "gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags het-group hint "
    "ignore-signals input job-name jobid licenses mail-type mail-user mcs-label mem mem-bind "
    "mem-per-cpu mem-per-gpu mem-update mincpus mpi msg-timeout network nodefile nodelist nodes "
    "ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket ntasks-per-tres "
    "open-mode output pack-group partition power prefer priority profile prolog qos relative "
    "reservation resources runtime segment signal slurmd-debug sockets-per-node switches "
    "task-epilog task-prolog tasks-per-node thread-spec threads threads-per-core time time-min "
    "tmp treewidth tres-bind tres-per-task uid wait wckey"
)
_ALONE = (
    "async bcast compress consolidate-segments contiguous debugger-test disable-status exact "
    "exclusive external-launcher help hold immediate interactive kill-on-bad-exit label multi-prog "
    "nice no-allocate no-kill oom-kill-step overcommit overlap oversubscribe parsable preserve-env "
    "propagate pty quiet quit-on-interrupt reboot resv-ports send-libs spread-job spread-segments "
    "stepmgr test-only unbuffered usage use-min-nodes verbose version wait-for-children whole x11"
)
_TAKES_VALUE = dict.fromkeys(_WITH_VALUE.split(), True) | dict.fromkeys(_ALONE.split(), False)
_LETTERS_WITH_VALUE, _LETTERS_WITH_OPTIONAL = "AbBcCdDeFGiJLmMnNopqrStTwWx", "IkK"


class Part(NamedTuple):
    """What stands between two colons: one component of a step."""

    words: list[str]
    """Its options, as typed."""
    options: dict[str, str]
    """Their values, by whole name or by letter."""
    command: list[str]


def _long(word: str, rest: list[str], help_text: Callable[[], str]) -> tuple[str, str]:
    name, equals, value = word.removeprefix("--").partition("=")
    names = [name] if name in _TAKES_VALUE else [n for n in _TAKES_VALUE if n.startswith(name)]
    if names:  # if they are several, srun refuses the line
        name, takes_value = names[0], _TAKES_VALUE[names[0]]
    else:  # a site's plug-in has added it
        takes_value = not equals and bool(re.search(rf"--{re.escape(name)}[\w-]*=", help_text()))
    return name, rest.pop(0) if takes_value and not equals and rest else value


def _short(word: str, rest: list[str]) -> tuple[str, str]:
    """Of a group of letters, the one that may have a value."""
    for end, letter in enumerate(word[1:], start=2):
        if letter in _LETTERS_WITH_VALUE and not word[end:] and rest:
            return letter, rest.pop(0)
        if letter in _LETTERS_WITH_VALUE + _LETTERS_WITH_OPTIONAL:
            return letter, word[end:]
    return word[-1], ""


def parts(arguments: Sequence[str], help_text: Callable[[], str]) -> Iterator[Part]:
    """HELP_TEXT gives `srun --help`, and is asked only about an option that is not Slurm's own."""
    rest = list(arguments)
    while True:
        given, options = list(rest), {}
        while rest and rest[0].startswith("-") and rest[0] != "-" and (word := rest.pop(0)) != "--":
            name, value = _long(word, rest, help_text) if word[1] == "-" else _short(word, rest)
            options[name] = value
        end = rest.index(":") if ":" in rest else len(rest)
        yield Part(given[: len(given) - len(rest)], options, rest[:end])
        if end == len(rest):
            return
        del rest[: end + 1]
