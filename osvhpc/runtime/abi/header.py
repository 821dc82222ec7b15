"""The C headers that are made from wire.py and syscall.tbl each time that a runtime is built."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from osvhpc.runtime.abi import debug, syscalls, wire
from osvhpc.runtime.abi.syscalls import SystemCall

_PLAIN = {"-": "NUMBER", "flags": "NUMBER", "fd": "DESCRIPTOR", "path": "PATH", "string": "STRING"}
# By a buffer's direction, and what precedes the number that gives its size.
_BUFFERS = {
    ("in", ""): "READS",
    ("out", ""): "WRITES",
    ("inout", ""): "UPDATES",
    ("in", "arg"): "READS_SIZED",
    ("out", "arg"): "FILLS",
    ("out", "*arg"): "ADDRESS",
}


def _wire() -> Iterator[str]:
    yield "#include <stdint.h>"
    for name, value in (vars(wire) | vars(debug)).items():
        if isinstance(value, int) and not name.startswith("_"):
            yield f"#define {name} {value}{'UL' if value >> 31 else ''}"
        elif isinstance(value, wire.Record):
            yield f"struct {value.name} {{ {'; '.join(value.fields)}; }};"
            yield f'_Static_assert(sizeof(struct {value.name}) == {value.size}, "no padding");'


def _numbers() -> Iterator[str]:
    """The host's own headers may be older than a call."""
    yield "#include <sys/syscall.h>"
    for call in syscalls.table():
        yield f"#ifndef SYS_{call.name}\n#define SYS_{call.name} {call.number}\n#endif"


def _argument(word: str) -> str:
    if buffer := re.fullmatch(r"(\w+)=(\D*)(\d+)", word):
        return f"{{{_BUFFERS[buffer[1], buffer[2]]}, {buffer[3]}}}"
    return f"{{{_PLAIN[word]}, 0}}"


def _shape(call: SystemCall) -> str:
    listed, _, traits = (call.arguments or "").partition(";")
    words = listed.split() or ["-"]
    flags = words.index("flags") + 1 if "flags" in words else 0
    bits = " | ".join(("FORWARDED", *traits.upper().split()))
    return f"X({call.number}, {bits}, {flags}, {', '.join(map(_argument, words))})"


def _handler(call: SystemCall) -> str:
    """Rows with a handler of their own give its name. The rest share one by their kind."""
    if call.support in ("absent", "denied", "refused"):
        return f"syscall_{call.support}"
    return "syscall_forwarded" if call.server == "host" else f"syscall_{call.name}"


def _list(name: str, items: Iterator[str]) -> str:
    return " \\\n".join((f"#define {name}(X)", *items))


def _table() -> Iterator[str]:
    calls = syscalls.table()
    yield _list("EACH_SYSTEM_CALL", (f"X({c.number}, {c.name}, {_handler(c)})" for c in calls))
    yield _list("EACH_FORWARDED_CALL", (_shape(c) for c in calls if c.arguments is not None))


@functools.cache
def headers() -> dict[str, str]:
    """Each header's text, by its name."""
    parts = {"wire.h": _wire(), "syscall_numbers.h": _numbers(), "syscall_table.h": _table()}
    return {name: "\n".join(("#pragma once", *lines, "")) for name, lines in parts.items()}
