"""Readers for the values that users type. Each raises ValueError with what it expected."""

from __future__ import annotations

import re
from collections.abc import Callable

MIB = 1 << 20
_UNITS = {"k": 1 << 10, "": MIB, "m": MIB, "g": 1 << 30, "t": 1 << 40}
BOOLEANS = {
    **dict.fromkeys(("true", "yes", "enabled", "on"), True),
    **dict.fromkeys(("false", "no", "disabled", "off"), False),
}


def size(text: str) -> int:
    """Bytes, from a number of MiB or a number with a suffix."""
    match = re.fullmatch(r"([0-9]{1,15})(?:\.([0-9]{1,9}))?\s*(?:([kmgt])(?:i?b)?)?", text.lower())
    if not match:
        raise ValueError("a size such as 512M or 1.5G (a bare number is MiB)")
    whole, fraction, unit = match.group(1), match.group(2) or "", match.group(3) or ""
    return int(whole + fraction) * _UNITS[unit] // int(10 ** len(fraction))


def size_text(size: int) -> str:
    """What `size` reads back, to the KiB."""
    unit = next((unit for unit in "TGM" if size % _UNITS[unit.lower()] == 0), "K")
    return f"{size // _UNITS[unit.lower()]}{unit}"


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not int(text):
        raise ValueError("a whole number above 0")
    return int(text)


def count_or_zero(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError("a whole number")
    return int(text)


def slurm_counts(text: str) -> list[int]:
    """A count for each node, from a list such as 2(x3),1."""
    parts = (part.partition("(x") for part in text.split(","))
    return [int(count) for count, _, times in parts for _ in range(int(times.rstrip(")") or 1))]


def boolean(text: str) -> bool:
    if text in ("0", "1"):
        raise ValueError(
            "true or false: vTorque reads 0 as true and 1 as false, so both are refused"
        )
    if text.lower() not in BOOLEANS:
        raise ValueError("true or false")
    return BOOLEANS[text.lower()]


def seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?s?", text) or not float(text.rstrip("s")):
        raise ValueError("a number of seconds above 0")
    return float(text.rstrip("s"))


def words(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("a name or a path")
    return text


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return read
