"""A node's part of the job's Ethernet. It needs no root, and neither learns addresses nor floods.

Frames travel as QEMU sends them, each after its length, on connections to other nodes' agents.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
import struct
from collections.abc import Awaitable, Callable

from osvhpc.core.errors import OsvhpcError
from osvhpc.net import addresses

MTU = 65000
_LENGTH = struct.Struct(">I")
_ARP = struct.Struct(">6s6s10s6sI6sI")
_ARP_REQUEST, _ARP_REPLY = (b"\x08\x06\0\1\x08\0\6\4\0" + kind for kind in (b"\1", b"\2"))
_MOST_QUEUED = 8 << 20  # beyond it frames are dropped, and TCP slows down


def arp_reply(frame: bytes) -> bytes | None:
    """The answer, if FRAME asks who has another guest's address."""
    if len(frame) < _ARP.size:
        return None
    _, _, kind, asker, asker_address, _, wanted = _ARP.unpack_from(frame)
    in_subnet = wanted & addresses.MASK_BITS == addresses.BASE
    if kind != _ARP_REQUEST or not in_subnet or asker_address in (0, wanted):
        return None
    owner = addresses.mac(wanted - addresses.BASE)
    return _ARP.pack(asker, owner, _ARP_REPLY, owner, wanted, asker, asker_address)


class _SwitchPort(asyncio.Protocol):
    """To a guest or to another node. What is sent before it is connected waits."""

    def __init__(self, deliver: Callable[[_SwitchPort, bytes], None]) -> None:
        self._deliver, self._received, self._early = deliver, b"", bytearray()
        self._transport: asyncio.Transport | None = None
        self.closed = asyncio.Event()
        self.traffic = [0, 0]

    async def run(self, connection: socket.socket) -> None:
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: self, sock=connection
        )
        try:
            await self.closed.wait()
        finally:
            transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        transport.write(bytes(self._early))

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        self.traffic[1] += len(data)
        data, start = self._received + data, 0
        while len(data) - start >= _LENGTH.size:
            end = start + _LENGTH.size + _LENGTH.unpack_from(data, start)[0]
            if end > len(data):
                break
            self._deliver(self, data[start:end])
            start = end
        self._received = data[start:]

    def send(self, packet: bytes) -> None:
        self.traffic[0] += len(packet)
        if not self._transport:
            self._early += packet if len(self._early) < _MOST_QUEUED else b""
        elif self._transport.get_write_buffer_size() < _MOST_QUEUED:
            self._transport.write(packet)


class Switch:
    """LOCATE gives the node that has a guest, if any has yet, and CONNECT a socket to it."""

    def __init__(
        self,
        locate: Callable[[int], str | None],
        connect: Callable[[str], Awaitable[socket.socket]],
    ) -> None:
        self._locate, self._open_connection = locate, connect
        self._guests: dict[int, _SwitchPort] = {}
        self.traffic: dict[int, list[int]] = {}
        """The bytes that each guest has received and sent here."""
        self._nodes: dict[str, _SwitchPort] = {}
        self._places: dict[int, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def carry_guest(self, number: int, connection: socket.socket) -> None:
        """Returns when the guest's QEMU has ended."""
        self._guests[number] = port = _SwitchPort(self._route)
        port.traffic = self.traffic.setdefault(number, [0, 0])
        try:
            await port.run(connection)
        finally:
            if self._guests.get(number) is port:
                del self._guests[number]

    async def carry_node(self, connection: socket.socket) -> None:
        await _SwitchPort(self._route).run(connection)

    def forget(self, number: int) -> None:
        """The guest has moved."""
        self._places.pop(number, None)

    def _route(self, source: _SwitchPort, packet: bytes) -> None:
        target = packet[_LENGTH.size : _LENGTH.size + 6]
        if packet[_LENGTH.size + 12 : _LENGTH.size + 14] == _ARP_REQUEST[:2]:
            if reply := arp_reply(packet[_LENGTH.size :]):
                source.send(_LENGTH.pack(len(reply)) + reply)
        elif target.startswith(addresses.MAC_PREFIX):
            number = int.from_bytes(target[len(addresses.MAC_PREFIX) :], "big")
            if port := self._guests.get(number) or self._towards(number):
                port.send(packet)

    def _towards(self, number: int) -> _SwitchPort | None:
        if not (node := self._places.get(number) or self._locate(number)):
            return None
        self._places[number] = node
        if node not in self._nodes:
            self._nodes[node] = _SwitchPort(self._route)
            self._tasks.add(task := asyncio.create_task(self._connect(node)))
            task.add_done_callback(self._tasks.discard)
        return self._nodes[node]

    async def _connect(self, node: str) -> None:
        with contextlib.suppress(OsvhpcError, OSError):
            await self._nodes[node].run(await self._open_connection(node))
        del self._nodes[node]
        self._places = {number: each for number, each in self._places.items() if each != node}
