"""A job script: the directives at its head, and the interpreter that it names."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from osvhpc.batch.submit import directives, qsub, sbatch
from osvhpc.batch.submit.qsub import Option
from osvhpc.core.errors import UsageError

_OUR_FLAG = re.compile(rf"(?<!\S)(?:{'|'.join(qsub.OURS)})(?![^\s=])")
_DASH = re.compile(rf"(?<!\S)[-{qsub.DASHES}]")
_OPTION = re.compile(rf"\s*[-{qsub.DASHES}]{{1,2}}[A-Za-z]")
_MOST_NAMED = 8


@dataclass
class Head:
    lines: list[str] = field(default_factory=list)
    """The leading comments, without our options. The batch system reads its directives here."""
    options: list[Option] = field(default_factory=list)
    """Those of the #PBS lines."""
    slurms: list[Option] = field(default_factory=list)
    """Those of the #SBATCH lines."""
    has_unread_slurms: bool = False
    """Whether there are #SBATCH lines where sbatch does not look."""
    vm: list[tuple[str, str]] = field(default_factory=list)
    """Each `-vm` list, and its place."""
    guest: str | None = None
    notices: list[str] = field(default_factory=list)
    mended: dict[str, str] = field(default_factory=dict)
    """The place of each directive that had a slip, and the line as we read it."""
    wrapped: set[int] = field(default_factory=set)
    """The numbers of the lines that go on with a directive, and that an editor has broken off."""

    def runnable(self, text: str) -> str:
        """The script's TEXT, in which the shell would take those lines for commands."""
        lines = enumerate(text.split("\n"), start=1)
        return "\n".join("# " * (number in self.wrapped) + line for number, line in lines)


def decode(data: bytes) -> str:
    """Undoes what Windows' editors add, and keeps every other byte."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    first = data.partition(b"\n")[0]
    if b"\r" in first:
        data = re.sub(b"\r\n?", b"\n", data)
    return os.fsdecode(data)


def _joined(text: str, prefix: str) -> Iterator[tuple[int, str]]:
    """Numbered lines. A directive that ends in a backslash takes in the next."""
    lines = enumerate(text.split("\n"), start=1)
    for number, line in lines:
        line = line.removesuffix("\r")
        while prefix and line.lstrip().startswith(prefix) and line.endswith("\\"):
            line = line[:-1] + next(lines, (0, ""))[1]
        yield number, line


def _add_qsub(head: Head, prefix: str, line: str, place: str) -> None:
    """Also reads our own options from an #SBATCH line."""
    text = line.lstrip().removeprefix(prefix)
    if not _DASH.search(text):  # a remark, such as "#PBS options for Bob's run"
        if text.partition("#")[0].strip():
            head.notices.append(f"{place} is ignored: it has no option, such as -l")
        return
    words, is_mended = directives.of_qsub(text)
    found = qsub.parse(words)
    stray = " ".join(found.operands)
    if stray and found.wants_guests:
        raise UsageError(
            f"{found.operands[0]!r} is not understood",
            "write -vm KEY=VALUE,KEY=VALUE, and quote a value that has spaces",
        )
    if stray:
        head.notices.append(f"{place}: {stray!r} is not an option, and is ignored")
    if is_mended:
        head.mended[place] = directives.join(prefix, words)
    head.vm += [(each, place) for each in found.vm]
    head.guest = found.guest or head.guest
    if prefix == sbatch.PREFIX:
        head.slurms += sbatch.parse(found.passed, place)
    else:
        head.options += [each._replace(place=place) for each in found.options]
    if not (found.wants_guests or is_mended or stray):
        head.lines.append(line)
    elif found.passed:
        head.lines.append(directives.join(prefix, found.passed))


def _add_sbatch(head: Head, line: str, place: str) -> None:
    text = line.lstrip().removeprefix(sbatch.PREFIX)
    if _OUR_FLAG.search(text.partition("#")[0]):
        _add_qsub(head, sbatch.PREFIX, line, place)
    elif line[0].isspace():
        head.has_unread_slurms = True
        head.notices.append(f"{place} is ignored, as by sbatch; remove the spaces before it")
    else:
        words, is_mended = directives.of_sbatch(text)
        head.slurms += sbatch.parse(words, place)
        if is_mended:
            line = head.mended[place] = directives.join(sbatch.PREFIX, words)
        head.lines.append(line)


def name_lines(places: Sequence[str]) -> str:
    """Such as `job.sh:3,4`, for places in one file."""
    numbers = [each.rpartition(":")[2] for each in dict.fromkeys(places)]
    more = ",..." if len(numbers) > _MOST_NAMED else ""
    return f"{places[0].rpartition(':')[0]}:{','.join(numbers[:_MOST_NAMED])}{more}"


def read_head(text: str, name: str, prefix: str = "#PBS", *, for_slurm: bool = True) -> Head:
    """Unless it is FOR_SLURM, an #SBATCH line is a comment but for our own options."""
    head, ended = Head(), False
    late: list[str] = []
    foreign: list[str] = []
    above = ""  # the prefix of the line before, if that was a directive
    for number, line in _joined(text, prefix):
        place = f"{name}:{number}"
        if above and not ended and _OPTION.match(line):  # no command starts so
            head.wrapped.add(number)
            line = head.mended[place] = f"{above} {line.strip()}"
        start = line.lstrip()
        is_qsubs = bool(prefix) and start.startswith(prefix)
        is_slurms = start.startswith(sbatch.PREFIX)
        above = prefix if is_qsubs else sbatch.PREFIX * is_slurms
        try:
            if ended:
                head.has_unread_slurms |= is_slurms
                late += [place] if (is_qsubs or is_slurms) and _DASH.search(start) else []
            elif is_qsubs:
                _add_qsub(head, prefix, line, place)
            elif is_slurms and (for_slurm or _OUR_FLAG.search(start)):
                _add_sbatch(head, line, place)
            elif start.startswith("#"):
                foreign += [place] if is_slurms else []
                head.lines += [] if line.startswith("#!") else [line]
            else:
                ended = bool(start) and not line.startswith(":")
        except UsageError as error:
            raise UsageError(f"{place}: {error.message}", error.hint) from None
    if foreign:
        head.notices.append(f"{name_lines(foreign)} is ignored: #SBATCH lines are for Slurm")
    if late:
        head.notices.append(
            f"{name_lines(late)} is ignored: directives end at the first command; "
            "move them above it"
        )
    return head


def interpreter(text: str, shell: str) -> list[str]:
    """The command of the `#!` line. We run it ourselves, as homes may be mounted noexec."""
    first = text.partition("\n")[0]
    return (first.startswith("#!") and first[2:].strip().split(None, 1)) or [shell]
