"""Reads syscall.tbl, whose opening comment gives the format."""

from __future__ import annotations

import os

TABLE = os.path.join(os.path.dirname(__file__), "syscall.tbl")
SERVERS = ("guest", "host", "both", "nobody")
SUPPORT = ("full", "partial", "absent", "denied", "refused")


def _bracketed(text: str, brackets: str) -> tuple[str | None, str]:
    """What TEXT has between the BRACKETS that it starts with, if it does, and the rest."""
    if not text.startswith(brackets[0]):
        return None, text
    inside, closed, rest = text[1:].partition(brackets[1])
    if not closed:
        raise ValueError(f"{brackets[1]} is missing in {text!r}")
    return inside, rest.lstrip()


class SystemCall:
    """One row."""

    def __init__(self, row: str) -> None:
        number, self.name, self.server, self.support, *rest = row.split()
        self.number = int(number)
        arguments, text = _bracketed(" ".join(rest), "()")
        functions, self.note = _bracketed(text, "[]")
        self.arguments = arguments
        """How the runtime hands the call on to the proxy, if it can do so unchanged."""
        own = [self.name] if self.support == "refused" else []
        self.refused_functions = own if functions is None else functions.split()
        """`check` refuses a program that calls one of these."""


def _rows() -> list[str]:
    with open(TABLE, encoding="utf-8") as file:
        text = "".join(line for line in file if not line.startswith("#"))
    return [row for row in text.replace("\n ", " ").splitlines() if row]


def table() -> list[SystemCall]:
    return [SystemCall(row) for row in _rows()]
