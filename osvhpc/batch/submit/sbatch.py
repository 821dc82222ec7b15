"""Translates qsub's options to sbatch's, and Slurm's variables to Torque's."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from osvhpc.batch.submit import qsub
from osvhpc.core.errors import UsageError

Options = Sequence[tuple[str, str]]

_CURE = "give Slurm's own option instead, as --NAME=VALUE or on an #SBATCH line"
_RENAMED = {"N": "job-name", "A": "account", "M": "mail-user", "t": "array"}
_MAIL = {"a": "FAIL", "b": "BEGIN", "e": "END", "f": "FAIL", "n": "NONE", "p": "NONE"}
_READ_ELSEWHERE = "CdeFIjloSvVwxz"
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def _refuse(what: str) -> UsageError:
    return UsageError(f"vsub cannot put {what} into Slurm's words", _CURE)


def _nodes(text: str) -> Iterator[str]:
    parts = [part.split(":") for part in text.split("+")]
    if any(part[1:] != parts[0][1:] for part in parts):
        raise _refuse(f"nodes of different kinds (-l nodes={text})")
    counts = [int(part[0]) if part[0].isdecimal() else 1 for part in parts]
    yield f"--nodes={sum(counts)}"
    if names := [part[0] for part in parts if not part[0].isdecimal()]:
        yield f"--nodelist={','.join(names)}"
    traits = dict(trait.partition("=")[::2] for trait in parts[0][1:])
    yield f"--ntasks-per-node={traits.pop('ppn', '1')}"
    if "gpus" in traits:
        yield f"--gres=gpu:{traits.pop('gpus')}"
    if any(traits.values()):
        raise _refuse(f"-l nodes={text}")
    if traits:
        yield f"--constraint={'&'.join(traits)}"


def _time(text: str) -> str:
    """A bare number is seconds to Torque, and minutes to Slurm."""
    if not re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,9}){0,3}", text):
        raise UsageError(f"walltime cannot be {text!r}", "write HH:MM:SS")
    parts = zip(reversed(text.split(":")), (1, 60, 3600, 86400), strict=False)
    return "{}:{:02}".format(*divmod(sum(int(part) * unit for part, unit in parts), 60))


def _memory(text: str, shares: int = 1) -> str:
    if not (match := re.fullmatch(r"([0-9]{1,15})([kmgt]?)([bw]?)", text.lower())):
        raise UsageError(f"an amount of memory cannot be {text!r}", "write it as 512mb or 4gb")
    size = int(match[1]) * _UNITS[match[2]] * (8 if match[3] == "w" else 1)
    return f"{-(-size // (shares << 20))}M"


def _resources(options: Options) -> Iterator[str]:
    wanted = qsub.resources(options)
    nodes = list(_nodes(wanted.pop("nodes"))) if "nodes" in wanted else []
    yield from nodes
    for name, value in wanted.items():
        if name == "walltime":
            yield f"--time={_time(value)}"
        elif name == "procs":
            yield f"--ntasks={value}"
        elif name == "pmem":
            yield f"--mem-per-cpu={_memory(value)}"
        elif name == "mem":  # Torque's is for the job, and Slurm's for a node
            count = int(nodes[0].removeprefix("--nodes=")) if nodes else 1
            yield f"--mem={_memory(value, max(count, 1))}"
        elif name != "other":
            raise _refuse(f"-l {name}")


def _begin(text: str) -> str:
    if not (match := re.fullmatch(r"(\d{4})?(\d{4})?(\d\d)(\d\d)(?:\.(\d\d))?", text)):
        raise _refuse(f"-a {text}")
    year, day, hour, minute, second = match.groups()
    if year and not day:
        raise _refuse(f"-a {text}, which has no year,")
    date = f"{year}-{day[:2]}-{day[2:]}T" if day else ""
    return f"{date}{hour}:{minute}:{second or '00'}"


def _dependency(text: str) -> str:
    if not re.fullmatch(r"depend=(after(ok|notok|any)?(array)?(:[\w.\[\]-]+)+,?)+", text):
        raise _refuse(f"-W {text}")
    return re.sub(r"depend=|array(?=:)|\[\]|\.[\w.-]+", "", text).replace("[", "_").replace("]", "")


def _option(letter: str, value: str) -> str:
    simple = {"-": value, "h": "--hold", "n": "--exclusive", "X": "--x11"}
    if letter in simple:
        return simple[letter]
    if letter in _RENAMED:
        return f"--{_RENAMED[letter]}={value}"
    if letter == "q":
        return f"--partition={value.partition('@')[0]}"
    if letter == "r" and value in ("y", "n"):
        return "--requeue" if value == "y" else "--no-requeue"
    if letter == "m" and value and set(value) <= set(_MAIL):
        return f"--mail-type={','.join(dict.fromkeys(_MAIL[each] for each in value))}"
    if letter == "a":
        return f"--begin={_begin(value)}"
    if letter == "W":
        return f"--dependency={_dependency(value)}"
    raise _refuse(f"-{letter} {value}".strip())


def translate(options: Options) -> list[str]:
    """Slurm's own options come last, and so win."""
    others = [each for each in options if each[0] not in _READ_ELSEWHERE]
    others.sort(key=lambda each: each[0] == "-")
    return [*_resources(options), *(_option(*each) for each in others)]


