"""A job script: the directives at its head, and the interpreter that it names."""

from __future__ import annotations

import codecs
import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from osvhpc.batch.submit import qsub
from osvhpc.core.errors import UsageError

SBATCH = "#SBATCH"
_PIECE = re.compile(r"""'([^']*)'|"([^"]*)"|\\(.?)|([^\s'"\\]+)|(\s+(?:#.*)?)""", re.S | re.A)
_OUR_FLAG = re.compile(rf"(?<!\S)(?:{'|'.join(qsub.OURS)})(?![^\s=])")


class Head(NamedTuple):
    lines: tuple[str, ...]
    """The leading comments, without our options. The batch system reads its directives here."""
    options: tuple[tuple[str, str], ...]
    vm: tuple[tuple[str, str], ...]
    """Each `-vm` list, and its place."""
    guest: str | None
    notices: tuple[str, ...]

    @property
    def is_for_slurm(self) -> bool:
        return any(line.startswith(SBATCH) for line in self.lines)


def decode(data: bytes) -> str:
    """Undoes what Windows' editors add, and keeps every other byte."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    data = data.removeprefix(codecs.BOM_UTF8)
    first = data.partition(b"\n")[0]
    if b"\r" in first:
        data = re.sub(b"\r\n?", b"\n", data)
    return os.fsdecode(data)


def split(text: str) -> list[str]:
    """As qsub splits a directive: a backslash is plain within either kind of quotes."""
    words: list[str | None] = [None]
    position = 0
    while position < len(text):
        if not (match := _PIECE.match(text, position)):
            raise ValueError(f"unmatched {text[position]}")
        if match[5]:
            words.append(None)
        else:
            words[-1] = (words[-1] or "") + "".join(match.groups(""))
        position = match.end()
    return [word for word in words if word is not None]


def _joined(text: str, prefix: str) -> Iterator[tuple[int, str]]:
    """Numbered lines. A directive that ends in a backslash takes in the next."""
    lines = enumerate(text.split("\n"), start=1)
    for number, line in lines:
        line = line.removesuffix("\r")
        while prefix and line.lstrip().startswith(prefix) and line.endswith("\\"):
            line = line[:-1] + next(lines, (0, ""))[1]
        yield number, line


def _directive(line: str, prefix: str) -> tuple[str, str] | None:
    """The prefix that LINE has, and what follows it."""
    for each in filter(None, (prefix, SBATCH)):
        if line.lstrip().startswith(each):
            return each, line.lstrip().removeprefix(each)
    return None


def _parse(text: str, place: str) -> qsub.Words:
    try:
        words = qsub.parse(split(text))
    except ValueError as error:
        raise UsageError(f"{place}: {error}", "close the quote") from None
    except UsageError as error:
        raise UsageError(f"{place}: {error.message}", error.hint) from None
    if words.wants_guests and words.operands:
        raise UsageError(
            f"{place}: {words.operands[0]!r} is not understood",
            "write -vm KEY=VALUE,KEY=VALUE, and quote a value that has spaces",
        )
    return words


def read_head(text: str, name: str, prefix: str = "#PBS") -> Head:
    lines, notices = [], []
    options: list[tuple[str, str]] = []
    vm: list[tuple[str, str]] = []
    guest, ended = None, False
    for number, line in _joined(text, prefix):
        its_prefix, rest = _directive(line, prefix) or ("", "")
        place, has_ours = f"{name}:{number}", _OUR_FLAG.search(re.split(r"\s#", rest)[0])
        if ended:
            if has_ours:
                notices.append(f"{place} is ignored: directives end at the first command")
        elif its_prefix == prefix != "" or has_ours:
            words = _parse(rest, place)
            options += words.options if its_prefix == prefix else []
            vm += [(each, place) for each in words.vm]
            guest = words.guest or guest
            if not words.wants_guests:
                lines.append(line)
            elif words.passed:
                lines.append(f"{its_prefix} {shlex.join(words.passed)}")
        elif line.lstrip().startswith("#"):
            lines += [] if line.startswith("#!") else [line]
        else:
            ended = bool(line.strip()) and not line.startswith(":")
    return Head(tuple(lines), tuple(options), tuple(vm), guest, tuple(notices))


def interpreter(text: str, shell: str) -> list[str]:
    """The command of the `#!` line. We run it ourselves, as homes may be mounted noexec."""
    first = text.partition("\n")[0]
    return (first.startswith("#!") and first[2:].strip().split(None, 1)) or [shell]
