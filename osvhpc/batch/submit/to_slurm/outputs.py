"""sbatch's options for output files with the names and places that PBS would give them."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence

from osvhpc.batch.submit import qsub
from osvhpc.batch.submit.qsub import Option
from osvhpc.batch.submit.to_slurm import variables
from osvhpc.core.errors import UsageError

# In `$PBS_JOBNAME_$PBS_JOBID`, the underscore is not meant as a part of the name.
_VARIABLE = re.compile(
    r"\$(?:\{(\w+)\}|(PBS_(?:JOBNAME|JOBID|ARRAYID)(?=_)|\w+))|\^(array_index)\^|%"
)
_DESCRIPTORS = {"output": 1, "error": 2}
_IN_JOB = {
    "j": "SLURM_JOB_ID",
    "x": "SLURM_JOB_NAME",
    "a": "SLURM_ARRAY_TASK_ID",
    "A": "SLURM_ARRAY_JOB_ID",
}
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


def _usual_name(options: Sequence[Option], letter: str) -> str:
    return f"%x.{letter}%A-%a" if is_array(options) else f"%x.{letter}%j"


def _file(options: Sequence[Option], letter: str) -> Option:
    flag = "output" if letter == "o" else "error"
    name = _usual_name(options, letter)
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
    return Option(flag, pattern, given.place)


def translate(options: Sequence[Option]) -> list[Option]:
    joined = qsub.find(options, "j")
    if joined and joined.value in ("oe", "eo"):
        return [_file(options, joined.value[0])._replace(name="output")]
    if joined and joined.value != "n":
        raise UsageError(joined.about(f"-j cannot be {joined.value!r}"), "write oe, eo or n")
    return [_file(options, letter) for letter in "oe"]


def deferred(
    flags: Sequence[Option], options: Sequence[Option], notify: Callable[[str], None]
) -> tuple[list[Option], tuple[tuple[int, str], ...]]:
    """PBS delivers output at the end, so its script may make the folder. Slurm would fail to start
    the job. This gives FLAGS with the usual names for such files, and where each is to go."""
    kept, deliveries = [], {}
    for each in flags:
        folder = os.path.dirname(each.value).replace("%%", "%")
        if each.name not in _DESCRIPTORS or os.path.isdir(folder or "."):
            kept.append(each)
            continue
        if (path := os.path.join(_literal(os.getcwd()), each.value)) not in deliveries:
            deliveries[path] = _DESCRIPTORS[each.name]
            kept.append(each._replace(value=_usual_name(options, each.name[0])))
        notify(
            each.about(f"there is no folder {folder} yet, so output goes there at the job's end")
        )
    return kept, tuple((number, path) for path, number in deliveries.items())


def deliver(descriptor: int, pattern: str, env: Mapping[str, str]) -> None:
    """Moves our own output file. If that fails, it stays where it is, and says why."""
    path = re.sub("%(.)", lambda it: env.get(_IN_JOB.get(it[1], ""), it[1]), pattern)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        shutil.move(os.readlink(f"/proc/self/fd/{descriptor}"), path)
    except OSError as error:
        sys.stderr.write(f"osvhpc: cannot deliver output to {path}: {error.strerror}\n")
