"""The guest's end of a ring of calls, as common/ring.h lays it out."""

import mmap
import struct

from osvhpc.runtime.abi import wire

BOUNCE_SIZE = 1 << 20
PLACE = BOUNCE_SIZE - wire.RINGS_SIZE
"""No call's transfer reaches so far into the bounce buffer."""
ROOM = wire.RINGS_SIZE // 2 - 192
TOKEN = 0x70CE
_WRITTEN, _READ, _DATA = PLACE + 64, PLACE + 128, PLACE + 192
_POSITION = struct.Struct("<I")


class Ring:
    """The guest never listens to its own ring, so all replies come by the port."""

    def __init__(self, bounce_buffer):
        self._memory = mmap.mmap(bounce_buffer.fileno(), BOUNCE_SIZE)

    def offer(self, position):
        """Gives the call that makes a proxy take it. It is empty, and starts at POSITION."""
        self._memory[PLACE:] = struct.pack("<Q", TOKEN).ljust(wire.RINGS_SIZE, b"\0")
        self._position = position
        for at in (_WRITTEN, _READ):
            _POSITION.pack_into(self._memory, at, position)
        return wire.CALL_RINGS, [PLACE, TOKEN], 0

    def write(self, data):
        first = ROOM - (at := self._position)
        self._memory[_DATA + at : _DATA + at + len(data[:first])] = data[:first]
        self._memory[_DATA : _DATA + len(data[first:])] = data[first:]
        # pack_into would clear the word first, and the proxy may be looking.
        self._memory[_WRITTEN : _WRITTEN + 4] = _POSITION.pack((at + len(data)) % ROOM)

    def spoil(self, random):
        self._memory[PLACE + 8 :] = random.randbytes(wire.RINGS_SIZE - 8)
