"""sbatch's options for output files with the names and places that PBS would give them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence

from osvhpc.batch.submit import qsub
from osvhpc.batch.submit.qsub import Option
from osvhpc.batch.submit.to_slurm import variables
from osvhpc.core.errors import UsageError

_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))|\^(array_index)\^|%")
_PATTERNS = {
    "PBS_JOBID": "%j",
    "PBS_JOBNAME": "%x",
    "PBS_ARRAYID": "%a",
    "PBS_ARRAY_INDEX": "%a",
    "array_index": "%a",
}


def is_array(options: Sequence[Option]) -> bool:
    return any(each.name in ("t", "J") for each in options)


def _literal(text: str) -> str:
    return text.replace("%", "%%")


def _pattern(given: Option, known: Mapping[str, str]) -> str:
    """The path as sbatch takes it. What only the running job knows becomes a pattern, like %j."""

    def expand(match: re.Match[str]) -> str:
        name = match[1] or match[2] or match[3]
        if name in _PATTERNS:
            return _PATTERNS[name]
        if name and name not in known:
            raise UsageError(
                given.about(f"-{given.name} {given.value} has ${name}, which is not set"),
                f"give vsub -v {name}=VALUE, or write the path out",
            )
        return _literal(known[name] if name else match[0])

    path = re.sub(r"^([\w.-]+|\$\{?PBS_O_HOST\}?):", "", given.value)
    return _VARIABLE.sub(expand, os.path.expanduser(path))


def _file(options: Sequence[Option], letter: str, notify: Callable[[str], None]) -> Option:
    flag = "output" if letter == "o" else "error"
    name = f"%x.{letter}%A-%a" if is_array(options) else f"%x.{letter}%j"
    if not (given := qsub.find(options, letter)):
        kept = qsub.last(options, "k") or ""
        folder = os.path.expanduser("~") if letter in kept and "d" not in kept else ""
        return Option(flag, os.path.join(_literal(folder), name))
    known = {f"PBS_O_{each}": os.environ.get(each, "") for each in variables.OF_SUBMITTER}
    known = {**os.environ, **known, "PBS_O_WORKDIR": os.getcwd()}
    pattern = _pattern(given, known | variables.at_submission(options, os.environ))
    if pattern.endswith("/") or os.path.isdir(pattern.replace("%%", "%")):
        pattern = os.path.join(pattern, name)
    elif is_array(options) and not re.search("%[aj]|^/dev/null$", pattern):
        pattern += "-%a"
    if not os.path.isdir(folder := os.path.dirname(pattern).replace("%%", "%") or "."):
        notify(given.about(f"there is no folder {folder}; make it before the job starts"))
    return Option(flag, pattern, given.place)


def translate(options: Sequence[Option], notify: Callable[[str], None]) -> list[Option]:
    joined = qsub.find(options, "j")
    if joined and joined.value in ("oe", "eo"):
        return [_file(options, joined.value[0], notify)._replace(name="output")]
    if joined and joined.value != "n":
        raise UsageError(joined.about(f"-j cannot be {joined.value!r}"), "write oe, eo or n")
    return [_file(options, letter, notify) for letter in "oe"]
