"""Package names, the order of free-text versions, and requirements with their ranges."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass

from osvhpc.core.errors import UsageError

LONGEST = 100
_LONGEST_REQUIREMENT = 2000
_NAME = re.compile(r"\w[\w.+-]*")
_CLAUSE = re.compile(r"\s*(?:(==|!=|<=|>=|~=|[<>=@])\s*)?([^\s,<>=!~@][^\s,<>=!]*)\s*,?")
_EARLY = ("snapshot", "dev", "alpha", "beta", "pre", "rc")
_BEFORE, _END, _WORD, _NUMBER = range(4)
_ZERO = (_NUMBER, 0, "")
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

Key = tuple[tuple[int, int, str], ...]


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and len(text.encode()) <= LONGEST


def is_version(text: str) -> bool:
    return text.isprintable() and len(text) <= LONGEST


def check_label(name: str, version: str) -> None:
    if not (is_name(name) and is_version(version)):
        raise ValueError(f"{name[:LONGEST]!r} {version[:LONGEST]!r} is not a name and a version")


def _parts(version: str) -> Key:
    words = re.findall(r"[0-9]+|[^\W0-9_]+", re.sub(r"^v(?=[0-9])", "", version.lower()))
    return tuple(
        (_NUMBER, int(word), "")
        if word[0] in "0123456789"
        else (_BEFORE, _EARLY.index(word), "")
        if word in _EARLY
        else (_WORD, 0, word)
        for word in words
    )


def key(version: str) -> Key:
    """Sorts any text: none < 1.9 < 1.10rc1 < 1.10 = v1.10.0 < 1.10.RELEASE < 1.10.1."""
    kept: list[tuple[int, int, str]] = []
    for part in (*_parts(version), (_END, 0, "")) if version else ():
        while part[0] != _NUMBER and len(kept) > 1 and kept[-1] == _ZERO:
            kept.pop()
        kept.append(part)
    return tuple(kept)


def _starts(version: str, prefix: Key) -> bool:
    return (_parts(version) + (_ZERO,) * len(prefix))[: len(prefix)] == prefix


def _holds(version: str, sign: str, bound: str) -> bool:
    if bound.endswith("*"):
        return _starts(version, _parts(bound)) == (sign == "==")
    if sign == "~=":
        return key(version) >= key(bound) and _starts(version, _parts(bound)[:-1])
    return bool(_COMPARISONS[sign](key(version), key(bound)))


@dataclass(frozen=True)
class Requirement:
    name: str
    clauses: tuple[tuple[str, str], ...] = ()
    """Each is a sign and a version, and all must hold."""

    @property
    def range(self) -> str:
        return ",".join(sign + bound for sign, bound in self.clauses)

    def __str__(self) -> str:
        return f"{self.name} {self.range}".rstrip()

    def allows(self, version: str) -> bool:
        return all(_holds(version, sign, bound) for sign, bound in self.clauses)


def requirement(text: str) -> Requirement:
    """Reads `openmpi`, `openmpi >=4.1,<5`, `openmpi ==4.*`, `openmpi ~=4.1` or `openmpi@4.1.4`."""
    cure = "write a name, or a name and a range: `openmpi >=4.1,<5`"
    if len(text) > _LONGEST_REQUIREMENT:
        problem = f"is not a requirement: it has more than {_LONGEST_REQUIREMENT} characters"
        raise UsageError(f"{text[:60]!r}... {problem}", cure)
    wrong = UsageError(f"{text!r} is not a requirement", cure)
    text = text.strip()
    name = _NAME.match(text)
    if not name or not is_name(name[0]):
        raise wrong
    clauses: list[tuple[str, str]] = []
    at = name.end()
    while at < len(text):
        clause = _CLAUSE.match(text, at)
        if not clause or not is_version(bound := clause[2]):
            raise wrong
        if not clause[1] and (clauses or not re.match(r"\s+v?[0-9]", clause[0])):
            raise wrong
        sign = "==" if clause[1] in (None, "=", "@") else clause[1]
        if "*" in bound[:-1] or (bound.endswith("*") and sign not in ("==", "!=")):
            raise wrong
        clauses.append((sign, bound))
        at = clause.end()
    return Requirement(name[0], tuple(clauses))


def exactly(version: str) -> str:
    """VERSION as a range can spell it. What it leaves out plays no part in the order."""
    return re.sub(r"[\s,<>=!~@*]+", "-", version)
