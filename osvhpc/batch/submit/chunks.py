"""The nodes that a PBS request asks for, in any of its forms: `-l select=`, `-l nodes=` or `-L`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from osvhpc.batch.submit import qsub
from osvhpc.batch.submit.qsub import Option
from osvhpc.core.errors import UsageError

_GPU_MODES = ("default", "exclusive", "exclusive_process", "exclusive_thread", "reseterr", "shared")
_TASK_WORDS = {"lprocs": "ncpus", "memory": "mem", "gpus": "ngpus"}


class Chunk(NamedTuple):
    """COUNT equal parts of a job. The amounts are those of one part, which is within one node."""

    count: int  # type: ignore[assignment]  # it hides a method of tuples that we do not use
    cpus: int | None
    """None leaves it to the site."""
    ranks: int
    """Its lines in the node file."""
    threads: int | None = None
    memory: int | None = None
    gpus: int = 0
    host: str | None = None
    features: tuple[str, ...] = ()
    other: tuple[str, ...] = ()
    """What has no field here, as it was written."""


def number(option: Option, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", option.value) or int(option.value) < least:
        raise UsageError(
            option.about(f"{option.name} cannot be {option.value!r}"),
            f"write a whole number from {least} up; directives do not expand variables",
        )
    return int(option.value)


def size(option: Option) -> int:
    """In bytes. A `w` counts words of eight."""
    form = r"([0-9]{1,15}(?:\.[0-9]{1,6})?)([kmgtp]?)(i?b|w|)"
    if match := re.fullmatch(form, option.value.lower()):
        unit = (1 << 10 * " kmgtp".index(match[2] or " ")) * (8 if match[3] == "w" else 1)
        amount = math.ceil(Fraction(match[1]) * unit)
        # A small bare number is bytes to PBS, which no one means.
        if match[2] or not 0 < amount < 1 << 20:
            return amount
    raise UsageError(
        option.about(f"{option.name} cannot be {option.value!r}"),
        "write it with a unit, as 512mb or 4gb",
    )


def _traits(words: Sequence[str], place: str) -> dict[str, Option]:
    pairs = (word.partition("=") for word in words if word)
    traits = {name: Option(name, value, place) for name, _, value in pairs}
    if misplaced := traits.get("walltime"):
        raise UsageError(
            misplaced.about("walltime is the job's, and not a node's"),
            "put a comma before it, in place of the colon",
        )
    return traits


def _written(traits: dict[str, Option]) -> tuple[str, ...]:
    return tuple(f"{name}={each.value}" if each.value else name for name, each in traits.items())


def _of_select(text: str, place: str) -> Chunk:
    words = text.split(":")
    count = 1 if "=" in words[0] else number(Option("select", words.pop(0), place))
    traits = _traits(words, place)
    cpus = number(traits.pop("ncpus"), 0) if "ncpus" in traits else None
    ranks = number(traits.pop("mpiprocs"), 0) if "mpiprocs" in traits else 1
    threads = number(traits.pop("ompthreads")) if "ompthreads" in traits else None
    memory = traits.pop("mem", None) or traits.pop("vmem", None)
    gpus = number(traits.pop("ngpus"), 0) if "ngpus" in traits else 0
    host = traits.pop("host", None) or traits.pop("vnode", None)
    return Chunk(
        count,
        cpus,
        ranks,
        threads,
        size(memory) if memory else None,
        gpus,
        host.value if host else None,
        other=_written(traits),
    )


def _of_nodes(text: str, place: str, ppn: Option | None) -> Chunk:
    first, *words = text.split(":")
    is_host = re.fullmatch(r"[A-Za-z][\w.-]*|[0-9]+(\.[0-9]+){3}", first, re.ASCII)
    count = 1 if is_host else number(Option("nodes", first, place))
    traits = _traits(words, place)
    ppn = traits.pop("ppn", ppn)
    cpus = number(ppn) if ppn else 1
    gpus = number(traits.pop("gpus"), 0) if "gpus" in traits else 0
    memory = size(traits.pop("mem")) if "mem" in traits else None
    features = [name for name, each in traits.items() if not each.value and name not in _GPU_MODES]
    other = _written({name: each for name, each in traits.items() if name not in features})
    host = first if is_host else None
    return Chunk(count, cpus, cpus, None, memory, gpus, host, tuple(features), other)


def _of_tasks(option: Option) -> Chunk:
    """Torque's `-L tasks=N:lprocs=C` is a select of one rank, in other words."""
    pairs = (word.partition("=") for word in option.value.removeprefix("tasks=").split(":"))
    words = [_TASK_WORDS.get(name, name) + equals + value for name, equals, value in pairs]
    return _of_select(":".join([words[0], "ncpus=1", *words[1:]]), option.place)


def source(options: Sequence[Option]) -> Option | None:
    """The `select` or `nodes` that counts, or else the last `-L`."""
    forms = [each for name, each in qsub.listed(options).items() if name in ("select", "nodes")]
    return forms[-1] if forms else qsub.find(options, "L")


def read(options: Sequence[Option]) -> tuple[Chunk, ...]:
    """In the order of the node file. There are none if the request has none of the forms."""
    if not (given := source(options)):
        return ()
    if given.name == "L":
        return tuple(_of_tasks(each) for each in options if each.name == "L")
    parts = given.value.split("+")
    if given.name == "select":
        return tuple(_of_select(part, given.place) for part in parts)
    return tuple(_of_nodes(part, given.place, qsub.listed(options).get("ppn")) for part in parts)


def placement(options: Sequence[Option]) -> list[str]:
    """The words of `-l place=`, such as scatter and excl."""
    return [word for word in qsub.resources(options).get("place", "").split(":") if word]
