"""Which of a folder's files stay out of its package: .capstanignore."""

from __future__ import annotations

import fnmatch
import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from osvhpc.core.config import yamlfile
from osvhpc.core.errors import UsageError
from osvhpc.core.files import PARTIAL
from osvhpc.packages.mpm.manifest import Notify

FILE = ".capstanignore"
_ALWAYS = ("meta", "mpm-pkg", "volumes", ".git", ".gitignore", FILE, f"{PARTIAL}*")

_Pattern = tuple[re.Pattern[str] | None, ...]
"""A test for each level. None is `**`, which takes any number of levels."""


def _composed(text: str) -> str:
    """macOS keeps an accent apart from its letter, in names and in what is pasted from them."""
    return unicodedata.normalize("NFC", text)


@dataclass(frozen=True)
class Ignore:
    """What is left of each pattern at one folder of a walk."""

    patterns: frozenset[_Pattern]

    def enter(self, name: str) -> Ignore | None:
        """The rules inside NAME, or None if NAME is ignored."""
        if not self.patterns:
            return self
        if not name.isascii():  # patterns are UTF-8 whatever the locale
            name = _composed(os.fsencode(name).decode(errors="surrogateescape"))
        left = set()
        for pattern in self.patterns:
            if pattern[0] is None:
                left.add(pattern)
            test, *rest = pattern[1:] if pattern[0] is None else pattern
            if test and test.match(name):
                if not rest:
                    return None
                left.add(tuple(rest))
        return Ignore(frozenset(left))


def _compile(text: str) -> _Pattern:
    names = [name for name in _composed(text).split("/") if name not in ("", ".")]
    levels: list[re.Pattern[str] | None] = []
    for number, name in enumerate(names, 1):
        if name != "**" or number == len(names):
            levels.append(re.compile(fnmatch.translate(re.sub(r"[?[]", r"[\g<0>]", name))))
        elif levels[-1:] != [None]:
            levels.append(None)
    return tuple(levels)


def of(patterns: Iterable[str]) -> Ignore:
    return Ignore(frozenset(filter(None, map(_compile, patterns))))


def parse(data: bytes, name: str, notify: Notify) -> list[str]:
    if len(data) > yamlfile.MAX_BYTES:
        limit = yamlfile.MAX_BYTES >> 20
        raise UsageError(f"{name} is larger than {limit} MiB", "is it the right file?")
    patterns = []
    for number, line in enumerate(yamlfile.decode(data, name).splitlines(), 1):
        pattern = re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip()
        if pattern.startswith("!") or "\\" in pattern:
            notify(f"{name}:{number}: `!` and `\\` have no special meaning in a pattern")
        patterns.append(pattern)
    return list(filter(None, patterns))


def read(folder: Path, package: str, notify: Notify) -> Ignore:
    """The rules at the root of FOLDER, which holds PACKAGE."""
    patterns = [*_ALWAYS, f"{package}.mpm"]
    if (path := folder / FILE).is_file():
        with path.open("rb") as file:
            patterns += parse(file.read(yamlfile.MAX_BYTES + 1), str(path), notify)
    return of(patterns)
