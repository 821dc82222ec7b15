"""qsub's command line: our own options are taken out, and the others are kept as they were."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from osvhpc.core.errors import UsageError

OURS = ("-vm", "--vm", "--guest")
_WITH_VALUE = "aAbcCdDeFijJkKlLmMNopPqrStTuvwW"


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
    options: list[tuple[str, str]] = field(default_factory=list)
    """The same, as each letter and its value. A long option is whole, under the letter `-`."""
    operands: list[str] = field(default_factory=list)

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
        raise UsageError(f"{flag} needs a value", "see `vsub --help`")
    return rest.pop(0)


def _take_letters(word: str, rest: list[str], found: Words) -> None:
    found.passed.append(word)
    for index, letter in enumerate(word[1:], start=2):
        if letter in _WITH_VALUE:
            if not (value := word[index:]):
                found.passed.append(value := _take_value(f"-{letter}", rest))
            found.options.append((letter, value))
            return
        found.options.append((letter, ""))


def parse(arguments: Sequence[str]) -> Words:
    """As with qsub, options may follow the script."""
    found, rest = Words(), list(arguments)
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        if word == "--":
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
            found.options.append(("-", word))
        elif word.startswith("-") and word != "-":
            _take_letters(word, rest, found)
        else:
            found.operands.append(word)
    return found


def last(options: Sequence[tuple[str, str]], letter: str) -> str | None:
    return dict(options).get(letter)


def resources(options: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Every `-l`, merged by resource."""
    items = (item for letter, text in options if letter == "l" for item in text.split(","))
    pairs = (item.partition("=") for item in items if item.strip())
    return {name.strip(): value.strip() for name, _, value in pairs}
