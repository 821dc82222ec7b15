"""What a save has of one node's ranks besides their guests: all that their proxies held."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Literal

import msgspec

from osvhpc.core import records

FORMAT = 1
Identity = tuple[int, int]
"""A file's device and inode."""


class Conversation(msgspec.Struct):
    """All that a rank and its launcher have said to each other."""

    protocol: Literal["pmix", "pmi"]
    sent: bytes
    received: bytes
    unread: bytes = b""
    """What was waiting for the rank."""


class Inherited(msgspec.Struct, tag=True):
    """One of the streams that the launcher gives a rank."""

    number: int


class ToLauncher(msgspec.Struct, tag=True):
    """The rank's PMIx or PMI connection."""


class Named(msgspec.Struct, tag=True):
    path: str


class Unnamed(msgspec.Struct, tag=True):
    """A file that was removed while it was open, or one in memory."""

    path: str
    size: int
    mode: int
    index: str
    """The name of its pages' index in the save, if it is not empty."""
    seals: int = 0


class Pipe(msgspec.Struct, tag=True):
    path: str
    """Empty unless it is a FIFO."""
    capacity: int
    contents: bytes


class PairEnd(msgspec.Struct, tag=True):
    """A socket whose peer is the job's too, or has been closed."""

    kind: int
    peer: int | None
    contents: bytes
    has_ended: bool


class Socket(msgspec.Struct, tag=True):
    """One that is not connected."""

    family: int
    kind: int
    protocol: int
    address: tuple[str, int] | bytes | None
    listens: bool


class EventCounter(msgspec.Struct, tag=True):
    count: int
    is_semaphore: bool


class Timer(msgspec.Struct, tag=True):
    clock: int
    times: tuple[int, int, int, int]
    """A struct itimerspec, with the time that is left."""


class Watcher(msgspec.Struct, tag=True):
    """An inotify instance that watches nothing."""


Target = (
    Inherited
    | ToLauncher
    | Named
    | Unnamed
    | Pipe
    | PairEnd
    | Socket
    | EventCounter
    | Timer
    | Watcher
)


class Lock(msgspec.Struct):
    kind: Literal["POSIX", "OFDLCK", "FLOCK"]
    writes: bool
    start: int
    size: int


class OpenFile(msgspec.Struct):
    """An open file description, which several descriptors and processes may share."""

    target: int
    """Its index in Host.targets."""
    flags: int
    position: int
    identity: Identity
    """As the guest knows it."""
    locks: list[Lock]


class Proxy(msgspec.Struct):
    channel: int
    pid: int
    """As the guest knows it."""
    cwd: str
    umask: int
    limits: list[int]
    calls: bytes
    """Those that it has yet to make."""
    changes: bytes
    """Its count of changes in readiness."""
    descriptors: dict[int, int]
    """For each number, an index in Tree.files."""
    locks: list[tuple[int, Lock]]
    """The POSIX ones, each with a descriptor."""


class Switch(msgspec.Struct):
    calling: int
    answering: int
    unread: bytes


class Rank(msgspec.Struct):
    number: int
    argv: list[str]
    launcher_env: dict[str, str]
    """The PMIx variables that it started with."""
    conversation: Conversation | None
    input_bytes: int
    """How much of its stdin it has read."""
    status: int | None = None
    """If it has ended."""
    held_lines: tuple[bytes, bytes] = (b"", b"")
    """The unfinished lines on its stdout and stderr, if its launcher was holding them back."""


class Tree(msgspec.Struct):
    """The proxies behind one serial port: a rank's, or a Linux guest's file proxy."""

    guest: int
    port: int
    rank: Rank | None
    proxies: list[Proxy] = []
    files: list[OpenFile] = []
    switch: Switch | None = None
    undelivered: bytes = b""
    """What the guest had not yet read from the port."""


class PrivateFile(msgspec.Struct):
    """A file, folder or link that is on this node for the job alone."""

    path: str
    mode: int
    size: int = 0
    contents: bytes = b""
    index: str = ""
    """For a large one, in place of its contents."""


class Output(msgspec.Struct):
    """A file that the launcher's output went to."""

    size: int
    tail: int
    """The CRC of its last bytes."""
    index: str


class Host(msgspec.Struct):
    trees: list[Tree]
    targets: list[Target]
    folder: str
    """That of the agent that booted the guests, which they still refer to."""
    session: str
    """The launcher's folder for the job, if it has one."""
    private_files: list[PrivateFile]
    inputs: dict[str, tuple[int, int]]
    """The size and time of each file that the ranks have read or have open."""
    outputs: dict[str, Output]


def encode(host: Host) -> bytes:
    # msgspec's own encoders refuse the lone surrogates that stand for a file name's raw bytes.
    return json.dumps({"format": FORMAT, **msgspec.to_builtins(host, str_keys=True)}).encode()


def read(path: Path) -> Host:
    with records.reading(path, "put it back from a backup"):
        return msgspec.convert(
            records.versioned(path.read_bytes(), path, FORMAT), Host, str_keys=True
        )
