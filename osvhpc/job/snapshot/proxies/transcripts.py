"""Reads and writes the notes that proxies keep for a save: see runtime/proxy/transcript.c."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from osvhpc.core.errors import OsvhpcError
from osvhpc.guests.freezer import TRANSCRIPT_HEAD, TRANSCRIPT_SIZE, Freezer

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


def _notes(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        kind, size = _NOTE.unpack_from(data, at)
        at += _NOTE.size + size
        yield kind, data[at - size : at]


def read(freezer: Freezer) -> Transcript:
    fd, size = freezer.transcript.fileno(), TRANSCRIPT_HEAD.size
    used, input_bytes, *_, is_kept = TRANSCRIPT_HEAD.unpack(
        os.pread(fd, size, 0).ljust(size, b"\0")
    )
    if not is_kept:
        raise OsvhpcError("its proxy had no memory for a transcript", "raise `ulimit -f` and `-v`")
    if size + used > TRANSCRIPT_SIZE:
        raise OsvhpcError(
            f"it has exchanged more than {TRANSCRIPT_SIZE >> 21} MiB with its launcher",
            "that is more than a save can repeat",
        )
    parts: dict[int, list[bytes]] = {kind: [] for kind in range(_PAIR + 1)}
    for kind, data in _notes(os.pread(fd, used, size)):
        parts[kind].append(data)
        if kind == _CONNECTED:
            parts[_SENT], parts[_RECEIVED] = [], []
    peers = dict(map(_INODES.unpack, parts[_PAIR]))
    return Transcript(
        b"".join(parts[_SENT]),
        b"".join(parts[_RECEIVED]),
        bool(parts[_CONNECTED]),
        input_bytes,
        set(map(os.fsdecode, parts[_FILE])),
        peers | {other: one for one, other in peers.items()},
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
    fd, size = freezer.transcript.fileno(), TRANSCRIPT_HEAD.size
    rest = TRANSCRIPT_HEAD.unpack(os.pread(fd, size, 0))[2:]
    os.pwrite(fd, TRANSCRIPT_HEAD.pack(len(data), past.input_bytes, *rest) + data, 0)
