"""A client for OSv's REST API, and for the /ranks routes that our runtime adds to it."""

from __future__ import annotations

import asyncio
import json
import os
import socket
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

from osvhpc.core.errors import OsvhpcError
from plm_osvrest.transport import NetworkTransport, SerialTransport, Transport

Fields = Iterable[tuple[str, str | int]]


class RestError(OsvhpcError):
    """The guest did not answer, or refused. CODE is the HTTP status, or 0."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


def _form(fields: Fields) -> str:
    """Arguments and variables are bytes, and need not be UTF-8."""
    return urlencode([(name, os.fsencode(str(value))) for name, value in fields], quote_via=quote)


class RestClient:
    """ADDRESS is a unix socket's path, an http:// URL, or a socket that is already connected.

    Use it as an async context manager."""

    def __init__(self, address: str | socket.socket, secret: str | None = None) -> None:
        self._transport: Transport = (
            NetworkTransport(address) if isinstance(address, str) else SerialTransport(address)
        )
        self._headers = {"Authorization": f"Bearer {secret}"} if secret else {}
        self.turn = asyncio.Lock()
        """Held during each request. Whoever holds it knows that none is under way."""

    async def __aenter__(self) -> RestClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def request(
        self, method: str, path: str, query: Fields = (), body: bytes | Fields | None = None
    ) -> bytes:
        target = f"{quote(os.fsencode(path))}?{_form(query)}"
        kind = "application/octet-stream"
        if body is not None and not isinstance(body, bytes):
            body, kind = _form(body).encode(), "application/x-www-form-urlencoded"
        headers = {**self._headers, "Content-Type": kind}
        try:
            async with self.turn:
                status, data = await self._transport.exchange(method, target, headers, body or b"")
        except OSError as error:
            raise RestError(f"the guest did not answer {method} {path}: {error}") from None
        if status >= 300:
            reason = data.decode(errors="replace")
            raise RestError(f"the guest refused {method} {path}: {reason}", status)
        return data

    async def json(
        self, method: str, path: str, query: Fields = (), body: Fields | None = None
    ) -> Any:
        data = await self.request(method, path, query, body)
        try:
            return json.loads(os.fsdecode(data)) if data else None
        except ValueError:
            raise RestError(f"the guest's answer to {method} {path} is not JSON") from None

    async def version(self) -> str:
        return str(await self.json("GET", "/os/version"))

    async def read_file(self, path: str) -> bytes | None:
        """The content of a file in the guest, or None if there is none."""
        try:
            return await self.request("GET", f"/file/{path}", [("op", "GET")])
        except RestError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def start_rank(self, fields: Fields) -> None:
        await self.json("POST", "/ranks", body=fields)

    async def rank_status(self, pid: int) -> int | None:
        """The rank's exit status, or None while it runs."""
        status = (await self.json("GET", f"/ranks/{pid}"))["status"]
        return None if status is None else int(status)

    async def signal_rank(self, pid: int, number: int) -> None:
        await self.json("POST", f"/ranks/{pid}/signal", [("number", number)])
