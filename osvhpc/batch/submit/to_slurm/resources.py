"""The resources of `-l` that are not about a job's size, as sbatch's options."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from osvhpc.batch.submit import qsub
from osvhpc.batch.submit.qsub import Option
from osvhpc.batch.submit.to_slurm import nodes, notes
from osvhpc.core.errors import UsageError

_TIMES = {"walltime": "time", "max_walltime": "time", "min_walltime": "time-min"}
_RENAMED = {"qos": "qos", "advres": "reservation"}
_LISTS = {"hostlist": "nodelist", "host": "nodelist", "excludenodes": "exclude"}
_ACCESS = {"singlejob": "", "singletask": "", "singleuser": "user"}
_READ_ELSEWHERE = (*nodes.READS, "wd")


def _time(given: Option) -> str:
    """A bare number is seconds to PBS, and minutes to Slurm."""
    text = re.sub(r"^([0-9]+)-(?=[0-9]+:[0-9]+:[0-9]+$)", r"\1:", given.value)
    if not (match := re.fullmatch(r"([0-9]{1,9}(?::[0-9]{1,9}){0,3})(\.[0-9]+)?", text)):
        raise UsageError(given.about(f"{given.name} cannot be {given.value!r}"), "write HH:MM:SS")
    parts = zip(reversed(match[1].split(":")), (1, 60, 3600, 86400), strict=False)
    return "{}:{:02}".format(*divmod(sum(int(part) * unit for part, unit in parts), 60))


def one(
    given: Option, all_given: Mapping[str, Option], notify: Callable[[str], None]
) -> tuple[str, str] | None:
    name, value = given.name.lower(), given.value
    if name in _TIMES:
        return _TIMES[name], _time(given)
    if name in ("cput", "pcput") and not all_given.keys() & _TIMES:
        notify(given.about(f"Slurm does not limit CPU time, so {name}={value} is the wall time"))
        return "time", _time(given)
    if name in _RENAMED and value:
        return _RENAMED[name], value
    if name in _LISTS and value:
        hosts = re.findall(r'[^+:^*"]+', value.replace("{", "[").replace("}", "]"))
        return "exclude" if value.lstrip('"').startswith("^") else _LISTS[name], ",".join(hosts)
    if name == "gres" and (match := re.fullmatch(r"gpus?(?:[@+:=]([0-9]+))?", value)):
        return "gres", f"gpu:{match[1] or 1}"
    if name == "feature" and value:
        return "constraint", value.replace(":", "&")
    if name == "naccesspolicy" and value.lower() in _ACCESS:
        return "exclusive", _ACCESS[value.lower()]
    if name == "signal" and (match := re.fullmatch(r"(\w+)@([0-9:]+)", value)):
        minutes, seconds = _time(given._replace(value=match[2])).split(":")
        return "signal", f"B:{match[1]}@{int(minutes) * 60 + int(seconds)}"
    if name in ("prologue", "epilogue"):
        raise notes.refused(given, f"-l {name}", f"remove it, and run {value} from the script")
    if close := next(
        (each for each in (*_TIMES, *nodes.READS) if _is_slip(given.name, each)), None
    ):
        raise UsageError(given.about(f"there is no resource {given.name!r}"), f"write {close}")
    notify(notes.ignored(given, f"-l {given.name}={value}" if value else f"-l {given.name}"))
    return None


def _is_slip(name: str, known: str) -> bool:
    """Any other name may be a site's own resource, but a job would miss one of these."""
    slips = {"node": "nodes", "ncpu": "ncpus", "memory": "mem", "time": "walltime"}
    return known in (name.lower(), slips.get(name)) or (known, name[:3]) == ("walltime", "wal")


def translate(options: Sequence[Option], notify: Callable[[str], None]) -> Iterator[Option]:
    all_given = qsub.listed(options)
    for name, given in all_given.items():
        if name not in _READ_ELSEWHERE and (pair := one(given, all_given, notify)):
            yield Option(*pair, given.place)
