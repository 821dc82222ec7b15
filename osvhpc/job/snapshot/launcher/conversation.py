"""What the protocols between ranks and launchers have in common."""

from __future__ import annotations

import asyncio
import socket

from osvhpc.core.errors import OsvhpcError

HALFWAY = "it is in the middle of a message to or from its launcher"
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def spawned() -> OsvhpcError:
    return OsvhpcError(
        "it has started or joined another MPI job", "a new launcher could not take that over"
    )


async def streams(connection: socket.socket) -> Streams:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    transport, _ = await loop.create_connection(lambda: protocol, sock=connection)
    return reader, asyncio.StreamWriter(transport, protocol, reader, loop)
