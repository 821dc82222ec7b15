"""PMIx, which Open MPI's ranks speak with mpirun and with `srun --mpi=pmix`.

After a handshake, each message has a header with a tag, and a reply has its request's tag. Only
two things in a body are looked at: the command, and the job's namespace.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import socket
import struct
import subprocess
from collections.abc import Callable, Mapping
from functools import partial

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.tasks import in_thread
from osvhpc.guests.freezer import pmix_server
from osvhpc.job.protocol.snapshot import NotYetError
from osvhpc.job.snapshot.launcher.conversation import HALFWAY, Streams, spawned, streams
from osvhpc.job.state.saved_ranks import Conversation

_HEADER = struct.Struct(">4sII4x")  # the peer's index, the tag, the body's size
_GREETING = struct.Struct("<8sI4x")  # the first message's size is in the host's byte order
_WELCOME_SIZE = 8  # a status, and the peer's index
_JOB_DATA, _GET, _FINALIZE = 0, 4, 5
_LAST_TAG = 2**32 - 2
_LASTING = {_JOB_DATA, _FINALIZE, 2, 3, 6, 8, 13, 14}
"""The commands that the server remembers: also commit, fence, publish, unpublish, and
the registering and deregistering of events."""
_SPAWNING = {9, 10}  # spawn, connect


class _Compact:
    """How PMIx 4 and later pack: seven bits to a byte, and a signed number's sign lowest."""

    one = b"\2"
    """The count that comes before each value."""

    def size(self, number: int) -> bytes:
        low, high = number & 0x7F, number >> 7
        return bytes([low | 0x80]) + self.size(high) if high else bytes([low])

    def string(self, text: bytes) -> bytes:
        return self.size(2 * (len(text) + 1)) + text + b"\0"

    def take_size(self, data: bytes, at: int) -> tuple[int, int]:
        """The number at AT, and where it ends."""
        high, end = self.take_size(data, at + 1) if data[at] & 0x80 else (0, at + 1)
        return high << 7 | data[at] & 0x7F, end

    def status_end(self, data: bytes) -> int:
        return self.take_size(data, len(self.one))[1]


class _Wide(_Compact):
    """How PMIx 2 and 3 pack: big-endian numbers, and a size with its type before it."""

    one = b"\0\0\0\1"
    _SIZE, _UINT64 = struct.Struct(">HQ"), 15

    def size(self, number: int) -> bytes:
        return self._SIZE.pack(self._UINT64, number)

    def string(self, text: bytes) -> bytes:
        return (len(text) + 1).to_bytes(4, "big") + text + b"\0"

    def take_size(self, data: bytes, at: int) -> tuple[int, int]:
        return self._SIZE.unpack_from(data, at)[1], at + self._SIZE.size

    def status_end(self, data: bytes) -> int:
        return len(self.one) + 4


def _split(data: bytes) -> tuple[list[tuple[int, bytes]], bytes]:
    """The tag and body of each whole message, and what is left."""
    found, at = [], 0
    while len(data) - at >= _HEADER.size:
        _, tag, size = _HEADER.unpack_from(data, at)
        if len(data) < (end := at + _HEADER.size + size):
            break
        found.append((tag, data[at + _HEADER.size : end]))
        at = end
    return found, data[at:]


class _History:
    def __init__(self, said: Conversation) -> None:
        heard = said.received + said.unread
        replies, self.half_heard = _split(heard[_WELCOME_SIZE:])
        if not replies:  # the first is full of the old job's nodes, and cannot be translated
            raise NotYetError("it is in the middle of MPI_Init")
        end = _GREETING.size + _GREETING.unpack_from(said.sent)[1]
        proof = said.sent[_GREETING.size : end].partition(b"\0")[2]
        self.greeting = proof[4 + int.from_bytes(proof[:4], "big") :]
        """What follows the credential."""
        self.requests, self.half_sent = _split(said.sent[end:])
        self.answered = {tag for tag, _ in replies}
        fitting = [c for c in (_Compact(), _Wide()) if self.requests[0][1] == c.one + b"\0"]
        if not fitting:
            raise OsvhpcError(
                "its PMIx packs messages in a way that osvhpc does not know",
                "use a PMIx that was not built for debugging",
            )
        self.coding = fitting[0]

    def command(self, body: bytes) -> int:
        return body[len(self.coding.one)]


def vetted(said: Conversation) -> Conversation:
    """SAID without a reply that has only partly arrived. It refuses what could not be repeated."""
    history = _History(said)
    if any(history.command(body) in _SPAWNING for _, body in history.requests):
        raise spawned()
    if (whole := len(said.unread) - len(history.half_heard)) < 0 or history.half_sent:
        raise NotYetError(HALFWAY)
    return Conversation(said.protocol, said.sent, said.received, said.unread[:whole])


