"""Real switches on this host, with sockets and memory in place of guests."""

import asyncio
import contextlib
import mmap
import socket
import struct

from osvhpc.job.node import network
from osvhpc.net import addresses, switch
from osvhpc.vm.rings import Rings

# As in runtime/common/rings.h.
ACCEPTED, FOR_FRAMES, INTERRUPT, SEND_HEAD, SEND_TAIL = 4, 64, 192, 256, 320
RECEIVE_HEAD, RECEIVE_TAIL, SEND_DATA, SEND_BYTES = 384, 448, 4096, 256 << 10
RECEIVE_DATA, RECEIVE_BYTES = SEND_DATA + SEND_BYTES, 1 << 20
CHUNKS, CHUNK_BYTES = RECEIVE_DATA + RECEIVE_BYTES, 64 << 10
OPEN, REFUSE, DATA, PACKET_BYTES = 0, 2, 4, 56


def frame(to, sender, body):
    return addresses.mac(to) + addresses.mac(sender) + b"\x08\x00" + body


def packet(to, sender, kind, body=b""):
    head = addresses.mac(to) + addresses.mac(sender) + b"\x88\xb5" + bytes([kind])
    return head.ljust(PACKET_BYTES, b"\0") + body


def with_length(data):
    return struct.pack(">I", len(data)) + data


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


class Guest:
    def __init__(self, own, number, queues):
        self.adapter, self._qemus_end = socket.socketpair()
        self.adapter.setblocking(False)
        shared = None
        if queues:
            self.rings = rings = Rings(queues)
            rings.renew()
            self.memory = mmap.mmap(rings.memory.fileno(), 0)
            self.words = memoryview(self.memory).cast("I")
            self[ACCEPTED] = rings.generation
            fds = rings.doorbell.fileno(), rings.memory.fileno()
            shared = switch.SharedQueues(*fds, rings.generation, queues)
        self.carrying = asyncio.create_task(own.carry_guest(number, self._qemus_end, shared))

    def __getitem__(self, offset):
        return self.words[offset // 4]

    def __setitem__(self, offset, value):
        self.words[offset // 4] = value % 2**32

    async def write(self, data):
        await asyncio.get_running_loop().sock_sendall(self.adapter, data)

    async def _read(self, size):
        data = b""
        while len(data) < size:
            data += await asyncio.get_running_loop().sock_recv(self.adapter, size - len(data))
        return data

    async def read(self):
        return await self._read(int.from_bytes(await self._read(4), "big"))

    def ring(self):
        self.rings.qemus_end.send(b"\0")

    async def put(self, data, chunk=0, chunk_size=0, size=None, *, rings=True):
        """Adds a record to the first queue. SIZE is what the record is to claim."""
        span, head = (16 + len(data) + 63) & ~63, self[SEND_HEAD]
        await until(lambda: self[SEND_TAIL] == head)
        if span > (left := SEND_BYTES - head % SEND_BYTES):
            self[SEND_DATA + head % SEND_BYTES] = 0
            head += left
        at = SEND_DATA + head % SEND_BYTES
        record = struct.pack("<4I", size or len(data), chunk, chunk_size, 0) + data
        self.memory[at : at + len(record)] = record
        self[SEND_HEAD] = head + span
        if rings:
            self.ring()

    async def take(self):
        await until(lambda: self[RECEIVE_HEAD] != self[RECEIVE_TAIL])
        at = self[RECEIVE_TAIL] % RECEIVE_BYTES
        if not (size := self[RECEIVE_DATA + at]):
            self[RECEIVE_TAIL] += RECEIVE_BYTES - at
            return await self.take()
        data = self.memory[RECEIVE_DATA + at + 16 : RECEIVE_DATA + at + 16 + size]
        self[RECEIVE_TAIL] += (16 + size + 63) & ~63
        self.ring()
        return data


class Nodes:
    """A switch for each name that is used. OPTIONS are those of switch.Options."""

    def __init__(self, program=None, **options):
        self.program = program or network.build_switch(verbs="adapter" in options)
        self.options, self.switches, self.places, self.trunks, self.guests = options, {}, {}, [], []

    def switch(self, name):
        async def prepare():
            return switch.Options(self.program, **self.options)

        def locate(number):
            node = self.places.get(number)
            return node if node != name or "adapter" in self.options else None

        async def connect(node):
            near, far = socket.socketpair()
            self.trunks.append(near.dup())
            await self.switch(node).add_trunk(name, far)
            return near

        if name not in self.switches:
            self.switches[name] = switch.Switch(prepare, locate, connect)
        return self.switches[name]

    async def guest(self, node, number, queues=0):
        """It is attached once its own frame has come back."""
        self.places[number] = node
        self.guests.append(guest := Guest(self.switch(node), number, queues))
        await guest.write(with_length(frame(number, number, b"")))
        reading = asyncio.create_task(guest.read())
        await asyncio.wait([reading, guest.carrying], return_when=asyncio.FIRST_COMPLETED)
        if guest.carrying.done():
            reading.cancel()
            guest.carrying.result()
        return guest

    def run(self, check, seconds=60):
        async def guarded():
            try:
                await asyncio.wait_for(check(self), seconds)
            finally:
                for guest in self.guests:
                    guest.carrying.cancel()
                    with contextlib.suppress(asyncio.CancelledError, switch.SwitchError):
                        await guest.carrying
                for each in self.switches.values():
                    each.close()

        asyncio.run(guarded())
