"""qsub's command line: our own options are taken out, and the others are kept as they were."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from osvhpc.core.errors import UsageError

OURS = ("-vm", "--vm", "--guest")
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d"
"""What web pages and word processors make of a hyphen, or of two."""
_RESOURCE = re.compile(r"(?:[\[{][0-9,-]+[\]}]|[^,])+")  # a range of hosts has commas of its own
_WITH_VALUE = "aAbcCdDeFijJkKlLmMNopPqrRStTuvwW"


class Option(NamedTuple):
    name: str
    """A letter or a resource. A long option is whole in the value, under the name `-`."""
    value: str
    place: str = ""
    """FILE:LINE, or nothing for the command line."""

    def about(self, text: str) -> str:
        """TEXT, with the place that it speaks of."""
        return f"{self.place}: {text}" if self.place else text


@dataclass
class Words:
    """What a command line, or a script's directives, say."""

    vm: list[str] = field(default_factory=list)
    """Each `-vm` list. A bare `-vm` gives an empty one."""
    guest: str | None = None
    generate: bool = False
    dry_run: bool = False
    passed: list[str] = field(default_factory=list)
    """The options that are not ours, as typed."""
    options: list[Option] = field(default_factory=list)
    """The same, one by one."""
    operands: list[str] = field(default_factory=list)
    is_command: bool = False
    """They all follow `--`. To OpenPBS they are then a program and its arguments, and no script."""

    @property
    def wants_guests(self) -> bool:
        return bool(self.vm or self.guest)


def _is_list(word: str) -> bool:
    return "=" in word and not word.startswith("-") and not os.path.isfile(word)


def _take_list(text: str, rest: list[str]) -> str:
    """Joins a `-vm` list that the shell split because it has a space after a comma."""
    while (not text or text.endswith(",")) and rest and _is_list(rest[0]):
        text += rest.pop(0)
    return text


def _take_value(flag: str, rest: list[str]) -> str:
    if not rest:
        raise UsageError(
            f"{flag} needs a value", "put one after it; in a directive, a # starts a remark"
        )
    return rest.pop(0)


def _take_letters(word: str, rest: list[str], found: Words) -> None:
    found.passed.append(word)
    for index, letter in enumerate(word[1:], start=2):
        if letter in _WITH_VALUE:
            if not (value := word[index:]):
                found.passed.append(value := _take_value(f"-{letter}", rest))
            found.options.append(Option(letter, value))
            return
        found.options.append(Option(letter, ""))


def with_hyphens(word: str) -> str:
    """WORD as it was before it was pasted, if it is an option."""
    match = re.match(f"[-{DASHES}]{{1,2}}(?=[A-Za-z])", word)
    if not match or match[0].isascii() or os.path.exists(word):
        return word
    rest = word[match.end() :]
    return ("--" if len(match[0]) == 2 or rest.startswith(("guest", "dry-run")) else "-") + rest


def parse(arguments: Sequence[str]) -> Words:
    """As with qsub, options may follow the script."""
    found, rest = Words(), list(arguments)
    while rest:
        word = with_hyphens(rest.pop(0))
        flag, equals, value = word.partition("=")
        if word == "--":
            found.is_command = bool(rest) and not found.operands
            found.operands += rest
            break
        if flag == "--guest":
            found.guest = value if equals else _take_value(flag, rest)
        elif flag in OURS:
            found.vm.append(_take_list(value, rest))
        elif word == "-gf":
            found.generate = True
        elif word == "--dry-run":
            found.dry_run = True
        elif word.startswith("--"):
            found.passed.append(word)
            found.options.append(Option("-", word))
        elif word.startswith("-") and word != "-":
            _take_letters(word, rest, found)
        else:
            found.operands.append(word)
    return found


def find(options: Sequence[Option], name: str) -> Option | None:
    """The last of that name, which is the one that counts."""
    return next((each for each in reversed(options) if each.name == name), None)


def last(options: Sequence[Option], name: str) -> str | None:
    return found.value if (found := find(options, name)) else None


def listed(options: Sequence[Option]) -> dict[str, Option]:
    """Every `-l`, merged by resource, in the order in which they were last given."""
    found: dict[str, Option] = {}
    for option in options:
        for item in (
            filter(str.strip, _RESOURCE.findall(option.value)) if option.name == "l" else ()
        ):
            name, _, value = (part.strip() for part in item.partition("="))
            found.pop(name, None)
            found[name] = Option(name, value, option.place)
    return found


def resources(options: Sequence[Option]) -> dict[str, str]:
    return {name: each.value for name, each in listed(options).items()}
