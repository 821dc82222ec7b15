"""How a request reaches a guest: over the network, or through a serial port."""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import Mapping
from typing import Protocol

_HEAD = re.compile(rb"HTTP/1\.[01] ([0-9]{3}).*?\r\n\r\n", re.DOTALL)
_LENGTH = re.compile(rb"\r\nContent-Length: *([0-9]+)", re.IGNORECASE)


class Transport(Protocol):
    async def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[int, bytes]:
        """The answer's status and body. Any failure is an OSError."""

    async def close(self) -> None: ...


class NetworkTransport:
    """ADDRESS is a unix socket's path or an http:// URL."""

    def __init__(self, address: str) -> None:
        import aiohttp  # slow to import, and jobs do without

        over_tcp = address.startswith("http://")
        self._base = address.rstrip("/") if over_tcp else "http://guest"
        connector = None if over_tcp else aiohttp.UnixConnector(address, limit=1)
        self._session = aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(total=None)
        )

    async def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[int, bytes]:
        from aiohttp import ClientError
        from yarl import URL

        url = URL(self._base + target, encoded=True)
        try:
            async with self._session.request(
                method, url, data=body or None, headers=headers, allow_redirects=False
            ) as response:
                return response.status, await response.read()
        except ClientError as error:
            raise OSError(str(error)) from None

    async def close(self) -> None:
        await self._session.close()


class SerialTransport:
    """One connection for the guest's whole life, which HTTP libraries will not promise."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._received = bytearray()
        self._unanswered = 0  # counts requests whose callers gave up
        connection.setblocking(False)

    async def _answer(self) -> tuple[int, bytes]:
        while True:
            if head := _HEAD.match(self._received):
                length = _LENGTH.search(head[0])
                end = head.end() + (int(length[1]) if length else 0)
                if len(self._received) >= end:
                    answer = int(head[1]), bytes(self._received[head.end() : end])
                    self._received = self._received[end:]
                    self._unanswered -= 1
                    return answer
            if not (data := await asyncio.get_running_loop().sock_recv(self._connection, 1 << 18)):
                raise ConnectionError("the connection is closed")
            self._received += data

    async def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> tuple[int, bytes]:
        while self._unanswered:
            await self._answer()
        fields = {"Host": "guest", **headers, "Content-Length": len(body)}
        lines = [f"{method} {target} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
        self._unanswered += 1
        sending = asyncio.get_running_loop().sock_sendall
        await asyncio.shield(sending(self._connection, "\r\n".join(lines).encode() + body))
        return await self._answer()

    async def close(self) -> None:
        self._connection.close()
