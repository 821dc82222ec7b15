"""Carries a restored rank's connection to its new launcher."""

from __future__ import annotations

import asyncio
import contextlib
import select
import socket
from collections.abc import Awaitable, Callable

from osvhpc.core.tasks import together
from osvhpc.job.snapshot.launcher import pmi, pmix
from osvhpc.job.snapshot.launcher.conversation import Streams, streams
from osvhpc.job.state.saved_ranks import Conversation

Translator = pmi.Translator | pmix.Translator
_FAREWELL_SECONDS = 10
_CLOSED = (asyncio.IncompleteReadError, ConnectionError)


def vetted(said: Conversation) -> Conversation:
    return pmix.vetted(said) if said.protocol == "pmix" else pmi.vetted(said)


def take_leave(said: Conversation, connection: socket.socket) -> None:
    """Finalizes for a rank that has been saved. Its launcher then ends in peace, once it has
    passed on all the rank's output."""
    request, answer = pmix.farewell(said) if said.protocol == "pmix" else pmi.farewell(said)
    (waiting := select.poll()).register(connection, select.POLLIN)
    with contextlib.suppress(OSError):
        connection.sendall(request)
        heard = b""
        while answer not in heard and waiting.poll(_FAREWELL_SECONDS * 1000):
            if not (data := connection.recv(1 << 16)):
                return
            heard += data


async def _pump(
    step: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]],
    source: asyncio.StreamReader,
    target: asyncio.StreamWriter,
) -> None:
    with contextlib.suppress(*_CLOSED):
        while True:
            await step(source, target)
    with contextlib.suppress(OSError):
        target.write_eof()


async def carry(translator: Translator, server: Streams, connection: socket.socket) -> None:
    """CONNECTION leads to the rank, and has been given what the rank had not yet read."""
    rank = await streams(connection)
    with contextlib.closing(rank[1]), contextlib.closing(server[1]), contextlib.suppress(*_CLOSED):
        await translator.repeat(server, rank[1])
        await together(
            [
                _pump(translator.to_launcher, rank[0], server[1]),
                _pump(translator.to_rank, server[0], rank[1]),
            ]
        )