def _file(given: str | None, letter: str, is_array: bool) -> str:
    name = f"%x.{letter}%A-%a" if is_array else f"%x.{letter}%j"
    if given is None:
        return name
    path = re.sub(r"^[\w.-]+:", "", given)
    pattern = re.sub(r"\$\{?PBS_JOBID\b\}?", "%j", path.replace("%", "%%"))
    pattern = re.sub(r"\$\{?PBS_JOBNAME\b\}?", "%x", pattern)
    if os.path.isdir(path):
        return os.path.join(pattern, name)
    return f"{pattern}-%a" if is_array else pattern


def output_files(options: Options) -> list[str]:
    """sbatch's options for output files with the names that Torque would give them."""
    joined, is_array = qsub.last(options, "j"), qsub.last(options, "t") is not None
    output, errors = (_file(qsub.last(options, each), each, is_array) for each in "oe")
    if joined in ("oe", "eo"):
        return [f"--output={output if joined == 'oe' else errors}"]
    return [f"--output={output}", f"--error={errors}"]


def variables(options: Options, env: Mapping[str, str]) -> dict[str, str]:
    """The variables of `-v`. They go in the task, as sbatch's --export cannot carry a comma."""
    found = {}
    for text in (text for letter, text in options if letter == "v"):
        for match in re.finditer(r"""([^,=\s]+)(=(?:'([^']*)'|"([^"]*)"|([^,]*)))?""", text):
            value = "".join(match.groups("")[2:]) if match[2] else env.get(match[1])
            if value is not None:
                found[match[1]] = value
    return found


def torque_variables(env: Mapping[str, str], slots: Sequence[int]) -> dict[str, str]:
    """What a script that was written for Torque reads, in a Slurm job with SLOTS on each node."""
    renamed = {
        "PBS_JOBID": "SLURM_JOB_ID",
        "PBS_JOBNAME": "SLURM_JOB_NAME",
        "PBS_ARRAYID": "SLURM_ARRAY_TASK_ID",
        "PBS_QUEUE": "SLURM_JOB_PARTITION",
        "PBS_O_WORKDIR": "SLURM_SUBMIT_DIR",
        "PBS_O_HOST": "SLURM_SUBMIT_HOST",
        **{f"PBS_O_{name}": name for name in ("HOME", "LOGNAME", "PATH", "SHELL")},
    }
    counts = {"PBS_NUM_NODES": len(slots), "PBS_NUM_PPN": slots[0], "PBS_NP": sum(slots)}
    found = {name: env[theirs] for name, theirs in renamed.items() if theirs in env}
    return found | {name: str(count) for name, count in counts.items()}
