"""Reads and writes the notes that proxies keep for a save: see runtime/proxy/transcript.c."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from osvhpc.core.errors import OsvhpcError
from osvhpc.guests.freezer import HEAD_SIZE, LONGEST_LINE, TRANSCRIPT_SIZE, Freezer

_SENT, _RECEIVED, _CONNECTED, _FILE, _PAIR = range(5)
_NOTE, _INODES = struct.Struct("<II"), struct.Struct("<QQ")


class Transcript(NamedTuple):
    sent: bytes
    received: bytes
    has_connected: bool
    """To a PMIx server."""
    input_bytes: int
    files: set[str]
    peers: dict[int, int]
    """Sockets' inodes."""
    lines: tuple[bytes, bytes]
    """The unfinished ones on stdout and stderr."""
    has_long_line: bool = False
    """Only the end of one of them is known."""


def _notes(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        kind, size = _NOTE.unpack_from(data, at)
        at += _NOTE.size + size
        yield kind, data[at - size : at]


def read(freezer: Freezer) -> Transcript:
    if not (head := freezer.read_head()).is_kept:
        raise OsvhpcError("its proxy had no memory for a transcript", "raise `ulimit -f` and `-v`")
    if HEAD_SIZE + head.used > TRANSCRIPT_SIZE:
        raise OsvhpcError(
            f"it has exchanged more than {TRANSCRIPT_SIZE >> 21} MiB with its launcher",
            "that is more than a save can repeat",
        )
    parts: dict[int, list[bytes]] = {kind: [] for kind in range(_PAIR + 1)}
    for kind, data in _notes(os.pread(freezer.transcript.fileno(), head.used, HEAD_SIZE)):
        parts[kind].append(data)
        if kind == _CONNECTED:
            parts[_SENT], parts[_RECEIVED] = [], []
    peers = dict(map(_INODES.unpack, parts[_PAIR]))
    sizes = head.stdout_size, head.stderr_size
    return Transcript(
        b"".join(parts[_SENT]),
        b"".join(parts[_RECEIVED]),
        bool(parts[_CONNECTED]),
        head.input_bytes,
        set(map(os.fsdecode, parts[_FILE])),
        peers | {other: one for one, other in peers.items()},
        (head.stdout[: sizes[0] % LONGEST_LINE], head.stderr[: sizes[1] % LONGEST_LINE]),
        max(sizes) >= LONGEST_LINE,
    )


def write(freezer: Freezer, past: Transcript) -> None:
    """For proxies that are frozen, and have noted nothing yet."""
    notes: Iterable[tuple[int, bytes]] = (
        *[(_CONNECTED, b"")] * past.has_connected,
        (_SENT, past.sent),
        (_RECEIVED, past.received),
        *((_FILE, os.fsencode(path)) for path in past.files),
        *((_PAIR, _INODES.pack(*pair)) for pair in past.peers.items()),
    )
    data = b"".join(_NOTE.pack(kind, len(note)) + note for kind, note in notes)
    os.pwrite(freezer.transcript.fileno(), data, HEAD_SIZE)
    (stdout, stderr), head = past.lines, freezer.read_head()
    head = head._replace(stdout=stdout, stdout_size=len(stdout))
    head = head._replace(stderr=stderr, stderr_size=len(stderr))
    freezer.write_head(
        head._replace(
            used=len(data), input_bytes=past.input_bytes, has_connected=past.has_connected
        )
    )
