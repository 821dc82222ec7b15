"""sbatch's own options, as an #SBATCH line or our command line has them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from osvhpc.batch.submit.qsub import DASHES, Option
from osvhpc.core.errors import UsageError

PREFIX = "#SBATCH"
SIZES = ("nodes", "ntasks")
"""The options that say how large a job is."""
NEXT_COMPONENT = "hetjob"
_LETTERS = {
    "A": "account",
    "B": "extra-node-info",
    "C": "constraint",
    "D": "chdir",
    "F": "nodefile",
    "G": "gpus",
    "J": "job-name",
    "L": "licenses",
    "M": "clusters",
    "N": "nodes",
    "S": "core-spec",
    "a": "array",
    "b": "begin",
    "c": "cpus-per-task",
    "d": "dependency",
    "e": "error",
    "i": "input",
    "m": "distribution",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}
_SWITCH_LETTERS = {
    "H": "hold",
    "O": "overcommit",
    "Q": "quiet",
    "W": "wait",
    "k": "no-kill",
    "s": "oversubscribe",
    "v": "verbose",
}
# Long options that never take the next word as their value.
_SWITCH = re.compile(
    "|".join(_SWITCH_LETTERS.values())
    + "|contiguous|exclusive|get-user-env|ignore-pbs|nice|(no-)?requeue|parsable|propagate|reboot"
    + "|spread-job|test-only|use-min-nodes|x11"
)
_SYNONYMS = {
    "tasks-per-node": "ntasks-per-node",
    "tasks": "ntasks",
    "out": "output",
    "err": "error",
}


def word(option: Option) -> str:
    return f"--{option.name}={option.value}" if option.value else f"--{option.name}"


def with_hyphens(text: str) -> str:
    """An option as it was before it was pasted. One dash may stand for two hyphens."""
    match = re.match(f"[-{DASHES}]{{1,2}}(?=[A-Za-z])", text)
    if not match or match[0].isascii():
        return text
    rest = text[match.end() :]
    return ("--" if re.match(r"[a-z-]{3,}(=|$)", rest) else "-") + rest


def parse(words: Sequence[str], place: str = "") -> Iterator[Option]:
    """Each option by its long name. Whether there is such an option is for sbatch to say."""
    rest = list(words)
    while rest:
        text = rest.pop(0)
        if text.lower() in (NEXT_COMPONENT, "packjob"):
            yield Option(NEXT_COMPONENT, "", place)
        elif text.startswith("--") and text != "--":
            name, equals, value = text[2:].partition("=")
            if not equals and rest and not rest[0].startswith("--") and not _SWITCH.fullmatch(name):
                value = rest.pop(0)
            yield Option(_SYNONYMS.get(name, name), value, place)
        elif text[:1] == "-" and text[1:2] in _LETTERS:
            yield Option(_LETTERS[text[1]], text[2:] or (rest.pop(0) if rest else ""), place)
        elif text[:1] == "-" and text[1:2] in _SWITCH_LETTERS:
            yield Option(_SWITCH_LETTERS[text[1]], "", place)
        else:
            raise UsageError(
                f"{text!r} is not an option of sbatch",
                "put a # before a remark, and quotes round a value that has spaces",
            )