def farewell(said: Conversation) -> tuple[bytes, bytes]:
    """What a rank says as it finalizes, and a part of the answer."""
    body = _History(said).coding.one + bytes([_FINALIZE])
    return _HEADER.pack(bytes(4), _LAST_TAG, len(body)) + body, _LAST_TAG.to_bytes(4, "big")


async def _receive(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    _, tag, size = _HEADER.unpack(await reader.readexactly(_HEADER.size))
    return tag, await reader.readexactly(size)


def _in_blobs(coding: _Compact, body: bytes, change: Callable[[bytes], bytes]) -> bytes:
    """The reply to a get is a status and then blobs, whose sizes must follow their contents."""
    parts = [body[: (at := coding.status_end(body))]]
    with contextlib.suppress(IndexError, struct.error):
        while body.startswith(coding.one, at):
            size, start = coding.take_size(body, at + len(coding.one))
            blob, at = change(body[start : start + size]), start + size
            parts += [coding.one, coding.size(len(blob)), blob]
    return b"".join(parts) if at == len(body) else change(body)


def _credential(offered: str) -> bytes:
    """A greeting's start: one of the OFFERED ways to prove who calls, and the proof. The rank's own
    will not do, since MUNGE takes a credential only once."""
    way, proof = b"native", struct.pack("<II", os.geteuid(), os.getegid())
    if "munge" in offered.split(",") and (munge := shutil.which("munge")):
        made = subprocess.run([munge, "--no-input"], capture_output=True, stdin=subprocess.DEVNULL)
        if not made.returncode:
            way, proof = b"munge", made.stdout.strip() + b"\0"
    return way + b"\0" + len(proof).to_bytes(4, "big") + proof


class Translator:
    """Between a rank that had OLD_ENV, and the launcher that gave its new proxy NEW_ENV."""

    def __init__(
        self, said: Conversation, old_env: Mapping[str, str], new_env: Mapping[str, str]
    ) -> None:
        self._history, self._server = _History(said), pmix_server(new_env)
        self._security = new_env.get("PMIX_SECURITY_MODE", "")
        self._names = [env.get("PMIX_NAMESPACE", "").encode() for env in (old_env, new_env)]
        self._old, self._new = map(self._history.coding.string, self._names)
        self._index, self._gets = b"", set[int]()

    async def connect(self) -> Streams:
        assert self._server
        credential = await in_thread(partial(_credential, self._security))
        reader, writer = await streams(socket.create_connection(self._server))
        old, new = (name + b"\0" for name in self._names)
        body = credential + self._history.greeting.replace(old, new, 1)
        writer.write(_GREETING.pack(b"\xff" * 8, len(body)) + body)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            if not any(await reader.readexactly(4)):
                self._index = await reader.readexactly(4)
                return reader, writer
        writer.close()
        raise OsvhpcError(
            "this launcher's PMIx server does not accept the saved ranks",
            "use the MPI and the launcher that the job had",
        )

    def _request(self, server: asyncio.StreamWriter, tag: int, body: bytes) -> None:
        if self._history.command(body) == _GET:
            self._gets.add(tag)
        body = body.replace(self._old, self._new)
        server.write(_HEADER.pack(self._index, tag, len(body)) + body)

    def _reply(self, rank: asyncio.StreamWriter, tag: int, body: bytes) -> None:
        def rename(data: bytes) -> bytes:
            return data.replace(self._new, self._old)

        body = _in_blobs(self._history.coding, body, rename) if tag in self._gets else rename(body)
        self._gets.discard(tag)
        rank.write(_HEADER.pack(self._index, tag, len(body)) + body)

    async def repeat(self, server: Streams, rank: asyncio.StreamWriter) -> None:
        """A fence ends only once every rank's agent has repeated it."""
        history = self._history
        for tag, body in history.requests:
            if tag not in history.answered:
                self._request(server[1], tag, body)
            elif history.command(body) in _LASTING:
                self._request(server[1], tag, body)
                while (reply := await _receive(server[0]))[0] != tag:
                    self._reply(rank, *reply)

    async def to_launcher(self, rank: asyncio.StreamReader, server: asyncio.StreamWriter) -> None:
        self._request(server, *await _receive(rank))

    async def to_rank(self, server: asyncio.StreamReader, rank: asyncio.StreamWriter) -> None:
        self._reply(rank, *await _receive(server))
