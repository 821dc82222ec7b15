"""Figures and names as people read them."""

from __future__ import annotations

import re

_TERMINAL_CODES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|c)|\r")


def plain(value: object) -> str:
    """One line that cannot drive a terminal, and is valid UTF-8."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def console(output: str) -> str:
    """Firmware clears the screen and systemd paints it. Only the words are kept."""
    parts = re.split(r"([\n\t])", _TERMINAL_CODES.sub("", output))
    return "".join(part if part in "\n\t" else plain(part) for part in parts)


def size(count: float | None) -> str:
    if count is None:
        return "-"
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.2f} TiB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def table(rows: list[list[str]]) -> str:
    rows = [list(map(plain, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
