"""What a guest's runtime and the host say to each other. docs/protocols.md describes it.

header.py gives C each whole number and each record here, under the same name."""

from __future__ import annotations

import struct

_CODES = {"uint8_t": "B", "uint16_t": "H", "uint32_t": "I", "uint64_t": "Q", "int64_t": "q"}


class Record(struct.Struct):
    """A little-endian C structure with no padding. Each field is a C declaration."""

    def __init__(self, name: str, *fields: str) -> None:
        self.name, self.fields = name, fields
        codes = []
        for field in fields:
            kind, _, declarator = field.partition(" ")
            codes.append(declarator.partition("[")[2].rstrip("]") + _CODES[kind])
        super().__init__("<" + "".join(codes))

    def __new__(cls, name: str, *fields: str) -> Record:
        return super().__new__(cls)

    @property
    def names(self) -> list[str]:
        return [field.split()[1].partition("[")[0] for field in self.fields]


REST_PORT = 1  # of the serial ports to the host; each rank has one of the others
WIRE_MAX_DATA = 256 << 10  # the most that one read or write carries
WIRE_MAX_BUFFER = 1 << 20  # the proxy takes no larger argument

# A call from the guest. The input of each argument follows it. An argument with input or output is
# a buffer, and any other is a number.
CALL = Record(
    "wire_call",
    "uint32_t tag",  # 0 asks for no reply
    "uint16_t number",
    "uint8_t flags",
    "uint8_t trimmed",  # 1 + the argument whose output is only as long as the result
    "uint64_t value[6]",
    "uint32_t input[6]",
    "uint32_t output[6]",
)
CALL_BLOCKS = 1  # it may wait for long, so it must not hold up the rank's other threads
CALL_OPENS = 2  # it gives a descriptor, whose struct stat comes first in the reply

# Calls of our own, with their arguments. Lower numbers are Linux's x86-64 system calls.
CALL_EXIT = 1000  # wait status, struct rank_usage. A reply says that the descriptors are closed
CALL_UNSERVED = 1001  # the name of the call that ends the job; no reply
CALL_CANCEL = 1002  # the tag of a blocked call to interrupt; no reply
CALL_CLOSE = 1003  # descriptor
CALL_WATCH = 1004  # descriptor, the poll events to report from now on
CALL_LOAD = 1005  # descriptor, buffer, size, offset: a pread without its trailing zeros
CALL_INTERFACES = 1006  # descriptor, buffer, size: SIOCGIFCONF
CALL_FORK = 1007  # a new channel: forks the proxy for it, and gives the new one's pid
CALL_READ_BOUNCE = 1008  # descriptor, place in the bounce buffer, size, offset or -1, token or 0
CALL_WRITE_BOUNCE = 1009  # the same
CALL_WAKE = 1010  # does nothing, but the proxy looks at its ring first; no reply
CALL_FLUSH = 1011  # descriptor: closes a copy of it, which is when NFS reports a failed write
CALL_STAT_NAMES = 1012  # folder, names each ended by a NUL, buffer: an lstat for each, or zeros
CALL_CHANNEL = 1013  # the channel that the following calls on this port belong to; no reply
CALL_RINGS = 1014  # their place in the bounce buffer, their token or 0 to let go; MESSAGE_RINGS
CALL_READ_RAM = 1015  # descriptor, pieces of the guest's own memory, offset or -1
CALL_WRITE_RAM = 1016  # the same
RAM_PIECE = Record("ram_piece", "uint64_t physical", "uint64_t size")
CALL_WRITE_CHANGES = 1020  # descriptor, data, a 1 or 0 for each byte, offset: writes those with 1
CALL_KEEP = 1040  # an array of descriptors: closes all the others; no reply

# Writes back a mapped file. Each run skips some bytes of the file, then takes some from the data.
CALL_STORE = 1030  # descriptor, runs, data, the offset of a page, the number of runs
STORE_RUN = Record("store_run", "uint32_t skip", "uint32_t size")

# A message from the proxy. SIZE bytes follow it.
MESSAGE = Record(
    "wire_message", "uint32_t kind", "uint32_t size", "int64_t subject", "int64_t value"
)
MESSAGE_REPLY = 0  # tag, result; then the output of each argument
MESSAGE_READY = 1  # descriptor, poll events + 65536 times a number that grows with each change
READY_EDGE = 0x4000  # with those events: EPOLLET would report them. With CALL_WATCH's: asks for it
MESSAGE_SIGNAL = 2  # then a struct signalfd_siginfo
MESSAGE_RINGS = 3  # 0, the token of the rings that the proxy now uses, or 0
MESSAGE_WAKE = 4  # says nothing, but the guest looks at its ring first
MESSAGE_CHANNEL = 5  # the channel that the following messages on this port come from
MESSAGE_GONE = 6  # a channel whose proxy has ended
STAT_SIZE = 144
SIGNAL_INFO_SIZE = 128

# A rank's totals. Its last call carries the final ones.
USAGE = Record(
    "rank_usage",
    "uint64_t cpu_nanoseconds",
    "uint64_t memory_bytes",
    "uint64_t read_bytes",
    "uint64_t written_bytes",
    "uint64_t received_bytes",
    "uint64_t sent_bytes",
)
NOT_COUNTED = (1 << 64) - 1  # for the bytes on sockets, if the guest's kernel cannot tell

# The memory that a guest shares with its proxies: slots for large transfers, and then a pair of
# rings for each connection, which common/ring.h describes.
BOUNCE_SLOTS = 8
BOUNCE_SLOT_SIZE = 1 << 20
RINGS_AT = BOUNCE_SLOTS * BOUNCE_SLOT_SIZE
RINGS_SIZE = 32 << 10
MOST_RINGS = 256
BOUNCE_BUFFER_SIZE = RINGS_AT + MOST_RINGS * RINGS_SIZE

# `osvhpc run` carries an image's streams in frames. An empty FRAME_INPUT from the guest asks for
# more input, and one from the host ends it.
FRAME = Record("stream_frame", "uint32_t kind", "uint32_t size")
FRAME_INPUT, FRAME_OUTPUT, FRAME_ERRORS, FRAME_STATUS, FRAME_SIGNAL = range(5)
