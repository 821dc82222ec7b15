"""PMI, which MPICH's ranks speak with Hydra and with `srun --mpi=pmi2`, on an inherited socket.

Each request has one reply, in order. A message of PMI 1 is a line, and one of PMI 2 starts with
its length in six characters.
"""

from __future__ import annotations

import asyncio
import re
import socket

from osvhpc.job.protocol.snapshot import NotYetError
from osvhpc.job.snapshot.launcher.conversation import HALFWAY, Streams, spawned, streams
from osvhpc.job.state.saved_ranks import Conversation

_LENGTH = 6
_STORE = re.compile(rb"kvsname=[^ \n]+")  # the name of the job's store of keys and values
_QUESTION = re.compile(rb"cmd=get |.{6}cmd=kvs-get;")
_SPAWNING = re.compile(rb"m?cmd=spawn|.{6}cmd=spawn")


def _split(data: bytes) -> tuple[list[bytes], bytes]:
    found, at = [], 0
    while at < len(data):
        head = data[at : at + _LENGTH]
        end = at + _LENGTH + int(head) if head.strip().isdigit() else data.find(b"\n", at) + 1
        if not at < end <= len(data):
            break
        found.append(data[at:end])
        at = end
    return found, data[at:]


def vetted(said: Conversation) -> Conversation:
    if any(map(_SPAWNING.match, _split(said.sent)[0])):
        raise spawned()
    if _split(said.received + said.unread)[1] or _split(said.sent)[1]:
        raise NotYetError(HALFWAY)
    return said


def farewell(said: Conversation) -> tuple[bytes, bytes]:
    """What a rank says as it finalizes, and a part of the answer."""
    is_second = b"pmi_version=2" in said.sent
    return b"13    cmd=finalize;" if is_second else b"cmd=finalize\n", b"finalize"


async def _receive(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readexactly(_LENGTH)
    rest = reader.readexactly(int(head)) if head.strip().isdigit() else reader.readuntil(b"\n")
    return head + await rest


class Translator:
    """Between a rank and the launcher behind CONNECTION."""

    def __init__(self, said: Conversation, connection: socket.socket) -> None:
        self._requests = _split(said.sent)[0]
        self._replies = _split(said.received + said.unread)[0]
        self._connection, self._store = connection, b""

    async def connect(self) -> Streams:
        return await streams(self._connection)

    def _request(self, server: asyncio.StreamWriter, message: bytes) -> None:
        server.write(_STORE.sub(lambda old: self._store or old[0], message))

    async def _reply(self, server: asyncio.StreamReader) -> bytes:
        reply = await _receive(server)
        if reply.startswith(b"cmd=my_kvsname") and (store := _STORE.search(reply)):
            self._store = store[0]
        return reply

    async def repeat(self, server: Streams, rank: asyncio.StreamWriter) -> None:
        for request in self._requests[: len(self._replies)]:
            if not _QUESTION.match(request):
                self._request(server[1], request)
                await self._reply(server[0])
        for request in self._requests[len(self._replies) :]:
            self._request(server[1], request)

    async def to_launcher(self, rank: asyncio.StreamReader, server: asyncio.StreamWriter) -> None:
        self._request(server, await _receive(rank))

    async def to_rank(self, server: asyncio.StreamReader, rank: asyncio.StreamWriter) -> None:
        rank.write(await self._reply(server))
