"""TLS 1.3 between two nodes that know the same token.

Python's ssl module has no pre-shared keys before 3.13. So both ends derive one Ed25519 key from the
token, and each accepts only the certificate of that key. There is no authority and no file.
"""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import functools
import hmac
import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from osvhpc.core import descriptors
from osvhpc.core.tasks import together

T = TypeVar("T")
_CHUNK = 1 << 18
_NAME = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "osvhpc agent")])
# The token ends with its job, so nodes' clocks need have no say.
_VALID = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)
_tunnels: set[asyncio.Task[None]] = set()


@functools.lru_cache(maxsize=64)
def _context(token: str, calling: bool) -> ssl.SSLContext:
    key = Ed25519PrivateKey.from_private_bytes(hmac.digest(token.encode(), b"tls key", "sha256"))
    pem = serialization.Encoding.PEM
    certificate = (
        x509.CertificateBuilder(_NAME, _NAME, key.public_key(), 1, *_VALID)
        .sign(key, None)
        .public_bytes(pem)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if calling else ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    if not calling:
        context.num_tickets = 0
    context.load_verify_locations(cadata=certificate.decode())
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    with open(descriptors.memory_file("tls"), "wb", buffering=0) as file:
        file.write(certificate + secret)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


class Session:
    """Encrypts a non-blocking socket. Its failures are all of the class OSError."""

    def __init__(self, sock: socket.socket, token: str, *, calling: bool) -> None:
        self._socket, self._sending = sock, asyncio.Lock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = _context(token, calling).wrap_bio(self._incoming, self._outgoing, not calling)

    async def _flush(self) -> None:
        async with self._sending:
            if data := self._outgoing.read():
                await asyncio.get_running_loop().sock_sendall(self._socket, data)

    async def _fed(self, step: Callable[[], T], *, answering: bool = False) -> T:
        """Gives OpenSSL input until it can take the STEP."""
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                if answering:
                    await self._flush()
            # OpenSSL is not told of the end, as it would then refuse to write as well.
            if not (data := await asyncio.get_running_loop().sock_recv(self._socket, _CHUNK)):
                raise ssl.SSLEOFError(ssl.SSL_ERROR_EOF, "it closed the connection")
            self._incoming.write(data)

    async def handshake(self) -> None:
        await self._fed(self._tls.do_handshake, answering=True)
        await self._flush()

    async def receive(self, most: int) -> bytes:
        """Empty at the end. What is carried says its own length, so a cut is noticed there."""
        try:
            return await self._fed(lambda: self._tls.read(most))
        except ssl.SSLEOFError:
            return b""

    async def send(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    def tunnel(self) -> socket.socket:
        """A plain socket whose bytes travel over this session, while the event loop runs."""
        theirs, ours = socket.socketpair()
        ours.setblocking(False)
        self._socket = self._socket.dup()
        task = asyncio.create_task(self._carry(ours))
        _tunnels.add(task)
        task.add_done_callback(_tunnels.discard)
        return theirs

    async def _carry(self, plain: socket.socket) -> None:
        loop = asyncio.get_running_loop()

        async def outward() -> None:
            while data := await loop.sock_recv(plain, _CHUNK):
                await self.send(data)
                await asyncio.sleep(0)  # neither call yields while its socket is ready
            self._socket.shutdown(socket.SHUT_WR)

        async def inward() -> None:
            while data := await self.receive(_CHUNK):
                await loop.sock_sendall(plain, data)
                await asyncio.sleep(0)
            plain.shutdown(socket.SHUT_WR)

        with plain, self._socket, contextlib.suppress(OSError):
            await together([outward(), inward()])
