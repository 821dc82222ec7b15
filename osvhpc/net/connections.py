"""Connections between a job's processes. Each end proves that it knows the listener's token.

Those that leave the node are encrypted with it too.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import os
import socket
import struct
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import short_name

if TYPE_CHECKING:
    from osvhpc.net import tls

VERSION = 2
"""Every message carries it. Those of version 1 had no such field."""
Fields = dict[str, Any]
"""A message as JSON has it. net.messages gives it a type."""
_LENGTH = struct.Struct("<I")
_LARGEST = 16 << 20
_NONCE = 32
_BACKLOG = 4096  # the kernel may allow less
_HANDSHAKE_SECONDS = 10
SILENCE_SECONDS = 12
"""A connection whose other end has been unreachable for this long is broken."""


class ConnectionLostError(OsvhpcError):
    """The other end is gone, or cannot be reached."""


class Address(NamedTuple):
    host: str
    path: str
    """A unix socket, for callers on the same host."""
    port: int
    """Zero if other hosts cannot call."""
    token: str


def same_host(one: str, other: str) -> bool:
    if one.replace(".", "").isdecimal():
        return one == other
    return one.partition(".")[0].lower() == other.partition(".")[0].lower()


class Connection:
    def __init__(self, sock: socket.socket, peer: str) -> None:
        self.socket, self.peer = sock, peer
        self._sending = asyncio.Lock()
        self._session: tls.Session | None = None
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def hand_on(self) -> socket.socket:
        """A plain socket for the rest of the stream. The caller closes it, and this connection."""
        sock = self._session.tunnel() if self._session else self.socket.dup()
        sock.setblocking(False)
        return sock

    def break_on_silence(self) -> None:
        """The kernels exchange the probes, so a process that is busy or stopped does no harm."""
        if self.socket.family != socket.AF_UNIX:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                self.socket.setsockopt(socket.IPPROTO_TCP, option, 2)
            limit = SILENCE_SECONDS * 1000
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)

    def _lost(self, reason: object) -> ConnectionLostError:
        return ConnectionLostError(f"lost the agent on {self.peer} ({reason})")

    def _receive(self, most: int) -> Awaitable[bytes]:
        if self._session:
            return self._session.receive(most)
        return asyncio.get_running_loop().sock_recv(self.socket, most)

    async def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                part = await self._receive(size - len(data))
            except OSError as error:
                raise self._lost(error.strerror) from None
            if not part:
                raise self._lost("it closed the connection")
            data += part
        return data

    async def write(self, data: bytes) -> None:
        try:
            async with self._sending:
                if self._session:
                    await self._session.send(data)
                else:
                    await asyncio.get_running_loop().sock_sendall(self.socket, data)
        except OSError as error:
            raise self._lost(error.strerror) from None

    async def send(self, **message: object) -> None:
        data = json.dumps({"version": VERSION, **message}).encode()
        await self.write(_LENGTH.pack(len(data)) + data)

    async def send_error(self, error: OsvhpcError) -> None:
        with contextlib.suppress(ConnectionLostError):
            await self.send(error=error.message, hint=error.hint, status=error.status)

    async def receive(self) -> Fields:
        """The next message. If the other end sent an error, that is raised here."""
        (size,) = _LENGTH.unpack(await self.read(_LENGTH.size))
        if size > _LARGEST:
            raise self._lost("it sent nonsense")
        message: Fields = json.loads(await self.read(size))
        if (version := message.pop("version", 1)) != VERSION:
            raise OsvhpcError(
                f"osvhpc on {self.peer} speaks version {version} of the agents' protocol, "
                f"and on {socket.gethostname()} version {VERSION}",
                "use the installation that started the job, on all its nodes",
            )
        if "error" in message:
            error = OsvhpcError(message["error"], message["hint"])
            error.status = message["status"]
            raise error
        return message

    async def _encrypt(self, token: str, *, calling: bool) -> None:
        from osvhpc.net import tls  # slow to import, and a job on one node does without

        self._session = tls.Session(self.socket, token, calling=calling)
        try:
            await self._session.handshake()
        except OSError:
            raise self._lost("it does not know the job's token, or has an older osvhpc") from None

    async def greet(self, token: str, *, calling: bool) -> None:
        if self.socket.family != socket.AF_UNIX:
            await self._encrypt(token, calling=calling)
        ours = os.urandom(_NONCE)
        await self.write(ours)
        theirs = await self.read(_NONCE)
        challenge = ours + theirs if calling else theirs + ours
        call, answer = (
            hmac.digest(token.encode(), side + challenge, "sha256") for side in (b"call", b"answer")
        )
        if calling:
            await self.write(call)
        if not hmac.compare_digest(await self.read(len(call)), answer if calling else call):
            raise self._lost("it does not know the job's token")
        if not calling:
            await self.write(answer)


async def connect(address: Address) -> Connection:
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as on_failure:
        where: Any
        if same_host(address.host, socket.gethostname()):
            family, where = socket.AF_UNIX, stack.enter_context(short_name(Path(address.path)))
        elif not address.port:
            raise ConnectionLostError(
                f"the job is on {address.host} alone", "run this command there"
            )
        else:
            family, where = socket.AF_INET, (address.host, address.port)
        connection = on_failure.enter_context(Connection(socket.socket(family), address.host))
        await loop.sock_connect(connection.socket, where)
        await connection.greet(address.token, calling=True)
        on_failure.pop_all()
        return connection


async def call(address: Address, do: str, **request: object) -> Connection:
    """A connection on which the service DO has been asked for."""
    try:
        connection = await asyncio.wait_for(connect(address), _HANDSHAKE_SECONDS)
    except (OSError, asyncio.TimeoutError) as error:
        reason = getattr(error, "strerror", None) or "no answer"
        raise ConnectionLostError(f"cannot reach the agent on {address.host} ({reason})") from None
    await connection.send(do=do, **request)
    return connection


class Listener:
    """Gives each caller that knows the token to SERVE, and closes the connection afterwards."""

    def __init__(
        self,
        host: str,
        path: Path,
        serve: Callable[[Connection, Fields], Awaitable[None]],
        *,
        tcp: bool,
    ) -> None:
        self._serve = serve
        self._sockets = [socket.socket(socket.AF_UNIX)]
        with short_name(path) as name:
            self._sockets[0].bind(name)
        if tcp:
            self._sockets.append(socket.create_server(("", 0)))
        port = self._sockets[-1].getsockname()[1] if tcp else 0
        self.address = Address(host, str(path), port, os.urandom(32).hex())
        self._tasks: set[asyncio.Task[None]] = set()
        for each in self._sockets:
            each.listen(_BACKLOG)
            each.setblocking(False)
            asyncio.get_running_loop().add_reader(each, self._accept, each)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            task = asyncio.create_task(
                self._answer(Connection(listener.accept()[0], "another node"))
            )
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, connection: Connection) -> None:
        with connection:
            try:
                handshake = connection.greet(self.address.token, calling=False)
                await asyncio.wait_for(handshake, _HANDSHAKE_SECONDS)
            except (ConnectionLostError, asyncio.TimeoutError):
                return
            try:
                await self._serve(connection, await connection.receive())
            except OsvhpcError as error:
                await connection.send_error(error)

    async def close(self) -> None:
        for each in self._sockets:
            asyncio.get_running_loop().remove_reader(each)
            each.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def splice(one: socket.socket, other: socket.socket) -> None:
    """Copies both ways, until each side has ended or one has failed."""
    loop = asyncio.get_running_loop()

    async def copy(source: socket.socket, sink: socket.socket) -> None:
        source.setblocking(False)
        with contextlib.suppress(OSError):
            while data := await loop.sock_recv(source, 1 << 18):
                await loop.sock_sendall(sink, data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    await asyncio.gather(copy(one, other), copy(other, one))
