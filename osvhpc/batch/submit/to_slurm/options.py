"""qsub's options other than `-l`, as sbatch's."""

from __future__ import annotations

import datetime
import getpass
import re
from collections.abc import Callable, Iterator, Sequence

from osvhpc.batch.submit import qsub
from osvhpc.batch.submit.qsub import Option
from osvhpc.batch.submit.to_slurm import notes, resources
from osvhpc.core.errors import UsageError

_RENAMED = {"N": "job-name", "A": "account", "M": "mail-user"}
_SWITCHES = {"h": "hold", "n": "exclusive", "X": "x11"}
_MAIL = {
    "a": "FAIL",
    "b": "BEGIN",
    "e": "END",
    "f": "FAIL",
    "j": "ARRAY_TASKS",
    "n": "NONE",
    "p": "NONE",
}
_READ_ELSEWHERE = "-CdeFIjklLoSvVwxz"
_WITHOUT_EFFECT = "bcEfGKpPR"
_ATTRIBUTE = re.compile(r",(?=\w+=)")


def _wrong(given: Option, form: str) -> UsageError:
    return UsageError(given.about(f"-{given.name} cannot be {given.value!r}"), f"write {form}")


def _begin(given: Option) -> str:
    """A date that lacks its larger parts is the next one that fits."""
    form = r"((?:[0-9]{2}){0,4})([0-9]{2})([0-9]{2})(?:\.([0-9]{2}))?"
    if match := re.fullmatch(form, given.value):
        date, clock = match[1], f"{match[2]}:{match[3]}:{match[4] or '00'}"
        if not date:
            return clock
        if len(date) > 4:
            return f"{'20' * (len(date) == 6)}{date[:-4]}-{date[-4:-2]}-{date[-2:]}T{clock}"
        now = datetime.datetime.now()
        for day in (now + datetime.timedelta(days) for days in range(4 * 366)):
            found = f"{day:%Y-%m-%d}T{clock}"
            if f"{day:%m%d}".endswith(date) and found > now.isoformat():
                return found
    raise _wrong(given, "[[[[CC]YY]MM]DD]hhmm[.SS]")


def _array(given: Option, options: Sequence[Option]) -> str:
    span = r"[0-9]+(-[0-9]+(:[0-9]+)?)?"
    if not re.fullmatch(rf"{span}(,{span})*(%[0-9]+)?", given.value):
        raise _wrong(given, "a range such as 1-10; directives do not expand variables")
    most = attributes(options).get("max_run_subjobs")
    return f"{given.value}%{most.value}" if most else given.value


def _dependency(given: Option) -> str:
    if not re.fullmatch(r"(after(ok|notok|any|start)?(array)?(:[\w.\[\]@-]+)+,?)+", given.value):
        cure = "write depend=afterok:ID, or another kind of `after`, on the job that is to wait"
        raise notes.refused(given, f"-W depend={given.value}", cure)
    bare = re.sub(r"(start)?array(?=:)|\[\]|[.@][\w.@-]+", "", given.value)
    return bare.replace("[", "_").replace("]", "")


def attributes(options: Sequence[Option]) -> dict[str, Option]:
    """Every `-W`, merged by attribute."""
    found = {}
    for option in options:
        for item in _ATTRIBUTE.split(option.value) if option.name == "W" else ():
            name, _, value = item.partition("=")
            found[name] = Option(name, value, option.place)
    return found


def _attribute(given: Option, notify: Callable[[str], None]) -> tuple[str, str] | None:
    name, value = given.name, given.value
    if name == "depend":
        return "dependency", _dependency(given)
    if name == "block":
        return ("wait", "") if value.lower() in ("true", "t", "y", "1") else None
    if name in ("stagein", "stageout"):
        raise notes.refused(given, f"-W {name}", "remove it, and copy the files in the script")
    if name == "x" and (match := re.fullmatch(r"(?:flags:)?(\w+)[:=](.+)", value.strip('"'), re.I)):
        # Moab's other way to write a resource
        return resources.one(Option(match[1].lower(), match[2], given.place), {}, notify)
    if name not in ("umask", "max_run_subjobs"):
        cure = "to choose who is charged, give vsub -A ACCOUNT" if name == "group_list" else ""
        notify(notes.ignored(given, f"-W {name}={value}", cure))
    return None


def _option(given: Option, options: Sequence[Option]) -> tuple[str, str] | None:
    letter, value = given.name, given.value
    if letter in _SWITCHES:
        return _SWITCHES[letter], ""
    if letter in _RENAMED and value:
        return _RENAMED[letter], value
    if letter == "P" and not qsub.find(options, "A"):
        return "account", value
    # Slurm allows no partition of that name, and takes its default one if none is given.
    if letter == "q" and (queue := value.partition("@")[0]).lower() not in ("", "default"):
        return "partition", queue
    if letter in "tJ":
        return "array", _array(given, options)
    if letter == "r":
        if value.lower() not in ("y", "n"):
            raise _wrong(given, "y or n")
        return "requeue" if value.lower() == "y" else "no-requeue", ""
    if letter == "m":
        if not (events := value.replace(",", "")) or not set(events) <= set(_MAIL):
            raise _wrong(given, "n, or any of the letters a, b and e")
        return "mail-type", ",".join(dict.fromkeys(_MAIL[each] for each in events))
    if letter == "a":
        return "begin", _begin(given)
    if letter == "p" and re.fullmatch("-[0-9]{1,4}", value):
        return "nice", value[1:]
    if letter in (*_WITHOUT_EFFECT, *_RENAMED, "q"):
        return None
    raise notes.refused(given, f"-{letter} {value}".strip(), "remove it")


def translate(options: Sequence[Option], notify: Callable[[str], None]) -> Iterator[Option]:
    for given in {each.name: each for each in options}.values():
        if given.name in (*_READ_ELSEWHERE, "W") or given[:2] == ("u", getpass.getuser()):
            continue
        if pair := _option(given, options):
            yield Option(*pair, given.place)
        elif given.name == "q":
            notify(given.about(f"-q {given.value} becomes Slurm's default partition"))
        else:
            notify(notes.ignored(given, f"-{given.name} {given.value}".strip()))
    for given in attributes(options).values():
        if pair := _attribute(given, notify):
            yield Option(*pair, given.place)
